"""Which small model goes with a target, and how a checkpoint is cut down to be a draft."""

from dataclasses import replace
from typing import NamedTuple

from forerun.load import Checkpoint, choose_forms
from forerun.load.forms import no_larger
from forerun.plan.ops import Matmul
from forerun.plan.weights import QuantType
from forerun.runtime.runner import Model

_LEAST_RATIO = 5  # of the target's weights to the draft's; below it, a draft model seldom pays
# BPE numbers tokens roughly by frequency, so the later rows of a large head are seldom right.
_HEAD_ROWS = 65536
# Of the target's bytes. Up to here, the guesses that a fifth bit puts right repay reading it.
_FINE_SHARE = 0.1
_FORMS = {"auto": QuantType.Q4, "q4": QuantType.Q4, "q5": QuantType.Q5_0, "q8": QuantType.Q8}


class _Family(NamedTuple):
    model_type: str
    marker: tuple[str, int]  # a control token and its id, which tell the vocabulary
    sibling: str
    weights: float


_FAMILIES = (
    _Family("llama", ("<|im_end|>", 2), "HuggingFaceTB/SmolLM2-135M-Instruct", 135e6),
    _Family("llama", ("<|eot_id|>", 128009), "meta-llama/Llama-3.2-1B-Instruct", 1.24e9),
    _Family("qwen2", ("<|im_end|>", 151645), "Qwen/Qwen2.5-0.5B-Instruct", 494e6),
    _Family("qwen3", ("<|im_end|>", 151645), "Qwen/Qwen3-0.6B", 596e6),
)


def sibling_of(checkpoint: Checkpoint, target: Model) -> str | None:
    for model_type, (marker, token), sibling, weights in _FAMILIES:
        if (
            checkpoint.config.get("model_type") == model_type
            and checkpoint.tokenizer.controls.get(marker) == token
        ):
            return sibling if _size(target) >= _LEAST_RATIO * weights else None
    return None


def as_draft(checkpoint: Checkpoint, target: Model, weights: str) -> Model:
    """In `weights` or a smaller stored form, with a head that names no token the target lacks."""
    unaltered = Model.of(checkpoint)  # this also refuses a faulty checkpoint
    if weights == "auto":
        fine = _size(unaltered) * QuantType.Q5_0.bits / 8
        weights = "q5" if fine <= _FINE_SHARE * sum(x.nbytes for x in target.plan.matrices) else "q4"
    whole = Model.of(shrunk(checkpoint, weights))
    last = whole.plan.ops[-1]
    assert isinstance(last, Matmul)
    rows = min(last.weight.rows, target.plan.vocabulary, _HEAD_ROWS)
    head = no_larger(replace(last.weight, shape=(rows, last.weight.columns)), _FORMS[weights])
    if (head.shape, head.form) == (last.weight.shape, last.weight.form):
        return whole  # a tied embedding then stays one matrix
    return replace(whole, plan=whole.plan.with_head(head))


def shrunk(checkpoint: Checkpoint, weights: str) -> Checkpoint:
    chosen = choose_forms(checkpoint, _FORMS[weights].value)[0].tensors
    return replace(checkpoint, tensors={name: no_larger(x, x.form) for name, x in chosen.items()})


def _size(model: Model) -> int:
    return sum(weight.rows * weight.columns for weight in model.plan.matrices)

"""Which small model goes with a target, and how a checkpoint is cut down to be a draft."""

from dataclasses import replace

from forerun.load import Checkpoint, choose_forms
from forerun.load.forms import no_larger
from forerun.models.registry import architecture_of
from forerun.plan.passes import lm_head, with_lm_head
from forerun.plan.weights import QuantType
from forerun.runtime.runner import Model
from forerun.speculate.drafters.model_proposer import DRAFT_TOP_K

_LEAST_RATIO = 5  # of the target's weights to the draft's; below it, a draft model seldom pays
# BPE numbers tokens roughly by frequency, so the later rows of a large head are seldom right.
_HEAD_ROWS = 65536
# Of the target's bytes. Up to here, the guesses that a fifth bit puts right repay reading it.
_FINE_SHARE = 0.1
_FORMS = {"auto": QuantType.Q4, "q4": QuantType.Q4, "q5": QuantType.Q5_0, "q8": QuantType.Q8}


def sibling_of(checkpoint: Checkpoint, target: Model) -> str | None:
    """The hub name of the published draft with this vocabulary, if the target is large enough for it."""
    for draft in architecture_of(checkpoint.config, checkpoint.name).drafts:
        text, token = draft.marker
        if checkpoint.tokenizer.controls.get(text) == token:
            return draft.name if _size(target) >= _LEAST_RATIO * draft.parameters else None
    return None


def as_draft(checkpoint: Checkpoint, target: Model, weights: str) -> Model:
    """In `weights` or a smaller stored form, with a head that names no token the target lacks."""
    unaltered = Model.of(checkpoint)  # this also refuses a faulty checkpoint
    if weights == "auto":
        fine = _size(unaltered) * QuantType.Q5_0.bits / 8
        weights = "q5" if fine <= _FINE_SHARE * sum(x.nbytes for x in target.plan.matrices) else "q4"
    whole = replace(Model.of(shrunk(checkpoint, weights)), top_k=DRAFT_TOP_K)
    last = lm_head(whole.plan)
    rows = min(last.rows, target.plan.vocabulary, _HEAD_ROWS)
    head = no_larger(replace(last, shape=(rows, last.columns)), _FORMS[weights])
    if (head.shape, head.form) == (last.shape, last.form):
        return whole  # a tied embedding then stays one matrix
    return replace(whole, plan=with_lm_head(whole.plan, head))


def shrunk(checkpoint: Checkpoint, weights: str) -> Checkpoint:
    chosen = choose_forms(checkpoint, _FORMS[weights].value)[0].tensors
    return replace(checkpoint, tensors={name: no_larger(x, x.form) for name, x in chosen.items()})


def _size(model: Model) -> int:
    return sum(weight.rows * weight.columns for weight in model.plan.matrices)

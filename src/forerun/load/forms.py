"""Which form each weight is computed in."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from forerun.load.checkpoint import EMBEDDING, LM_HEAD, Checkpoint
from forerun.plan.weights import GROUP, QuantType, Weight

_VOCABULARY = (EMBEDDING, LM_HEAD)  # the matrices that 4 bits harm most


def choose_forms(checkpoint: Checkpoint, weights: str) -> tuple[Checkpoint, str]:
    """Set each matrix's form, and say in a phrase what was chosen. Backends do the converting."""

    def form(weight: Weight) -> QuantType:
        if weights == "auto" and (checkpoint.format == "gguf" or weight.stored.quantized):
            return weight.stored
        wanted = QuantType.Q8 if weights == "auto" else QuantType(weights)
        unfit = weight.columns % GROUP or weight.name.endswith(checkpoint.unquantized)
        if len(weight.shape) < 2 or (wanted.quantized and unfit):
            return weight.stored
        if wanted is QuantType.Q4 and weight.name in _VOCABULARY:
            return no_larger(weight, QuantType.Q8).form
        return wanted

    tensors = {name: replace(weight, form=form(weight)) for name, weight in checkpoint.tensors.items()}

    matrices = [weight for weight in tensors.values() if len(weight.shape) > 1]
    changed = [weight for weight in matrices if weight.form is not weight.stored]
    phrase = _by_share(weight.form.value for weight in matrices)
    if not changed:
        phrase += ", as stored"
    else:
        shrunk = any(w.form.quantized and w.form.bits < w.stored.bits for w in changed)
        phrase += f", {'quantized' if shrunk else 'converted'} from {_by_share(map(_source, changed))}"
        if weights == "auto":
            exact = all(weight.stored is QuantType.BF16 for weight in changed)
            phrase += f" (weights=bf16 keeps {'full' if exact else 'more'} precision)"
    if origins := sorted({w.origin for w in matrices if w.origin and w.stored.quantized}):
        phrase += f"; {' and '.join(origins)} read through q8, which takes more memory than the file"
    if again := sorted(
        {w.origin for w in changed if w.origin and w.form.quantized and not w.stored.quantized}
    ):
        phrase += f"; no packed type holds the file's {' and '.join(again)}, so it is quantized again"
    return replace(checkpoint, tensors=tensors), phrase


def no_larger(weight: Weight, wanted: QuantType) -> Weight:
    """The weight in `wanted` if that takes less memory than its stored form, and as stored if not."""
    shrinks = (
        len(weight.shape) > 1 and weight.columns % wanted.block == 0 and wanted.bits < weight.stored.bits
    )
    return replace(weight, form=wanted if shrinks else weight.stored)


def _source(weight: Weight) -> str:
    """The type that a conversion starts from: the file's own, where floats only stand for it."""
    return weight.origin if weight.origin and not weight.stored.quantized else weight.stored.value


def _by_share(types: Iterable[str]) -> str:
    """Each name once, the one with most matrices first."""
    return " and ".join(name for name, _ in Counter(types).most_common())

"""Which small model goes with a target, and how a checkpoint is cut down to be a draft."""

from dataclasses import dataclass, replace

from forerun.cache.disk.tier import DiskTier
from forerun.load import Checkpoint, choose_forms
from forerun.load.forms import no_larger
from forerun.models.architecture import PublishedDraft
from forerun.models.registry import architecture_of
from forerun.plan.passes import lm_head, with_lm_head
from forerun.plan.weights import QuantType
from forerun.runtime.runner import Model, Runner
from forerun.speculate.drafters.foreign import Bridge, ForeignDraft
from forerun.speculate.drafters.model import DraftModel
from forerun.speculate.drafters.model_proposer import DRAFT_TOP_K, ModelProposer

_GENERAL = PublishedDraft("HuggingFaceTB/SmolLM2-135M-Instruct", 135e6, ("<|im_end|>", 2))
_LEAST_ROOM, _ROOM_SHARE = 200e6, 0.05  # bytes, and of the budget: for a draft's activations and cache
_LEAST_RATIO = 5  # of the target's weights to the draft's; below it, a draft model seldom pays
# BPE numbers tokens roughly by frequency, so the later rows of a large head are seldom right.
_HEAD_ROWS = 65536
# Of the target's bytes. Up to here, the guesses that a fifth bit puts right repay reading it.
_FINE_SHARE = 0.1
_FORMS = {"auto": QuantType.Q4, "q4": QuantType.Q4, "q5": QuantType.Q5_0, "q8": QuantType.Q8}


def published_for(checkpoint: Checkpoint, target: Model, any_family: bool) -> list[PublishedDraft]:
    """The small models that the target is large enough for: its vocabulary's first, then a general one."""
    family = architecture_of(checkpoint.config, checkpoint.name).drafts
    found = [x for x in family if checkpoint.tokenizer.controls.get(x.marker[0]) == x.marker[1]]
    if any_family and _GENERAL.name not in [x.name for x in found]:
        found.append(_GENERAL)
    return [x for x in found if _size(target) >= _LEAST_RATIO * x.parameters]


def allowance(draft: PublishedDraft, budget: int) -> int:
    """Bytes to set aside for a model that has not been seen yet: for its weights, and then for all else."""
    return int(draft.parameters + max(_LEAST_ROOM, _ROOM_SHARE * budget))


@dataclass(frozen=True)
class SmallModel:
    """A checkpoint as a draft for one target."""

    model: Model
    bridge: Bridge | None  # if its tokens are not the target's

    @classmethod
    def of(cls, draft: Checkpoint, checkpoint: Checkpoint, target: Model, weights: str) -> "SmallModel":
        if draft is checkpoint or draft.tokenizer.fingerprint() == checkpoint.tokenizer.fingerprint():
            return cls(_as_draft(draft, target, weights, target.plan.vocabulary), None)
        model = _as_draft(draft, target, weights, draft.tokenizer.size)
        return cls(model, Bridge(checkpoint, draft, target.plan.vocabulary))

    def proposer(self, label: str, runner: Runner, disk: DiskTier | None) -> ModelProposer:
        stored = disk.attach([runner.plan], runner.backend, runner.cache) if disk else None
        own = DraftModel(label, runner, stored)
        return ForeignDraft(own, self.bridge) if self.bridge else own


def _as_draft(checkpoint: Checkpoint, target: Model, weights: str, vocabulary: int) -> Model:
    """In `weights` or a smaller stored form, with a head that names no token past `vocabulary`."""
    unaltered = Model.of(checkpoint)  # this also refuses a faulty checkpoint
    if weights == "auto":
        fine = _size(unaltered) * QuantType.Q5_0.bits / 8
        weights = "q5" if fine <= _FINE_SHARE * sum(x.nbytes for x in target.plan.matrices) else "q4"
    whole = replace(Model.of(shrunk(checkpoint, weights)), top_k=DRAFT_TOP_K)
    last = lm_head(whole.plan)
    rows = min(last.rows, vocabulary, _HEAD_ROWS)
    head = no_larger(replace(last, shape=(rows, last.columns)), _FORMS[weights])
    if (head.shape, head.form) == (last.shape, last.form):
        return whole  # a tied embedding then stays one matrix
    return replace(whole, plan=with_lm_head(whole.plan, head))


def shrunk(checkpoint: Checkpoint, weights: str) -> Checkpoint:
    chosen = choose_forms(checkpoint, _FORMS[weights].value)[0].tensors
    return replace(checkpoint, tensors={name: no_larger(x, x.form) for name, x in chosen.items()})


def _size(model: Model) -> int:
    return sum(weight.rows * weight.columns for weight in model.plan.matrices)

"""From the `draft` option to the models that a target drafts with, and to its speculator."""

import logging
import os
from collections.abc import Container
from dataclasses import replace
from typing import Any, NamedTuple

from forerun import models
from forerun.errors import ForerunError
from forerun.load import Checkpoint
from forerun.models import open_checkpoint
from forerun.models.registry import head_formats
from forerun.options import Options
from forerun.plan.ops import Embed, Plan
from forerun.plan.shapes import pages_for
from forerun.runtime.loading import cache_limits
from forerun.runtime.pinned_costs import pin_costs
from forerun.runtime.runner import Model, Runner
from forerun.speculate.draft_models import as_draft, shrunk, sibling_of
from forerun.speculate.drafters import assistant, block, head
from forerun.speculate.drafters.base import Proposer
from forerun.speculate.drafters.custom import Custom, Drafter
from forerun.speculate.drafters.grammar import Forced
from forerun.speculate.drafters.lookup import Lookup
from forerun.speculate.drafters.model import DraftModel
from forerun.speculate.drafters.model_proposer import GUESSING
from forerun.speculate.drafters.recycle import Recycle
from forerun.speculate.drafters.windowed import Windowed, windowed
from forerun.speculate.speculator import Speculator

_log = logging.getLogger("forerun")
INSTANT = ("lookup", "recycle", "grammar")
_WORDS = "auto, off, lookup, recycle, grammar, mtp, window"
_ROOMY = 4096  # tokens of context that a draft which nobody asked for must leave the target
# Of the ids, one in this many shows whether a sibling has the target's vocabulary. A difference that this
# misses costs only guesses.
_SAMPLED = 61


_HEADS = {"mtp": head, "eagle": head, "assistant": assistant, "dflash": block, "dspark": block}


class _Draft(NamedTuple):
    name: str
    model: Model | None = None
    head: models.Head | None = None


class DraftSetup:
    """Who will guess for a target. Load `models`, the target first, and give `speculator` their runners."""

    def __init__(self, checkpoint: Checkpoint, target: Model, options: Options) -> None:
        if options.verify == "specinfer" and options.draft_weights == "auto":
            options = replace(options, draft_weights="q4")  # a seed must keep the text that it decides
        names = _names(options)
        with_window = replace(
            target, companions=((windowed(target.plan, options.attention_window), GUESSING),)
        )
        target = with_window if "window" in names else target
        asked = _asked(names, checkpoint, target, options)
        # A draft model or a head that was asked for takes the place of auto's.
        drafts = asked if asked or "auto" not in names else _unasked(checkpoint, target, options)
        # A head does the same for less. Under specinfer the clock must not choose who guesses.
        useful = (
            "auto" in names and options.verify != "specinfer" and not any(x.head for x in drafts.values())
        )
        if useful and _roomy(_models(with_window, drafts), options):
            target = with_window
        self._windowed, self._plain = target is with_window, sum(not x.head for x in drafts.values())
        self.models = _models(target, drafts)
        self._options, self._names, self._drafts, self._vouched = options, names, drafts, not asked

    def speculator(self, target: Runner, *others: Runner) -> Speculator | None:
        options, names, runners, left = self._options, self._names, {}, list(others)
        proposers = built_in_proposers(names, options.verify)
        proposers += [Custom(name, target.plan.vocabulary) for name in names if isinstance(name, Drafter)]
        for label, draft in self._drafts.items():
            if draft.head:
                made = _HEADS[draft.head.kind].proposer(draft.head, [target, *others[self._plain :]], options)
            else:
                own = left.pop(0)
                made = DraftModel(label, own, _readable(own.plan), self._vouched)
            proposers.append(made)
            runners[label] = made.runner
        if self._windowed:
            proposers.append(Windowed(target, options.attention_window, unasked="window" not in names))
        if options.draft_costs is not None:
            pin_costs(options.draft_costs, {"target": target, **runners})
        return Speculator(target, proposers, options) if proposers else None


def built_in_proposers(names: Container[Any], verify: str, shared: bool = True) -> list[Proposer]:
    """Those that need no model. Under `specinfer` a guess decides the text, so requests share no memory."""
    proposers: list[Proposer] = []
    if "lookup" in names or "auto" in names:
        proposers.append(Lookup())
    if "recycle" in names or "auto" in names:
        proposers.append(Recycle(verify == "coupled", shared and verify != "specinfer"))
    if "grammar" in names or "auto" in names:
        proposers.append(Forced())
    return proposers


def _names(options: Options) -> list[Any]:
    names = list(options.draft) if isinstance(options.draft, list | tuple) else [options.draft]
    for name in names:
        if isinstance(name, type) or not isinstance(name, str | os.PathLike | Drafter):
            raise ForerunError(
                f"draft must be {_WORDS}, self, a model, an object with a guess method, or a list of these, "
                f"not {name!r}"
            )
    if "off" in names and len(names) > 1:
        raise ForerunError("draft is both off and on; give off alone")
    if options.attention_speculation is not None:  # a device skips only if every row's guess hits
        names = [name for name in names if name != "auto"]
    return [] if "off" in names or options.draft_rows == 0 else names


def _models(target: Model, drafts: dict[str, _Draft]) -> list[Model]:
    """The target first, which gives back the hidden states that a head reads."""
    heads = {label: draft.head for label, draft in drafts.items() if draft.head}
    if len(heads) > 1:
        raise ForerunError(f"draft names {len(heads)} heads ({', '.join(heads)}); give one")
    own: list[Model] = []
    for draft in drafts.values():
        if draft.head:
            target, *own = _HEADS[draft.head.kind].models(draft.name, draft.head, target)
    return [target, *(x.model for x in drafts.values() if x.model), *own]


def _asked(names: list[Any], checkpoint: Checkpoint, target: Model, options: Options) -> dict[str, _Draft]:
    drafts: dict[str, _Draft] = {}
    for name in names:
        if name == "self":
            drafts["self"] = _Draft("self", as_draft(checkpoint, target, options.draft_weights))
        elif name == "mtp":
            if (head := models.record_head(checkpoint)) is None:
                raise ForerunError(
                    "draft=mtp needs a model with a multi-token-prediction head, and this one has none"
                )
            drafts["mtp"] = _Draft(checkpoint.name, head=head)
        elif isinstance(name, str | os.PathLike) and name not in ("auto", "window", *INSTANT):
            draft = _named(name, checkpoint, target, options)
            label = draft.head.kind if draft.head else "model"
            drafts[f"{label} {len(drafts) + 1}" if label in drafts else label] = draft
    return drafts


def _unasked(checkpoint: Checkpoint, target: Model, options: Options) -> dict[str, _Draft]:
    """The checkpoint's own head, or else its family's small model, if all goes well."""
    name = "the model's MTP head"
    try:
        if head := models.record_head(checkpoint):
            drafts = {"mtp": _Draft(checkpoint.name, head=head)}
        elif options.device != "reference" and (sibling := sibling_of(checkpoint, target)):
            name = sibling
            drafts = {"model": _named(name, checkpoint, target, options, _SAMPLED)}
        else:
            return {}
        if not _roomy(_models(target, drafts), options):
            raise ForerunError("memory is short")
    except ForerunError as error:
        _log.info("drafting without %s: %s", name, error.__cause__ or error)
        return {}
    _log.info("drafting with %s (draft=off turns that off)", name)
    return drafts


def _roomy(every: list[Model], options: Options) -> bool:
    """Whether the budget holds these models and leaves the target, which is first, enough context."""
    wanted = pages_for(options.context or min(every[0].context, _ROOMY))
    try:
        return cache_limits(every, options).pages >= wanted
    except ForerunError:
        return False


def _named(
    name: str | os.PathLike[str], checkpoint: Checkpoint, target: Model, options: Options, stride: int = 1
) -> _Draft:
    """Its vocabulary is compared with the target's at every `stride` ids."""
    try:
        draft = open_checkpoint(name, checkpoint)
    except ForerunError as error:
        raise ForerunError(f"the draft is not {_WORDS} or self, and as a model: {error}") from error
    if draft.config.get("model_type") in head_formats():
        made = models.record_side_head(shrunk(draft, options.draft_weights), checkpoint)
        return _Draft(draft.name, head=made)
    ours, theirs = checkpoint.tokenizer, draft.tokenizer
    ids = range(0, max(ours.size, theirs.size), stride)
    if any(ours.token_bytes(i) != theirs.token_bytes(i) for i in ids):
        raise ForerunError(
            f"the draft {draft.name} has another tokenizer than {checkpoint.name}; "
            "pick a model of the same family"
        )
    return _Draft(draft.name, as_draft(draft, target, options.draft_weights))


def _readable(plan: Plan) -> int:
    return min(op.table.rows for op in plan.ops_of(Embed))

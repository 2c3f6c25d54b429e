"""From the `draft` option to a target, its draft models and its drafters."""

import logging
import os
from collections.abc import Container
from typing import Any

from forerun.cache.pages import pages_for
from forerun.errors import ForerunError
from forerun.load import Checkpoint, open_checkpoint
from forerun.options import Options
from forerun.plan.ops import Embed
from forerun.runtime.pinned_costs import pin_costs
from forerun.runtime.runner import Model, Runner, cache_limits, load_runners
from forerun.speculate.draft_models import as_draft, sibling_of
from forerun.speculate.drafters.base import Source
from forerun.speculate.drafters.custom import Custom, Drafter
from forerun.speculate.drafters.grammar import Forced
from forerun.speculate.drafters.lookup import Lookup
from forerun.speculate.drafters.model import DraftModel
from forerun.speculate.drafters.recycle import Recycle
from forerun.speculate.speculator import Speculator

_log = logging.getLogger("forerun")
INSTANT = ("lookup", "recycle", "grammar")
_ROOMY = 4096  # tokens of context that a draft which nobody asked for must leave the target
# Of the ids, one in this many shows whether a sibling has the target's vocabulary. A difference that this
# misses costs only guesses.
_SAMPLED = 61


def load_with_drafters(checkpoint: Checkpoint, options: Options) -> tuple[Runner, Speculator | None]:
    target = Model.of(checkpoint)
    names = _names(options)
    drafts: dict[str, Model] = {}
    for name in names:
        if name == "self":
            drafts["self"] = as_draft(checkpoint, target, options.draft_weights)
        elif isinstance(name, str | os.PathLike) and name not in ("auto", *INSTANT):
            label = "model" if "model" not in drafts else f"model {len(drafts) + 1}"
            drafts[label] = _named(name, checkpoint, target, options)
    by_family = "auto" in names and not drafts  # a draft model that was asked for takes the sibling's place
    if by_family:
        drafts = _sibling(checkpoint, target, options)
    runner, *draft_runners = load_runners([target, *drafts.values()], options)
    if options.draft_costs is not None:
        pin_costs(options.draft_costs, {"target": runner, **dict(zip(drafts, draft_runners, strict=True))})

    sources = built_in_sources(names, options.verify)
    sources += [Custom(name, target.plan.vocabulary) for name in names if isinstance(name, Drafter)]
    for label, draft_runner in zip(drafts, draft_runners, strict=True):
        readable = min(op.table.rows for op in draft_runner.plan.ops if isinstance(op, Embed))
        sources.append(DraftModel(label, draft_runner, readable, vouched=by_family))
    return runner, Speculator(runner, sources, options) if sources else None


def built_in_sources(names: Container[Any], verify: str, shared: bool = True) -> list[Source]:
    """Those that need no model. Under `specinfer` a guess decides the text, so requests share no memory."""
    sources: list[Source] = []
    if "lookup" in names or "auto" in names:
        sources.append(Lookup())
    if "recycle" in names or "auto" in names:
        sources.append(Recycle(verify == "coupled", shared and verify != "specinfer"))
    if "grammar" in names or "auto" in names:
        sources.append(Forced())
    return sources


def _names(options: Options) -> list[Any]:
    names = list(options.draft) if isinstance(options.draft, list | tuple) else [options.draft]
    for name in names:
        if isinstance(name, type) or not isinstance(name, str | os.PathLike | Drafter):
            raise ForerunError(
                "draft must be auto, off, lookup, recycle, grammar, self, a model, an object with a guess "
                f"method, or a list of these, not {name!r}"
            )
    if "mtp" in names:
        raise ForerunError(
            "draft=mtp needs a model with a multi-token-prediction head, and this one has none"
        )
    if "off" in names and len(names) > 1:
        raise ForerunError("draft is both off and on; give off alone")
    if options.attention_speculation is not None:  # a device skips only if every row's guess hits
        names = [name for name in names if name != "auto"]
    return [] if "off" in names or options.draft_rows == 0 else names


def _named(
    name: str | os.PathLike[str], checkpoint: Checkpoint, target: Model, options: Options, stride: int = 1
) -> Model:
    """Its vocabulary is compared with the target's at every `stride` ids."""
    try:
        draft = open_checkpoint(name)
    except ForerunError as error:
        raise ForerunError(
            f"the draft is not auto, off, lookup, recycle, grammar or self, and as a model: {error}"
        ) from error
    ours, theirs = checkpoint.tokenizer, draft.tokenizer
    if any(
        ours.token_bytes(i) != theirs.token_bytes(i) for i in range(0, max(ours.size, theirs.size), stride)
    ):
        raise ForerunError(
            f"the draft {draft.name} has another tokenizer than {checkpoint.name}; "
            "pick a model of the same family"
        )
    return as_draft(draft, target, options.draft_weights)


def _sibling(checkpoint: Checkpoint, target: Model, options: Options) -> dict[str, Model]:
    name = sibling_of(checkpoint, target)
    if name is None or options.device == "reference":
        return {}
    wanted = pages_for(options.context or min(target.context, _ROOMY))
    try:
        draft = _named(name, checkpoint, target, options, _SAMPLED)
        if cache_limits([target, draft], options).pages < wanted:
            raise ForerunError("memory is short")
    except ForerunError as error:
        _log.info("drafting without %s: %s", name, error.__cause__ or error)
        return {}
    _log.info("drafting with %s (draft=off turns that off)", name)
    return {"model": draft}

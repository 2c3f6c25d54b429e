"""From the `draft` option to the models that a target drafts with, and to its speculator."""

import logging
import os
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from forerun.errors import ForerunError
from forerun.load import Checkpoint
from forerun.load.hub import HubError
from forerun.models import Head, open_checkpoint, record_head, record_side_head
from forerun.models.nearby import heads_beside, listed_heads
from forerun.models.registry import head_formats
from forerun.options import Options
from forerun.plan.shapes import pages_for
from forerun.runtime.loading import cache_limits, memory_budget
from forerun.runtime.pinned_costs import pin_costs
from forerun.runtime.runner import Model, Runner
from forerun.speculate.draft_models import SmallModel, allowance, published_for, shrunk
from forerun.speculate.drafters import assistant, block, head
from forerun.speculate.drafters.base import Proposer
from forerun.speculate.drafters.custom import Custom, Drafter
from forerun.speculate.drafters.grammar import Forced
from forerun.speculate.drafters.lookup import Lookup
from forerun.speculate.drafters.model_proposer import GUESSING
from forerun.speculate.drafters.recycle import Recycle
from forerun.speculate.drafters.suffix import Suffix
from forerun.speculate.drafters.windowed import Windowed, windowed
from forerun.speculate.late import LateDraft, dropped, obtainable
from forerun.speculate.speculator import Speculator

_log = logging.getLogger("forerun")
INSTANT = ("lookup", "suffix", "recycle", "grammar")
_WORDS = "auto, off, lookup, suffix, recycle, grammar, mtp, window"
_ROOMY = 4096  # tokens of context that a draft which nobody asked for must leave the target
_HEADS = {"mtp": head, "eagle": head, "assistant": assistant, "dflash": block, "dspark": block}  # by kind


class _Draft(NamedTuple):
    name: str | os.PathLike[str]  # as `draft` takes it
    guesser: SmallModel | Head

    @property
    def label(self) -> str:
        if isinstance(self.guesser, Head):
            return self.guesser.kind
        return "self" if self.name == "self" else "model"


class DraftSetup:
    """Who will guess for a target. Load `models`, the target first, and give `speculator` their runners.

    With `patient`, a small model that `auto` takes is among them. Otherwise it may come later.
    """

    def __init__(
        self, checkpoint: Checkpoint, target: Model, options: Options, patient: bool = False
    ) -> None:
        if options.verify == "specinfer" and options.draft_weights == "auto":
            options = replace(options, draft_weights="q4")  # a seed must keep the text that it decides
        self._checkpoint, self._target, self._options = checkpoint, target, options
        names = self._names = _names(options)
        self._windowed = "window" in names
        self._late: list[str] = []

        # A draft model or a head that was asked for takes the place of auto's.
        named = dict.fromkeys(
            x for x in names if not isinstance(x, Drafter) and x not in ("auto", "window", *INSTANT)
        )
        self._unasked = "auto" in names and not named
        self.drafts = self._fitting([self._named(name) for name in named])
        if self._unasked:
            # Where a draft decides the text, or drafting must repeat, it cannot join when it happens to.
            self.drafts = self._found(patient or options.verify == "specinfer" or bool(options.draft_costs))

        # A head does the window's work for less. Under specinfer the clock must not choose who guesses.
        self._headed = any(isinstance(x.guesser, Head) for x in self.drafts)
        if "auto" in names and not (self._windowed or self._headed or options.verify == "specinfer"):
            self._windowed = True
            self._windowed = self._roomy(self.drafts)
        self.models = self._models(self.drafts)

    def speculator(self, target: Runner, *others: Runner) -> Speculator | None:
        options, names, left = self._options, self._names, list(others)
        proposers = built_in_proposers(names, options.verify)
        proposers += [Custom(name, target.plan.vocabulary) for name in names if isinstance(name, Drafter)]
        small = sum(isinstance(x.guesser, SmallModel) for x in self.drafts)
        runners: dict[str, Runner] = {}
        for draft in self.drafts:
            label = f"{draft.label} {len(runners) + 1}" if draft.label in runners else draft.label
            if isinstance(draft.guesser, Head):
                made = _HEADS[draft.guesser.kind].proposer(draft.guesser, [target, *others[small:]], options)
            else:
                made = draft.guesser.proposer(label, left.pop(0))
                made.vouched = self._unasked
            proposers.append(made)
            runners[label] = made.runner
        if self._windowed:
            proposers.append(Windowed(target, options.attention_window, unasked="window" not in names))
        if options.draft_costs is not None:
            pin_costs(options.draft_costs, {"target": target, **runners}, runners if self._unasked else ())
        if not proposers:
            return None
        speculator = Speculator(target, proposers, options)
        seek_head = self._unasked and not self._headed and self._may_have_head()
        if self._late or seek_head:
            speculator.late = LateDraft(
                self._late, self._checkpoint, self._target, target, options, seek_head
            )
        return speculator

    def _named(self, name: str | os.PathLike[str]) -> _Draft:
        checkpoint = self._checkpoint
        if name == "mtp":
            if own := record_head(checkpoint):
                return _Draft(name, own)
            for path in heads_beside(checkpoint):
                if (side := self._named(path)).label == "mtp":
                    return side
            raise ForerunError(
                "draft=mtp needs a model with a multi-token-prediction head, and this one has none"
            )
        try:
            draft = checkpoint if name == "self" else open_checkpoint(name, checkpoint)
        except ForerunError as error:
            raise ForerunError(f"the draft is not {_WORDS} or self, and as a model: {error}") from error
        return self._of(name, draft)

    def _of(self, name: str | os.PathLike[str], draft: Checkpoint) -> _Draft:
        target, weights = self._checkpoint, self._options.draft_weights
        if draft.config.get("model_type") in head_formats():
            return _Draft(name, cast(Head, record_side_head(shrunk(draft, weights), target)))
        return _Draft(name, SmallModel.of(draft, target, self._target, weights))

    def _fitting(self, drafts: list[_Draft]) -> list[_Draft]:
        """Without the last few, if the budget holds the target only without them."""
        if len(heads := [x.label for x in drafts if isinstance(x.guesser, Head)]) > 1:
            raise ForerunError(f"draft names {len(heads)} heads ({', '.join(heads)}); give one")
        while drafts:
            models = self._models(drafts)
            try:
                cache_limits(models, self._options)
                break
            except ForerunError as error:
                cache_limits(self._models([]), self._options)
                dropped(os.fspath(drafts.pop().name), error)
        return drafts

    def _found(self, patient: bool) -> list[_Draft]:
        """The best draft at hand that works and fits. Unless `patient`, small models are left for later."""
        options, target = self._options, self._target
        if draft := self._first(self._local_heads()):
            return [draft]
        if options.device == "reference":
            return []
        # Under specinfer a new kind of draft would give a seed another text.
        published = published_for(self._checkpoint, target, any_family=options.verify != "specinfer")
        if patient:
            draft = self._first(
                (x.name, x) for x in obtainable([x.name for x in published], self._checkpoint)
            )
            return [draft] if draft else []
        for small in published:
            if not self._late:
                self._target = replace(target, reserved=allowance(small, memory_budget(options)))
            if self._roomy([]):
                self._late.append(small.name)
            else:
                self._target = target
                dropped(small.name, "memory is short")
        return []

    def _local_heads(self) -> Iterator[tuple[str | os.PathLike[str], Checkpoint | None]]:
        yield "mtp", None
        if self._options.verify != "specinfer":
            for name in (*map(str, heads_beside(self._checkpoint)), *listed_heads(self._checkpoint)):
                try:
                    yield name, open_checkpoint(name, self._checkpoint, cached_only=True)
                except HubError:
                    continue
                except ForerunError as error:
                    dropped(name, error)

    def _first(self, found: Iterator[tuple[str | os.PathLike[str], Checkpoint | None]]) -> _Draft | None:
        for name, checkpoint in found:
            title = os.fspath(name) if checkpoint else "the model's MTP head"
            try:
                if checkpoint:
                    draft = self._of(name, checkpoint)
                elif own := record_head(self._checkpoint):
                    draft = _Draft(name, own)
                else:
                    continue
                if not self._roomy([draft]):
                    raise ForerunError("memory is short")
            except ForerunError as error:
                dropped(title, error)
            else:
                _log.info("drafting with %s (draft=off turns that off)", title)
                return draft
        return None

    def _may_have_head(self) -> bool:
        """On the hub: one that its family lists, or a side file in the repository of a GGUF model."""
        checkpoint = self._checkpoint
        from_hub = checkpoint.format == "gguf" and not os.path.exists(os.path.expanduser(checkpoint.name))
        return self._options.verify != "specinfer" and (from_hub or bool(listed_heads(checkpoint)))

    def _models(self, drafts: Sequence[_Draft]) -> list[Model]:
        """The target first, as a head needs it; then the small models; then the head's own."""
        target, own = self._target, list[Model]()
        if self._windowed:
            target = replace(
                target, companions=((windowed(target.plan, self._options.attention_window), GUESSING),)
            )
        for name, guesser in drafts:
            if isinstance(guesser, Head):
                title = self._checkpoint.name if name == "mtp" else os.fspath(name)
                target, *own = _HEADS[guesser.kind].models(title, guesser, target)
        return [target, *(x.guesser.model for x in drafts if isinstance(x.guesser, SmallModel)), *own]

    def _roomy(self, drafts: Sequence[_Draft]) -> bool:
        """Whether the budget holds these beside the target, and leaves it enough context."""
        models, wanted = self._models(drafts), self._options.context or min(self._target.context, _ROOMY)
        try:
            return cache_limits(models, self._options).pages >= pages_for(wanted)
        except ForerunError:
            return False


def built_in_proposers(names: Container[Any], verify: str, shared: bool = True) -> list[Proposer]:
    """Those that need no model. Under `specinfer` a guess decides the text, so requests share no memory."""
    shared = shared and verify != "specinfer"
    made: dict[str, Proposer] = {"lookup": Lookup(), "recycle": Recycle(verify == "coupled", shared)}
    made |= {"grammar": Forced(), "suffix": Suffix()} if shared else {"grammar": Forced()}
    return [proposer for name, proposer in made.items() if name in names or "auto" in names]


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
    if "suffix" in names and options.verify == "specinfer":
        raise ForerunError("draft=suffix would let one request change another's text under verify=specinfer")
    if options.attention_speculation is not None:  # a device skips only if every row's guess hits
        names = [name for name in names if name != "auto"]
    return [] if "off" in names or options.draft_rows == 0 else names

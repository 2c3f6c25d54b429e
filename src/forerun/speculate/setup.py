"""From the `draft` option to the models that a target drafts with, and to its speculator."""

import logging
import os
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import Any

from forerun.cache.disk.tier import DiskTier
from forerun.errors import ForerunError
from forerun.load import Checkpoint
from forerun.models import Head
from forerun.options import Options
from forerun.plan.ops import Plan
from forerun.plan.shapes import pages_for
from forerun.plan.split import Side
from forerun.runtime.budget import cache_limits, memory_budget
from forerun.runtime.pinned_costs import pin_costs
from forerun.runtime.runner import Model, Runner
from forerun.runtime.split import split_share
from forerun.speculate.draft_models import SmallModel, allowance, published_for
from forerun.speculate.drafters import assistant, block, head
from forerun.speculate.drafters.base import Proposer
from forerun.speculate.drafters.custom import Custom, Drafter
from forerun.speculate.drafters.grammar import Forced
from forerun.speculate.drafters.lookup import Lookup
from forerun.speculate.drafters.model_proposer import GUESSING
from forerun.speculate.drafters.recycle import Recycle
from forerun.speculate.drafters.suffix import Suffix
from forerun.speculate.drafters.windowed import Windowed, windowed
from forerun.speculate.finder import WORDS, Candidate, Draft, DraftFinder
from forerun.speculate.late import LateDraft, dropped
from forerun.speculate.speculator import Speculator

_log = logging.getLogger("forerun")
INSTANT = ("lookup", "suffix", "recycle", "grammar")
_ROOMY = 4096  # tokens of context that a draft which nobody asked for must leave the target
_HEADS = {"mtp": head, "eagle": head, "assistant": assistant, "dflash": block, "dspark": block}  # by kind


class DraftSetup:
    """Who will guess for a target. Load `models`, the target first, and give `speculator` their runners.

    The options' device is settled, so a draft takes only the room that the target leaves there.
    With `patient`, a small model that `auto` takes is among them. Otherwise it may come later.
    """

    def __init__(
        self, checkpoint: Checkpoint, target: Model, options: Options, patient: bool = False
    ) -> None:
        if options.verify == "specinfer" and options.draft_weights == "auto":
            options = replace(options, draft_weights="q4")  # a seed must keep the text that it decides
        self._checkpoint, self._target, self._options = checkpoint, target, options
        self._finder = DraftFinder(checkpoint, target, options.draft_weights)
        names = self._names = _names(options)
        self._windowed = "window" in names
        self._late: list[str] = []
        self._seek_head = self._any_dropped = False

        # A draft model or a head that was asked for takes the place of auto's.
        named = dict.fromkeys(
            x for x in names if not isinstance(x, Drafter) and x not in ("auto", "window", *INSTANT)
        )
        self._unasked = "auto" in names and not named
        self.drafts = self._fitting([self._finder.named(name) for name in named])
        if self._unasked:
            # Where a draft decides the text, or drafting must repeat, it cannot join when it happens to.
            self.drafts = self._found(patient or options.verify == "specinfer" or bool(options.draft_costs))

        # A head does the window's work for less. Under specinfer the clock must not choose who guesses.
        self._headed = any(isinstance(x.guesser, Head) for x in self.drafts)
        if "auto" in names and not (self._windowed or self._headed or options.verify == "specinfer"):
            self._windowed = True
            self._windowed = self._roomy(self.drafts)
        self.models = self._models(self.drafts)

    @property
    def head_plans(self) -> list[Plan]:
        """Those that keep data under the target's page numbers."""
        heads = [model for model in self.models if not model.own_pages]
        return [plan for model in heads for plan in (model.plan, *(x for x, _ in model.companions))]

    def speculator(self, target: Runner, *others: Runner, disk: DiskTier | None = None) -> Speculator | None:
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
                made = draft.guesser.proposer(label, left.pop(0), disk)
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
        if self._late or self._seek_head:
            speculator.late = LateDraft(
                self._late, self._checkpoint, self._target, target, options, self._seek_head, disk
            )
        return speculator

    def _fitting(self, drafts: list[Draft]) -> list[Draft]:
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

    def _found(self, patient: bool) -> list[Draft]:
        """The best draft at hand that works and fits. Unless `patient`, small models are left for later."""
        options, target = self._options, self._target
        exact = options.verify != "specinfer"  # or a new kind of draft would give a seed another text
        if (heads := self._first(self._finder.heads(apart=exact))) or options.device == "reference":
            return heads
        self._seek_head = exact and not self._any_dropped and self._finder.hub_may_have_head()
        published = published_for(self._checkpoint, target, any_family=exact)
        if patient:
            return self._first(self._finder.small_models([x.name for x in published]))
        budget = memory_budget(options, Side.HOST if split_share(target.plan, options) else None)
        for i, small in enumerate(published):  # the later ones are smaller, and fit where this does
            self._target = replace(target, reserved=allowance(small, budget))
            if self._roomy([]):
                self._late = [x.name for x in published[i:]]
                break
            self._target = target
            dropped(small.name, "memory is short")
        return []

    def _first(self, candidates: Iterable[Candidate]) -> list[Draft]:
        for title, make in candidates:
            try:
                if (draft := make()) is None:
                    continue
                if not self._roomy([draft]):
                    raise ForerunError("memory is short")
            except ForerunError as error:
                self._any_dropped = True
                dropped(title, error)
            else:
                _log.info("drafting with %s (draft=off turns that off)", title)
                return [draft]
        return []

    def _models(self, drafts: Sequence[Draft]) -> list[Model]:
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

    def _roomy(self, drafts: Sequence[Draft]) -> bool:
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
                f"draft must be {WORDS}, self, a model, an object with a guess method, or a list of these, "
                f"not {name!r}"
            )
    if "off" in names and len(names) > 1:
        raise ForerunError("draft is both off and on; give off alone")
    if "suffix" in names and options.verify == "specinfer":
        raise ForerunError("draft=suffix would let one request change another's text under verify=specinfer")
    if options.attention_speculation is not None:  # a device skips only if every row's guess hits
        names = [name for name in names if name != "auto"]
    return [] if "off" in names or options.draft_rows == 0 else names

"""forerun's arms in the benchmark of drafting. They share one loaded target, and differ in who guesses."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from time import perf_counter
from typing import NamedTuple

from forerun.engine import Engine
from forerun.engine.results import Output
from forerun.errors import ForerunError
from forerun.measure import conditions
from forerun.measure.arm import Trial, TrialAnswer, TrialRequest, greedy
from forerun.measure.internals import keep_only, watched
from forerun.measure.rounds import Finding
from forerun.models import open_checkpoint
from forerun.options import Options
from forerun.runtime.runner import MAX_SEQUENCES, Model, Runner
from forerun.sampling.params import SamplingParams
from forerun.speculate.drafters.base import Proposer
from forerun.speculate.drafters.foreign import ForeignDraft
from forerun.speculate.drafters.model import DraftModel
from forerun.speculate.drafters.model_proposer import ModelProposer
from forerun.speculate.drafters.windowed import Windowed
from forerun.speculate.setup import INSTANT, DraftSetup, built_in_proposers
from forerun.speculate.speculator import Speculator

OFF = "off"
_MODELLESS = (*INSTANT, "window")


class _Pass(NamedTuple):
    of_target: bool
    started: float
    ended: float


@dataclass(frozen=True)
class DraftingArm:
    drafters: tuple[str, ...]
    options: Options
    temperature: float = 0
    like_specinfer: bool = False  # draft as it must: by a model alone, and with nothing from other sequences


def drafter_sets(options: Options, drafters: Sequence[str] | None) -> dict[str, tuple[str, ...]]:
    """The drafters of each arm but off, by the arm's name."""
    own = [options.draft] if isinstance(options.draft, str) else options.draft
    given = [[x] if os.path.exists(x) else x.split("+") for x in drafters or ()] or [own]
    if any(not all(names) or (OFF in names and len(names) > 1) for names in given):
        raise ForerunError("an arm is off alone, or drafters joined by +, such as lookup+recycle")
    sets = dict.fromkeys(tuple(names) for names in given if OFF not in names)
    short = {"+".join(os.path.basename(x.rstrip("/")) for x in names): names for names in sets}
    return short if len(short) == len(sets) and OFF not in short else {"+".join(x): x for x in sets}


class Lineup:
    def __init__(self, model: str, options: Options, entries: Mapping[str, DraftingArm]) -> None:
        entries = _with_auto_named(model, options, entries)
        names = list(dict.fromkeys(name for entry in entries.values() for name in entry.drafters))
        self.engine = Engine(model, replace(options, draft=names or OFF))
        self.engine.wait_for_draft()
        self._entries, self._passes = entries, list[_Pass]()

        with self.engine.paused() as core:
            self._runner = core.runner = self._timed(core.runner, of_target=True)
            loaded = core.speculator.proposers if core.speculator else []
        models = [x for x in loaded if isinstance(x, ModelProposer) and not isinstance(x, Windowed)]
        for draft in models:
            own = draft.model if isinstance(draft, ForeignDraft) else draft
            own.runner = self._timed(own.runner)
        # Each name brings one model, in order. auto brings its own only where no other name does.
        owners = [name for name in names if name not in ("auto", *_MODELLESS)] or ["auto"]
        by_name = dict(zip(owners, models, strict=True)) if models else {}
        self._speculators = {arm: self._speculator(entry, by_name) for arm, entry in entries.items()}

    def setting(self, model: str, rounds: int) -> Finding:
        ran = conditions.of_model(model, self.engine, rounds)
        return ran.plus(arms={arm: self._describe(arm) for arm in self._entries})

    def answer(self, arm: str, requests: Sequence[TrialRequest], goes_on: bool = False) -> Trial:
        """If the conversation `goes_on`, the arm's drafters remember it for their next turn."""
        with self._cold(arm, goes_on):
            outputs = self.engine.generate_many([x.tokens for x in requests], [_params(x) for x in requests])
            ended = perf_counter()
        first, *passes = self._passes or [_Pass(True, ended, ended)]  # none if the prompt fills the context
        seconds = ended - first.ended
        return Trial(
            answers=[_answer(output) for output in outputs],
            decode_seconds=seconds,
            passes=sum(x.of_target for x in passes),
            draft_seconds=max(output.stats.draft_seconds for output in outputs),
            target_seconds=sum(x.ended - x.started for x in passes if x.of_target),
            python_seconds=seconds - sum(x.ended - x.started for x in passes),
        )

    def first_token(self, arm: str, prompt: list[int]) -> float:
        """A few tokens follow it, since drafting them could hold the first one up."""
        keep_only(self.engine, prompt, 0)
        with self._cold(arm):
            started = perf_counter()
            return min([perf_counter() - started for _ in self.engine.stream(prompt, greedy(4))])

    @contextmanager
    def _cold(self, arm: str, goes_on: bool = False) -> Iterator[None]:
        """Drafters forget as their turn ends: a draft model's pages would otherwise serve the next arm."""
        speculator = self._speculators[arm]
        with self.engine.paused() as core:
            core.speculator = speculator
            core.scheduler.most_running = speculator.most_sequences if speculator else MAX_SEQUENCES
            self._passes.clear()
        yield
        with self.engine.paused() as core:
            core.speculator = None
            if speculator and goes_on:
                others = [x for name, x in self._speculators.items() if x and name != arm]
                for shared in {x for other in others for x in other.proposers} & {*speculator.proposers}:
                    shared.forget()
            elif speculator:
                speculator.forget()

    def _timed(self, runner: Runner, of_target: bool = False) -> Runner:
        return watched(runner, lambda batch, *span: self._passes.append(_Pass(of_target, *span)))

    def _speculator(self, entry: DraftingArm, models: Mapping[str, Proposer]) -> Speculator | None:
        names, verify = {*entry.drafters}, entry.options.verify
        if entry.options.attention_speculation is not None:
            names.discard("auto")
        own_models = [model for name, model in models.items() if name in names]
        has_head = any(not isinstance(model, DraftModel | ForeignDraft) for model in own_models)
        useful = "auto" in names and not (has_head or entry.like_specinfer or verify == "specinfer")
        if "window" in names or useful:
            windowed = Windowed(self._runner, entry.options.attention_window, "window" not in names)
            windowed.runner = self._timed(windowed.runner)
            own_models.append(windowed)
        proposers = built_in_proposers(names, verify, shared=not entry.like_specinfer)
        proposers = [own_models[0]] if entry.like_specinfer and own_models else [*proposers, *own_models]
        if not proposers or entry.options.draft_rows == 0:
            return None
        return Speculator(self._runner, proposers, entry.options)

    def _describe(self, arm: str) -> str:
        entry, speculator = self._entries[arm], self._speculators[arm]
        parts = ["plain decoding"]
        if speculator:
            parts = [" + ".join(proposer.name for proposer in speculator.proposers), entry.options.verify]
            for limit in ("rows", "depth", "branches", "split"):
                if value := getattr(entry.options, f"draft_{limit}"):
                    parts.append(f"{limit} {value}")
        return ", ".join([*parts, f"temperature {entry.temperature:g}"])


def _with_auto_named(
    model: str, options: Options, entries: Mapping[str, DraftingArm]
) -> Mapping[str, DraftingArm]:
    """auto loads no draft beside a model or head that was asked for, even another arm's."""
    modelless = [arm for arm, entry in entries.items() if {*entry.drafters} <= {"auto", *_MODELLESS}]
    needy = [arm for arm in modelless if "auto" in entries[arm].drafters]
    if not needy or len(modelless) == len(entries):
        return entries
    checkpoint = open_checkpoint(model)
    setup = DraftSetup(checkpoint, Model.of(checkpoint), replace(options, draft="auto"), patient=True)
    found = [os.fspath(draft.name) for draft in setup.drafts]
    return {**entries, **{x: replace(entries[x], drafters=(*entries[x].drafters, *found)) for x in needy}}


def _params(request: TrialRequest) -> SamplingParams:
    return SamplingParams(
        max_tokens=request.max_tokens,
        temperature=request.temperature,
        top_k=0,
        top_p=1,
        min_p=0,
        repeat_penalty=1,
        seed=request.seed,
        prediction=request.prediction,
        json_schema=request.json_schema,
    )


def _answer(output: Output) -> TrialAnswer:
    return TrialAnswer(
        tokens=len(output.token_ids),
        steps=max(output.stats.steps - 1, 0),
        drafted=output.stats.drafted,
        accepted=output.stats.accepted,
        accepted_from=dict(Counter(filter(None, output.guessed_by))),
        token_ids=output.token_ids,
        text=output.text,
    )

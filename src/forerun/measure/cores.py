"""How a step would share out on many cores: real steps, timed task by task, and replayed in a simulation."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from time import perf_counter

from forerun import _native
from forerun.backends.cpu import CpuBackend
from forerun.engine import Engine
from forerun.errors import ForerunError
from forerun.measure import conditions
from forerun.measure.arm import greedy, require_context
from forerun.measure.internals import planted, runner_of, watching, without_drafts
from forerun.measure.passage import passage_tokens
from forerun.measure.replay import BARRIER_SECONDS, replay
from forerun.measure.report import Report
from forerun.measure.rounds import Finding, Progress, Rounds
from forerun.measure.settings import CoresSettings
from forerun.options import Options
from forerun.plan.batch import Batch

_TREE = 16  # rows
_STEPS = 4  # in a round
_LOSSES = ("python", "serial", "barrier", "idle")


@dataclass(frozen=True)
class TracedStep:
    """From the end of one pass of the target to the end of the next."""

    rows: int
    seconds: float
    target_seconds: float
    jobs: Sequence[_native.TracedJob]


def run(model: str, options: Options, settings: CoresSettings, progress: Progress) -> Report:
    rounds, found = Rounds(settings.rounds, progress), []
    options = replace(options, draft_rows=options.draft_rows or _TREE - 1)
    for threads in settings.counts:
        progress(f"loading for {threads} threads")
        with Engine(model, replace(options, threads=threads)) as engine:
            engine.wait_for_draft()
            ran = conditions.of_model(model, engine, rounds.count).plus(threads=1)
            arms = _measure(engine, settings, rounds, drafts=options.draft != "off")
        found += [Finding(threads=threads, step=name, **vars(arm)) for name, arm in arms.items()]
    assumed = Finding(bandwidth=settings.bandwidth * 1e9, barrier_seconds=BARRIER_SECONDS)
    report = Report(conditions=ran, depth=settings.tokens, assumed=assumed, steps=found)
    machine = f"{settings.bandwidth:g} GB/s, and barriers of {BARRIER_SECONDS * 1e6:g} us times log2(threads)"
    report.heading(ran, ("simulated", f"more cores like this one, {machine}"))
    shares = {f"{name}_share": name for name in ("lost", *_LOSSES, "drafting")}
    report.table(f"A step after {settings.tokens} tokens", found, "threads step rows seconds", **shares)
    return report


def _measure(engine: Engine, settings: CoresSettings, rounds: Rounds, drafts: bool) -> dict[str, Finding]:
    backend = runner_of(engine).backend
    if not isinstance(backend, CpuBackend):
        raise ForerunError("only the CPU's threads can be traced; leave out --device")
    require_context(settings.tokens + 2 * _STEPS * _TREE, engine.context, "lower --depth")
    prompt = passage_tokens(engine.tokenizer, settings.tokens)

    def measured() -> Finding:
        return replayed(_traced_steps(engine, backend.pool, prompt), engine.threads, settings.bandwidth * 1e9)

    def undrafted() -> Finding:
        with without_drafts(engine):
            return measured()

    backend.pool.trace(True)  # from the start, since so many threads would only crowd the real cores
    with planted(engine, [prompt], len(prompt)):
        arms = {"one row": undrafted} | ({"a tree": measured} if drafts else {})
        return rounds.findings(f"{engine.threads} threads", arms)


def _traced_steps(engine: Engine, pool: _native.Pool, prompt: list[int]) -> list[TracedStep]:
    """A few steps of an answer, past its first two: in those, the prompt ends and a draft model reads it."""
    steps: list[TracedStep] = []
    since = perf_counter()

    def watch(batch: Batch, started: float, ended: float) -> None:
        nonlocal since
        steps.append(TracedStep(len(batch[0].tokens), ended - since, ended - started, pool.trace(True)))
        since = perf_counter()

    with watching(engine, watch):
        for _ in engine.stream(prompt, greedy(_STEPS * _TREE)):
            if len(steps) >= 2 + _STEPS:
                break
    return steps[2 : 2 + _STEPS]


def replayed(steps: Sequence[TracedStep], threads: int, bandwidth: float) -> Finding:
    """Their mean. Whatever is in no job takes as long as it did, and all of that counts as lost.

    `drafting` is the part of the work that is a draft model's, so it adds to `lost` with no overlap.
    """
    total: Counter[str] = Counter()
    for step in steps:
        target_start = step.jobs[-1].ends[-1] - step.target_seconds
        parts = {"python": step.seconds - step.target_seconds, "serial": step.target_seconds}
        drafting = 0.0
        for job in step.jobs:
            tasks = [end - start for start, end in pairwise([job.start, *job.ends])]
            time, drafts = replay(tasks, job.bytes, job.at_once, threads, bandwidth), job.start < target_start
            parts["python" if drafts else "serial"] -= sum(tasks)
            total.update({"work": time.least, "barrier": time.barrier, "idle": time.idle})
            drafting += drafts * time.least
        total.update(parts | {"drafting": drafting})
    lost = sum(total[name] for name in _LOSSES)
    seconds = lost + total["work"]
    return Finding(
        rows=sum(step.rows for step in steps) / len(steps),
        seconds=seconds / len(steps),
        lost_share=lost / seconds,
        **{f"{name}_share": total[name] / seconds for name in (*_LOSSES, "drafting")},
    )

"""Puts an exam's questions to this build, arm by arm."""

import json
import tempfile
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from forerun.backends.cpu import CpuBackend, chosen_isa
from forerun.backends.reference import ReferenceBackend
from forerun.engine import Engine
from forerun.engine.results import Output
from forerun.errors import ForerunError
from forerun.measure.gate.record import DraftTrace, Exam, ExamArm, Machine, Speed, Token
from forerun.measure.internals import forget, runner_of
from forerun.measure.rounds import Progress
from forerun.options import Options
from forerun.runtime.machine import cpu_name
from forerun.sampling.params import SamplingParams

TOP = 5


@dataclass(frozen=True)
class ArmRun:
    """What one arm gave."""

    answers: list[list[Token]]
    drafting: list[DraftTrace]
    speed: Speed
    machine: Machine


def run_arms(model: str, options: Options, exam: Exam, progress: Progress) -> dict[str, ArmRun]:
    """Each set of drafters has a load of its own, so nothing that one learns reaches another."""
    runs = {}
    # Calibration carries over from one sequence to four, so the order must not be that of a file's keys.
    ordered = sorted(exam.arms.items(), key=lambda item: (item[1].drafters, item[1].sequences))
    for drafters, arms in groupby(ordered, key=lambda item: item[1].drafters):
        progress("loading")
        with _load(model, options, exam, drafters) as engine:  # the next load's budget is what is free
            for name, arm in arms:
                progress(name)
                runs[name] = _run(engine, exam, arm)
    return runs


def _load(model: str, options: Options, exam: Exam, drafters: list[str]) -> Engine:
    with tempfile.TemporaryDirectory() as folder:
        costs = Path(folder, "gate-costs.json")
        costs.write_text(json.dumps(exam.costs), encoding="utf-8")
        keywords = vars(options) | exam.options | {"draft": drafters or "off", "draft_costs": costs}
        engine = Engine(model, Options.from_keywords(keywords))
    if engine.short_of_memory:
        raise _short_of_memory()
    return engine


def _run(engine: Engine, exam: Exam, arm: ExamArm) -> ArmRun:
    forget(engine)
    drafting = engine.status().drafting
    params = SamplingParams(max_tokens=exam.max_tokens, temperature=0, repeat_penalty=1, seed=0, logprobs=TOP)
    prompts = [exam.prefix + question for question in exam.questions]
    # The prompts of one call reach the scheduler together and in order, so no race decides the batches.
    groups = [prompts[i : i + arm.sequences] for i in range(0, len(prompts), arm.sequences)]
    batches = [engine.generate_many(group, [params] * len(group)) for group in groups]
    outputs = [output for batch in batches for output in batch]
    if engine.status().drafting != drafting:  # the engine goes on without drafters that raise
        raise ForerunError(f"the gate failed: drafting with {'+'.join(arm.drafters)} broke down")
    if any(output.stats.preemptions for output in outputs):
        raise _short_of_memory()
    return ArmRun(
        answers=[_tokens(output) for output in outputs],
        drafting=[DraftTrace(x.stats.steps, x.stats.drafted_by, x.guessed_by) for x in outputs],
        speed=_speed(batches),
        machine=_machine(engine),
    )


def _tokens(output: Output) -> list[Token]:
    entries = zip(output.token_ids, output.logprobs or (), strict=True)
    return [Token(token, x.logprob, list(x.top), list(x.top.values())) for token, x in entries]


def _speed(batches: list[list[Output]]) -> Speed:
    """Prefill is up to the first token of all. A batch decodes from its first token to its last."""
    first = min((output.stats for output in batches[0]), key=lambda x: x.prefill_seconds)
    tokens = sum(len(output.token_ids) - 1 for batch in batches for output in batch)
    seconds = sum(
        max(x.stats.prefill_seconds + x.stats.decode_seconds for x in batch)
        - min(x.stats.prefill_seconds for x in batch)
        for batch in batches
    )
    return Speed(first.prompt_tokens / first.prefill_seconds, tokens / seconds if tokens else None)


def _machine(engine: Engine) -> Machine:
    backend, on_cpu = runner_of(engine).backend, Machine(cpu_name(), chosen_isa(), engine.threads, "cpu")
    if isinstance(backend, CpuBackend):
        return on_cpu
    return replace(on_cpu, device="reference" if isinstance(backend, ReferenceBackend) else "cuda")


def _short_of_memory() -> ForerunError:
    return ForerunError("the cache cannot hold the gate's four answers at once; raise --memory, or free some")

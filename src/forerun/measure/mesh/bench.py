"""`bench --mesh`: goes down one text, and measures at each depth. Every input is checked first."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from forerun.errors import ForerunError
from forerun.llm import LLM
from forerun.measure.cache import conditions
from forerun.measure.mesh.plot import plot
from forerun.measure.mesh.quality import measure_quality
from forerun.measure.mesh.report import MeshReport
from forerun.measure.mesh.settings import DEPTHS, Sweep
from forerun.measure.mesh.speed import Race
from forerun.measure.mesh.stage import Stage, plant_facts
from forerun.measure.mesh.trace import write_trace
from forerun.measure.outputs import check_plot, check_writable
from forerun.measure.quality.evaluate import read_prose
from forerun.measure.quality.scoring import opening, plain_tokens
from forerun.measure.rounds import Rounds
from forerun.measure.settings import ROUNDS, BenchSettings, LongContext
from forerun.options import Options
from forerun.runtime.meshes import refuse_unfit


def bench_mesh(
    model: str,
    options: Options,
    settings: BenchSettings,
    wanted: LongContext,
    sweep: Sweep,
    progress: Callable[[str], None],
) -> MeshReport:
    depths, windows = wanted.depths or list(DEPTHS), sweep.window_values
    scores, times = wanted.mesh != "speed", wanted.mesh != "quality"
    window = windows[-1] if scores else windows[0]
    if depths[0] < 2 * window:
        raise ForerunError(f"attention is exact below {2 * window} tokens; raise depth, or lower --windows")
    if sweep.plot:
        check_plot(Path(sweep.plot))
    if wanted.trace:
        check_writable(Path(wanted.trace), "--trace")
    assert sweep.text is not None
    prose = read_prose(sweep.text)
    progress("loading")
    llm = LLM(model, **vars(replace(options, draft="off")))
    refuse_unfit(llm._runner.plan)

    tokenizer, read = (
        llm._checkpoint.tokenizer,
        max(scores * sweep.scored_tokens, times * settings.decode_tokens),
    )
    tokens = opening(tokenizer) + plain_tokens(tokenizer, prose)
    if len(tokens) <= depths[-1] + read:
        raise ForerunError(
            f"{sweep.text} has {len(tokens)} tokens, and the benchmark needs {depths[-1] + read + 1}; "
            "give a longer text, or lower depth"
        )
    tokens, facts = plant_facts(tokenizer, tokens, depths, scores * sweep.facts, window, read)
    llm._checked([max(tokens)])  # a tokenizer may know more tokens than its model
    room = max([read, *(len(x.question + x.answer) for x in facts)])
    stage = Stage(llm, tokens, depths[-1], room, caches=1 + times)
    race = Race(stage, options, sweep.tolerance_values, windows[0]) if times else None

    rounds, quality, speeds = Rounds(settings.rounds or ROUNDS, progress), [], []
    for depth in depths:
        progress(f"filling the cache with {depth} tokens")
        stage.deepen(depth)
        if scores:
            quality += measure_quality(stage, sweep, [x for x in facts if x.depth == depth], progress)
        if race:
            speeds.append(race.run(settings.decode_tokens, rounds))
    report = MeshReport(
        conditions=conditions.of_model(model, llm, rounds.count),
        text=sweep.text,
        quality=quality,
        speeds=speeds,
        projections=race.project(speeds[-1]) if race else [],
    )
    if race and wanted.trace:
        write_trace(Path(wanted.trace), race.timelines)
    if sweep.plot:
        plot(report, Path(sweep.plot))
    return report

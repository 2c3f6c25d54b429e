"""The benchmark of the mesh: goes down one text, and measures at each depth. Inputs are checked first."""

from itertools import groupby
from pathlib import Path

from forerun.errors import ForerunError
from forerun.measure import conditions
from forerun.measure.arm import undrafted
from forerun.measure.internals import runner_of
from forerun.measure.mesh.plot import plot
from forerun.measure.mesh.quality import measure_quality
from forerun.measure.mesh.speed import Race
from forerun.measure.mesh.stage import Stage, plant_facts
from forerun.measure.mesh.trace import write_trace
from forerun.measure.outputs import check_plot, check_writable
from forerun.measure.quality.evaluate import read_prose
from forerun.measure.quality.scoring import opening, plain_tokens
from forerun.measure.report import Report, show
from forerun.measure.rounds import Finding, Progress, Rounds
from forerun.measure.settings import MeshSettings
from forerun.options import Options
from forerun.runtime.meshes import refuse_unfit


def run(model: str, options: Options, settings: MeshSettings, progress: Progress) -> Report:
    depths, windows = settings.depths, settings.window_values
    scores, times = settings.wants("quality"), settings.wants("speed")
    window = windows[-1] if scores else windows[0]
    if depths[0] < 2 * window:
        raise ForerunError(f"attention is exact below {2 * window} tokens; raise depth, or lower --windows")
    if settings.plot:
        check_plot(Path(settings.plot))
    if settings.trace:
        check_writable(Path(settings.trace), "--trace")
    assert settings.text is not None
    prose = read_prose(settings.text)
    progress("loading")
    engine = undrafted(model, options)
    refuse_unfit(runner_of(engine).plan)

    tokenizer, read = engine.tokenizer, max(scores * settings.scored_tokens, times * settings.decode_tokens)
    tokens = opening(tokenizer) + plain_tokens(tokenizer, prose)
    if len(tokens) <= depths[-1] + read:
        raise ForerunError(
            f"{settings.text} has {len(tokens)} tokens, and the benchmark needs {depths[-1] + read + 1}; "
            "give a longer text, or lower depth"
        )
    tokens, facts = plant_facts(tokenizer, tokens, depths, scores * settings.facts, window, read)
    engine.encode([max(tokens)])  # a tokenizer may know more tokens than its model
    room = max([read, *(len(x.question + x.answer) for x in facts)])
    stage = Stage(engine, tokens, depths[-1], room, caches=1 + times)
    race = Race(stage, options, settings.tolerance_values, windows[0]) if times else None

    rounds, quality, speeds = Rounds(settings.rounds, progress), [], []
    for depth in depths:
        progress(f"filling the cache with {depth} tokens")
        stage.deepen(depth)
        if scores:
            quality += measure_quality(stage, settings, [x for x in facts if x.depth == depth], progress)
        if race:
            speeds.append(race.run(settings.decode_tokens, rounds))
    ran = conditions.of_model(model, engine, rounds.count)
    report = Report(conditions=ran, text=settings.text, quality=quality, speeds=speeds)
    report.projections = race.project(speeds[-1]) if race else []
    _show(report)
    if race and settings.trace:
        write_trace(Path(settings.trace), race.timelines)
    if settings.plot:
        plot(report, Path(settings.plot))
    return report


def _show(report: Report) -> None:
    report.heading(report.conditions, ("text", report.text))
    for depth, found in groupby(report.quality, lambda row: row.depth):
        rows = [x.plus(found=f"{x.facts_found} of {x.facts}" if x.facts else None) for x in found]
        first = rows[0]
        title = f"Quality of {first.tokens} tokens at a depth of {depth}, against exact attention"
        title += f", which found {first.facts_found_exactly} of {first.facts} facts" if first.facts else ""
        headings = {"kl": "mean KL", "top1_agreement": "top-1 agreement", "found": "facts found"}
        report.table(title, rows, "window tolerance hit_rate", **headings)
    for x in report.speeds:
        one, threads = "one device, threads: {}".format, x.device_threads
        rows = [
            Finding(arm=one(threads), seconds=x.one_device_seconds),
            Finding(arm=one(2 * threads), seconds=x.joined_seconds, speedup=x.joined_speedup),
            *(mesh.plus(arm=f"mesh, tolerance {mesh.tolerance:g}") for mesh in x.meshes),
        ]
        for row in rows[2:]:
            row.share_of_gain = show(row.share_of_gain, "share")  # a dash says that no gain was predicted
        title = f"Speed of {x.steps} steps at a depth of {x.depth}, window {x.window}"
        columns = "arm hit_rate seconds speedup predicted share_of_gain predicted_side_by_side"
        report.table(title, rows, columns, seconds="a step", speedup="over one device")
        parts = {**x.op_seconds, "link, a layer": x.link_seconds}
        ops = [(name, show(seconds, "seconds")) for name, seconds in parts.items()]
        report.section(f"A step's ops at a depth of {x.depth}, on one device", ops)
    if report.projections:
        rates = dict.fromkeys(f"{x.hit_rate:.0%} hits" for x in report.projections)
        cells = [["depth", "each device", *rates]]
        for (depth, speed), own in groupby(report.projections, lambda x: (x.depth, x.times_as_fast)):
            cells.append([str(depth), f"{speed}x this one", *(f"{x.speedup:.2f}x" for x in own)])
        report.section("Projection, not measured: two devices with memory of their own, over one", cells)

"""Sweeps, confirms and saves.

The sweep times the attention op on the model's cache shape, for a chunk and for a decoding step, likeliest
layouts first, until its time is up. The finalists then run through the whole engine, loaded anew for each
turn: one deep sequence, and four of half that depth. If a layout changes a token or a log-probability,
nothing is saved.
"""

from dataclasses import replace

from forerun.errors import ForerunError
from forerun.measure import conditions
from forerun.measure.internals import runner_of
from forerun.measure.report import Report, show
from forerun.measure.settings import LEAST_TUNED_DEPTH, TUNED_DEPTH, TuneSettings
from forerun.measure.tuning.confirm import BATCH, NEW_TOKENS, confirm, label, load_with, winner
from forerun.measure.tuning.sweep import CountedProgress, finalists, sweep, sweep_depth
from forerun.options import Options
from forerun.plan.layout import Layouts
from forerun.plan.shapes import PAGE
from forerun.runtime.profile import check_writable, query_heads, save_layouts


def tune_layouts(model: str, options: Options, settings: TuneSettings, progress: CountedProgress) -> Report:
    if settings.save:
        check_writable()
    progress("loading", 0, 1)
    with load_with(model, options, Layouts()) as engine:
        setting, plan = conditions.of_model(model, engine, settings.rounds), runner_of(engine).plan
        depth = _depth(settings.depth, engine.context, engine.status().pages_limit)

    shape = replace(plan.cache.paged[0], layers=plan.cache.layers, window=None)
    shallow = sweep_depth(shape, depth)
    group = query_heads(plan) // shape.kv_heads
    swept, left_out = sweep(shape, group, shallow, setting.threads, settings.seconds, progress)
    ranked = confirm(model, options, finalists(swept, settings.finalists), depth, settings.rounds, progress)
    report = Report(
        conditions=setting,
        depth=depth,
        sweep_depth=shallow,
        sweep=swept,
        left_out=left_out,
        finalists=ranked,
        winner=winner(ranked),
        default_behind=ranked[0].speedup.median - 1,
        profile=None,
    )
    report.fail_if_changed(
        "A LAYOUT CHANGED THE RESULT", (label(x.layouts) for x in ranked if not x.same_text)
    )
    if settings.save and not report.failure:
        report.profile = str(save_layouts(plan, setting.threads, report.winner))
    _show(report)
    return report


def _show(report: Report) -> None:
    report.heading(report.conditions)
    title = f"Attention alone at a depth of {report.sweep_depth} (synthetic): time over the default's"
    swept = [(x.compute, x.layout, show(x.prefill, "times"), show(x.decode, "times")) for x in report.sweep]
    report.section(title, [("compute", "layout", "prefill", "decode"), *swept])
    if left_out := ", ".join(report.left_out):
        report.section("Left out for lack of time; raise --seconds to try them", [[left_out]])
    rows = [x.plus(layouts=label(x.layouts)) for x in report.finalists]
    title = f"End to end at a depth of {report.depth}; the default is {label(Layouts())}"
    headings = {"single_seconds": "one sequence", "batch_seconds": "a batch"}
    report.table(title, rows, "layouts", **headings, speedup="speed over the default")
    best, distance = report.winner, f"{report.default_behind:.1%} behind the fastest"
    if best == Layouts():
        distance = f"{distance}, which is inside the noise" if report.default_behind else "is the fastest"
    flags = f"--compute-layout {best.compute} --kv-layout {best.prompt}-{best.decode}"
    report.section(
        "Result", [("winner", flags), ("the default", distance), ("saved to", report.profile or "nowhere")]
    )


def _depth(asked: int | None, context: int, pages: int) -> int:
    """Each sequence of the batch is half as deep, and takes up to three pages more than its prompt's."""
    most = min(context - NEW_TOKENS, 2 * (pages // BATCH - 3) * PAGE)
    if most < (needed := asked or LEAST_TUNED_DEPTH):
        remedy = "lower depth, or raise" if most >= LEAST_TUNED_DEPTH else "raise"
        raise ForerunError(
            f"tuning at a depth of {needed} needs more room than the {max(most, 0)} tokens here; "
            f"{remedy} {'context' if most == context - NEW_TOKENS else 'memory'}"
        )
    return asked or min(TUNED_DEPTH, most)

"""Sweeps, confirms and saves."""

from dataclasses import replace

from forerun.errors import ForerunError
from forerun.measure.cache import conditions
from forerun.measure.tuning.confirm import BATCH, NEW_TOKENS, confirm, load_with, winner
from forerun.measure.tuning.report import TuneReport
from forerun.measure.tuning.settings import DEPTH, LEAST_DEPTH, TuneSettings
from forerun.measure.tuning.sweep import Progress, finalists, sweep, sweep_depth
from forerun.options import Options
from forerun.plan.layout import Layouts
from forerun.plan.shapes import PAGE
from forerun.runtime.profile import check_writable, query_heads, save_layouts


def tune_layouts(model: str, options: Options, settings: TuneSettings, progress: Progress) -> TuneReport:
    if settings.save:
        check_writable()
    progress("loading", 0, 1)
    llm = load_with(model, options, Layouts())
    setting, plan = conditions.of_model(model, llm, settings.rounds), llm._runner.plan
    depth = _depth(settings.depth, llm.context, llm._runner.cache.pool.limit)
    del llm

    shape, shallow = plan.cache, sweep_depth(plan.cache, depth)
    group = query_heads(plan) // shape.kv_heads
    swept, left_out = sweep(shape, group, shallow, setting.threads, settings.seconds, progress)
    ranked = confirm(model, options, finalists(swept, settings.finalists), depth, settings.rounds, progress)
    report = TuneReport(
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
    if report.fault or not settings.save:
        return report
    return replace(report, profile=str(save_layouts(plan, setting.threads, report.winner)))


def _depth(asked: int | None, context: int, pages: int) -> int:
    """Each sequence of the batch is half as deep, and takes up to three pages more than its prompt's."""
    most = min(context - NEW_TOKENS, 2 * (pages // BATCH - 3) * PAGE)
    if most < (needed := asked or LEAST_DEPTH):
        remedy = "lower depth, or raise" if most >= LEAST_DEPTH else "raise"
        raise ForerunError(
            f"tuning at a depth of {needed} needs more room than the {max(most, 0)} tokens here; "
            f"{remedy} {'context' if most == context - NEW_TOKENS else 'memory'}"
        )
    return asked or min(DEPTH, most)

"""`forerun bench`: picks the benchmark that the flags ask for, runs it, and prints its report."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from forerun.cli.bench_gpu import bench_gpu
from forerun.cli.bench_serving import bench_servers
from forerun.cli.flags import MODEL_HELP, Json
from forerun.cli.ranks import follow_if_second
from forerun.cli.terminal import progress_line, write_json
from forerun.errors import ForerunError
from forerun.measure.mesh.settings import Sweep
from forerun.measure.serving.settings import Serving
from forerun.measure.settings import FIRST_TOKEN, BenchSettings, LongContext, Workload, given, refuse
from forerun.options import Options

_Model = Annotated[str | None, typer.Argument(metavar="[MODEL]", help=MODEL_HELP, show_default=False)]
_Mode = tuple[Callable[[Callable[[str], None]], Any], Callable[[Any], None]]  # measures, and lays out
_GPU_HELP = "Check and time the CUDA backend on random weights, and write the report to this file."
_Gpu = Annotated[Path | None, typer.Option("--gpu", metavar="FILE", help=_GPU_HELP, show_default=False)]
_WINDOWS_DEEP = 16


def bench(
    model: _Model = None,
    *,
    as_json: Json = False,
    gpu: _Gpu = None,
    settings: BenchSettings,
    long_context: LongContext,
    sweep: Sweep,
    workload: Workload,
    serving: Serving,
    options: Options,
) -> None:
    """Measure speed and memory beside this machine's limits and a peer; or drafting, attention, a server."""
    if gpu is not None:
        groups = settings, long_context, sweep, workload, serving, options
        refuse([name for group in groups for name in given(group)], "with --gpu", but=["rounds"])
        bench_gpu(gpu, model, settings.rounds, as_json)
        return
    serving.check_against(settings, long_context, workload)
    sweep.check_against(long_context, settings, workload, options)
    if long_context.attention and model is not None:
        raise ForerunError("--attention runs on a synthetic cache; leave out MODEL, or use --depth alone")
    if model is None and not long_context.attention:
        raise typer.BadParameter("give a model, or --attention", param_hint="'MODEL'")
    if model is not None and serving.url:
        bench_servers(model, options, settings, serving, as_json)
        return
    guesses = options.attention_speculation is not None
    if guesses and not (long_context.depth or workload.prompts or settings.wants(FIRST_TOKEN)):
        # The usual sections are too shallow for a guess.
        long_context = replace(long_context, depth=[str(_WINDOWS_DEEP * options.attention_window)])
    from forerun.runtime.gpus import unless_asked

    measured = unless_asked(options)
    if model is not None and long_context.mesh:
        measure, lay_out = _mesh_mode(model, measured, settings, long_context, sweep)
    elif model is None or given(long_context):
        long_context.check_against(settings, workload, options)
        measure, lay_out = _cache_mode(model, measured, settings, long_context)
    else:
        workload.check_against(settings)
        measure, lay_out = _model_mode(model, measured, settings, workload)
    if model is not None and options.devices == "torchrun":
        follow_if_second(model, _with_every_drafter(measured, workload))
    with progress_line() as progress:
        report = measure(progress)
    if as_json:
        write_json(asdict(report))
    else:
        lay_out(report)
    if fault := getattr(report, "fault", None):
        raise ForerunError(fault)


def _model_mode(model: str, options: Options, settings: BenchSettings, workload: Workload) -> _Mode:
    from forerun.cli.bench_drafting import write_first_token, write_workload
    from forerun.cli.bench_sections import write_report
    from forerun.measure.bench import bench as sections
    from forerun.measure.drafting.first_token import bench_first_token
    from forerun.measure.drafting.workload import bench_workload

    if settings.wants(FIRST_TOKEN):
        return partial(bench_first_token, model, options, settings, workload), write_first_token
    if workload.prompts is not None:
        return partial(bench_workload, model, options, settings, workload), write_workload
    return partial(sections, model, options, settings), write_report


def _with_every_drafter(options: Options, workload: Workload) -> Options:
    """As rank 0 will load the model: a draft's head changes the plan that both ranks replay."""
    from forerun.measure.drafting.lineup import drafter_sets

    names = {name for arm in drafter_sets(options, workload).values() for name in arm}
    return replace(options, draft=sorted(names) or "off")


def _mesh_mode(
    model: str, options: Options, settings: BenchSettings, wanted: LongContext, sweep: Sweep
) -> _Mode:
    from forerun.cli.bench_mesh import write_mesh
    from forerun.measure.mesh.bench import bench_mesh

    return partial(bench_mesh, model, options, settings, wanted, sweep), write_mesh


def _cache_mode(model: str | None, options: Options, settings: BenchSettings, wanted: LongContext) -> _Mode:
    from forerun.cli.bench_cache import write_attention, write_depth, write_switch
    from forerun.measure.cache.attention import bench_attention
    from forerun.measure.cache.depth import bench_depth
    from forerun.measure.cache.switches import bench_attention_switch, bench_switch

    if model is None and wanted.ab:
        return partial(bench_attention_switch, options, settings, wanted), write_switch
    if model is None:
        return partial(bench_attention, options, settings, wanted), write_attention
    if wanted.ab:
        return partial(bench_switch, model, options, settings, wanted), write_switch
    return partial(bench_depth, model, options, settings, wanted), write_depth

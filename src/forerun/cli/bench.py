"""`forerun bench`: picks the benchmark that the flags ask for, runs it, and prints its report."""

import os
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
from forerun.measure.gate.settings import Gate
from forerun.measure.mesh.settings import Sweep
from forerun.measure.serving.settings import Serving
from forerun.measure.settings import FIRST_TOKEN, BenchSettings, LongContext, Workload, given, refuse
from forerun.options import Options

_Model = Annotated[str | None, typer.Argument(metavar="[MODEL]", help=MODEL_HELP, show_default=False)]
_Mode = tuple[Callable[[Callable[[str], None]], Any], Callable[[Any], None]]  # measures, and lays out
_GPU_HELP = "Check and time the CUDA backend on random weights, and write the report to this file."
_GATE_HELP = "Check that this build answers and drafts as the one that saved this record did."
_SAVE_HELP = "Save a record for --gate. With --gate, ask its questions, and save only if the results held."
_BOUND_HELP = "With --gate, how far a log-probability may move. Default: 0, the same bits."
_Gpu = Annotated[Path | None, typer.Option("--gpu", metavar="FILE", help=_GPU_HELP, show_default=False)]
_Gate = Annotated[Path | None, typer.Option("--gate", metavar="FILE", help=_GATE_HELP, show_default=False)]
_Save = Annotated[Path | None, typer.Option("--save", metavar="FILE", help=_SAVE_HELP, show_default=False)]
_Bound = Annotated[float | None, typer.Option("--bound", metavar="X", help=_BOUND_HELP, show_default=False)]
_WINDOWS_DEEP = 16


def bench(
    model: _Model = None,
    *,
    as_json: Json = False,
    gpu: _Gpu = None,
    baseline: _Gate = None,
    save: _Save = None,
    bound: _Bound = None,
    settings: BenchSettings,
    long_context: LongContext,
    sweep: Sweep,
    workload: Workload,
    serving: Serving,
    options: Options,
) -> None:
    """Measure speed and memory beside this machine's limits and a peer; or drafting, attention, a server."""
    flags = [x for group in (settings, long_context, sweep, workload, serving, options) for x in given(group)]
    if bound is not None and not baseline:
        raise ForerunError("--bound needs a record; add --gate FILE")
    if baseline or save:
        depth = max(long_context.depths, default=None)
        baseline, save = (path and Path(os.path.expanduser(path)) for path in (baseline, save))
        gate = Gate(baseline=baseline, save=save, bound=bound or 0, rounds=settings.rounds or 1, depth=depth)
        gate.check_flags([*flags, "gpu"] if gpu else flags)
        _run(_gate_mode(_needed(model), options, gate, workload), as_json)
    elif gpu is not None:
        refuse(flags, "with --gpu", but=["rounds"])
        bench_gpu(gpu, model, settings.rounds, as_json)
    else:
        serving.check_against(settings, long_context, workload)
        sweep.check_against(long_context, settings, workload, options)
        if serving.url:
            bench_servers(_needed(model), options, settings, serving, as_json)
        else:
            _run(_local_mode(model, options, settings, long_context, sweep, workload), as_json)


def _needed(model: str | None) -> str:
    if model is None:
        raise typer.BadParameter("give a model", param_hint="'MODEL'")
    return model


def _run(mode: _Mode, as_json: bool) -> None:
    measure, lay_out = mode
    with progress_line() as progress:
        report = measure(progress)
    if as_json:
        write_json(asdict(report))
    else:
        lay_out(report)
    if fault := getattr(report, "fault", None):
        raise ForerunError(fault)


def _gate_mode(model: str, options: Options, gate: Gate, workload: Workload) -> _Mode:
    from forerun.cli.bench_gate import write_gate
    from forerun.measure.gate.verdict import run_gate
    from forerun.runtime.gpus import unless_asked

    return partial(run_gate, model, unless_asked(options), gate, workload), write_gate


def _local_mode(
    model: str | None,
    options: Options,
    settings: BenchSettings,
    long_context: LongContext,
    sweep: Sweep,
    workload: Workload,
) -> _Mode:
    if long_context.attention and model is not None:
        raise ForerunError("--attention runs on a synthetic cache; leave out MODEL, or use --depth alone")
    if model is None and not long_context.attention:
        raise typer.BadParameter("give a model, or --attention", param_hint="'MODEL'")
    guesses = options.attention_speculation is not None
    if guesses and not (long_context.depth or workload.prompts or settings.wants(FIRST_TOKEN)):
        # The usual sections are too shallow for a guess.
        long_context = replace(long_context, depth=[str(_WINDOWS_DEEP * options.attention_window)])
    from forerun.runtime.gpus import unless_asked

    measured = unless_asked(options)
    if model is not None and long_context.mesh:
        mode = _mesh_mode(model, measured, settings, long_context, sweep)
    elif model is None or given(long_context):
        long_context.check_against(settings, workload, options)
        mode = _cache_mode(model, measured, settings, long_context)
    else:
        workload.check_against(settings)
        mode = _model_mode(model, measured, settings, workload)
    if model is not None and options.devices == "torchrun":
        follow_if_second(model, _with_every_drafter(measured, workload))
    return mode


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

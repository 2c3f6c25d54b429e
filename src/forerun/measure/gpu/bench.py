"""Runs every check and benchmark, and lays the results out. Under the interpreter it takes toy sizes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import triton

from forerun.backends.cuda.gpu import Gpu
from forerun.errors import ForerunError
from forerun.measure.gpu import plans, speeds
from forerun.measure.gpu.checks import Check, cases, check
from forerun.measure.gpu.speeds import Timer
from forerun.measure.outputs import check_writable
from forerun.measure.report import Report
from forerun.measure.rounds import Finding, Progress
from forerun.measure.settings import GpuSettings
from forerun.options import Options
from forerun.plan.shapes import PAGE
from forerun.plan.weights import QuantType

_DEPTHS = (16 << 10, 64 << 10, 128 << 10, 240 << 10)


def run(model: None, options: Options, settings: GpuSettings, progress: Progress) -> Report:
    if settings.report is not None:
        check_writable(Path(settings.report), "the report")
    gpu, checks = Gpu(), []
    toy = gpu.stream is None
    for name, case in cases(gpu.tiles.span * PAGE).items():
        progress(f"checking {name}")
        try:
            checks.append(check(name, case))
        except Exception as error:  # a kernel that this card's compiler refuses belongs in the report
            checks.append(Check(name, float("nan"), [_one_line(error)]))

    timer = Timer(settings.rounds, 1, 1 << 16) if toy else Timer(settings.rounds, 20, 2 << 30)
    shape, depths = (plans.TOY, (PAGE,)) if toy else (plans.EIGHT_BILLION, _DEPTHS)
    bandwidth = timer.bandwidth()
    sections: dict[str, Callable[[Timer, float], Iterator[Finding]]] = {}
    for form in (QuantType.Q4,) if toy else (QuantType.BF16, QuantType.Q4):
        sections[f"{form.value} decoding"] = partial(speeds.decoding, shape, form)
    for kv in ("f16",) if toy else ("f16", "q8", "q4"):
        sections[f"{kv} attention"] = partial(speeds.attending, shape, kv, depths)
    sections["a split with the CPU"] = partial(speeds.splitting, replace(shape, layers=2) if toy else shape)
    figures, left_out = list[Finding](), []
    for name, section in sections.items():
        progress(f"timing {name}")
        try:
            figures.extend(section(timer, bandwidth))
        except (ForerunError, MemoryError, RuntimeError) as error:
            left_out.append(f"{name} ({_one_line(error)})")
    device = (
        "Triton's interpreter, whose times mean nothing" if toy else torch.cuda.get_device_name(gpu.device)
    )
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    report = Report(device=device, versions=versions, bandwidth=bandwidth, checks=checks)
    report.figures, report.left_out = figures, left_out
    report.shown.append(text := _markdown(report))
    if settings.report is not None:
        Path(settings.report).write_text(text + "\n", encoding="utf-8")
    if failed := ", ".join(x.name for x in checks if x.faults):
        report.failure = f"the GPU failed these checks: {failed}; use device=cpu"
    return report


def _markdown(report: Report) -> str:
    lines = [f"# The CUDA backend on {report.device}", ""]
    lines += [f"{report.versions}. Seeded random weights. Bandwidth: {report.bandwidth / 1e9:.0f} GB/s.", ""]
    lines += ["| check | error | result |", "|---|---|---|"]
    lines += [f"| {x.name} | {x.error:.1e} | {'; '.join(x.faults) or 'passed'} |" for x in report.checks]
    lines += ["", "| benchmark | ms | spread | of bandwidth | |", "|---|---|---|---|---|"]
    for x in report.figures:
        share = "" if x.share is None else f"{x.share:.0%}"
        lines.append(f"| {x.name} | {1e3 * x.seconds:.3f} | {x.spread:.0%} | {share} | {x.note} |")
    return "\n".join([*lines, "", *(f"Left out: {reason}" for reason in report.left_out)])


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"

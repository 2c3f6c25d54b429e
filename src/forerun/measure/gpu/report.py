"""Runs every check and benchmark, and lays the results out. Under the interpreter it takes toy sizes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import triton

from forerun.backends.cuda.gpu import Gpu
from forerun.errors import ForerunError
from forerun.measure.gpu import plans, speeds
from forerun.measure.gpu.checks import Check, cases, check
from forerun.measure.gpu.speeds import Figure, Timer
from forerun.plan.shapes import PAGE
from forerun.plan.weights import QuantType

_DEPTHS = (16 << 10, 64 << 10, 128 << 10, 240 << 10)


@dataclass(frozen=True)
class Report:
    device: str
    versions: str
    bandwidth: float  # bytes a second
    checks: list[Check]
    figures: list[Figure]
    left_out: list[str]

    def markdown(self) -> str:
        lines = [f"# The CUDA backend on {self.device}", ""]
        lines += [f"{self.versions}. Seeded random weights. Bandwidth: {self.bandwidth / 1e9:.0f} GB/s.", ""]
        lines += ["| check | error | result |", "|---|---|---|"]
        lines += [f"| {x.name} | {x.error:.1e} | {'; '.join(x.faults) or 'passed'} |" for x in self.checks]
        lines += ["", "| benchmark | ms | spread | of bandwidth | |", "|---|---|---|---|---|"]
        for x in self.figures:
            share = "" if x.share is None else f"{x.share:.0%}"
            lines.append(f"| {x.name} | {1e3 * x.seconds:.3f} | {x.spread:.0%} | {share} | {x.note} |")
        return "\n".join([*lines, "", *(f"Left out: {reason}" for reason in self.left_out), ""])


def measure(rounds: int, progress: Callable[[str], None]) -> Report:
    gpu, checks = Gpu(), []
    toy = gpu.stream is None
    for name, case in cases(gpu.tiles.span * PAGE).items():
        progress(f"checking {name}")
        try:
            checks.append(check(name, case))
        except Exception as error:  # a kernel that this card's compiler refuses belongs in the report
            checks.append(Check(name, float("nan"), [_one_line(error)]))

    timer = Timer(rounds, 1, 1 << 16) if toy else Timer(rounds, 20, 2 << 30)
    shape, depths = (plans.TOY, (PAGE,)) if toy else (plans.EIGHT_BILLION, _DEPTHS)
    bandwidth = timer.bandwidth()
    sections: dict[str, Callable[[Timer, float], Iterator[Figure]]] = {}
    for form in (QuantType.Q4,) if toy else (QuantType.BF16, QuantType.Q4):
        sections[f"{form.value} decoding"] = partial(speeds.decoding, shape, form)
    for kv in ("f16",) if toy else ("f16", "q8", "q4"):
        sections[f"{kv} attention"] = partial(speeds.attending, shape, kv, depths)
    figures, left_out = list[Figure](), []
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
    return Report(device, versions, bandwidth, checks, figures, left_out)


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"

"""Both devices' steps as a timeline, in the Trace Event format that Perfetto and Chrome read."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from forerun.engine import Engine
from forerun.errors import ForerunError
from forerun.measure.internals import runner_of, watching
from forerun.mesh.backend import Mesh, Timeline, may_skip
from forerun.plan.mesh_ops import Handshake, Send, Share
from forerun.plan.ops import Attention, Op, RopeCache

Steps = Sequence[Sequence[Timeline]]  # [step, device]


def trace_engine(path: Path, engine: Engine, work: Callable[[], object]) -> None:
    """Writes the steps of `work` that the engine's two devices ran together."""
    mesh, steps = runner_of(engine).backend, []
    if not isinstance(mesh, Mesh):
        raise ForerunError("--trace draws two devices, and this model runs on one; name two with --devices")
    mesh.trace(True)
    with watching(engine, lambda batch, *span: steps.append(mesh.timelines()) if may_skip(batch) else None):
        work()
    mesh.trace(False)
    write_trace(path, steps)


def write_trace(path: Path, steps: Steps) -> None:
    origin = min((start for step in steps for timeline in step for _, start, _ in timeline), default=0)
    events: list[dict[str, Any]] = [
        {"ph": "M", "pid": 0, "tid": device, "name": "thread_name", "args": {"name": f"device {device}"}}
        for device in (0, 1)
    ]
    for number, step in enumerate(steps):
        caches = (op.cache for op, _, _ in step[0] if isinstance(op, RopeCache))  # both devices write them
        layers = {cache: i for i, cache in enumerate(caches)}
        for device, timeline in enumerate(step):
            layer = None
            for op, start, end in timeline:
                layer = layers[op.cache] if isinstance(op, RopeCache) else layer
                events.append(
                    {
                        "ph": "X",
                        "pid": 0,
                        "tid": device,
                        "name": _name(op),
                        "cat": "link" if isinstance(op, Handshake | Share | Send) else "compute",
                        "ts": round(1e6 * (start - origin), 3),
                        "dur": round(1e6 * (end - start), 3),
                        "args": {"step": number, "layer": layer},
                    }
                )
    path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))


def _name(op: Op | None) -> str:
    if isinstance(op, Attention):
        return "Attention (guess)" if op.mask.prefix else "Attention (exact)"
    return "Softmax" if op is None else type(op).__name__

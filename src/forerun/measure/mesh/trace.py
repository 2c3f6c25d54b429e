"""Both devices' steps as a timeline, in the Trace Event format that Perfetto and Chrome read."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from forerun.llm import LLM
from forerun.mesh.backend import Mesh, Timeline, may_skip
from forerun.plan.batch import Backend, Batch, Logits
from forerun.plan.mesh_ops import Handshake, Send, Share
from forerun.plan.ops import Attention, Op, RopeCache

Steps = Sequence[Sequence[Timeline]]  # [step, device]


def traced(llm: LLM, mesh: Mesh, work: Callable[[], object]) -> Steps:
    """The steps of `work` that the devices ran together."""
    recorder = _Recorder(mesh, [])
    with llm._driver.paused() as engine:
        runner = engine.runner
        engine.runner = replace(runner, backend=cast(Backend, recorder))
        mesh.trace(True)
    try:
        work()
    finally:
        engine.runner = runner
    mesh.trace(False)
    return recorder.steps


@dataclass(frozen=True)
class _Recorder:
    mesh: Mesh
    steps: list[list[Timeline]]

    def run(self, batch: Batch) -> Logits:
        logits = self.mesh.run(batch)
        if may_skip(batch):
            self.steps.append(self.mesh.timelines())
        return logits

    def __getattr__(self, name: str) -> Any:
        return getattr(self.mesh, name)


def write_trace(path: Path, steps: Steps) -> None:
    origin = min((start for step in steps for timeline in step for _, start, _ in timeline), default=0)
    events: list[dict[str, Any]] = [
        {"ph": "M", "pid": 0, "tid": device, "name": "thread_name", "args": {"name": f"device {device}"}}
        for device in (0, 1)
    ]
    for number, step in enumerate(steps):
        for device, timeline in enumerate(step):
            layer = None
            for op, start, end in timeline:
                layer = op.layer if isinstance(op, RopeCache) else layer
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
        return "Attention (guess)" if op.sinks else "Attention (exact)"
    return "Softmax" if op is None else type(op).__name__

"""The card's side of a split model: one program, with a CUDA graph for each stretch.

A step is prepared once. Each stretch then costs its copies through pinned memory, a replay and one wait.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from forerun.backends.cuda.backend import CudaBackend
from forerun.backends.cuda.compiler import CudaProgram, Instruction
from forerun.backends.cuda.gpu import Gpu
from forerun.backends.cuda.graphs import Replayer
from forerun.backends.cuda.step import Bucket
from forerun.backends.split import Crossed, for_stretch
from forerun.plan.batch import Batch, Capacity, Outputs
from forerun.plan.ops import Op, Plan, Tensor
from forerun.plan.split import Handover, Import, SplitPart


class _CardStretch(NamedTuple):
    imports: list[Tensor]
    ops: list[Op]
    exports: list[Tensor]


class _StretchReplayer(Replayer):
    def __init__(self, program: CudaProgram) -> None:
        super().__init__(program)
        self.stretches = [_CardStretch([], [], [])]
        for op in program.ops:
            if isinstance(op, Import):
                self.stretches[-1].imports.append(op.out)
            elif isinstance(op, Handover):
                self.stretches[-1].exports.extend(op.parts)
                self.stretches.append(_CardStretch([], [], []))
            else:
                self.stretches[-1].ops.append(op)
        self.stretches.pop()

    def instructions(self, bucket: Bucket) -> list[list[Instruction]]:
        program, counts = self._program, self._program.step.counts
        lists = [program.lowered(x.ops, bucket, counts) for x in self.stretches]
        if lists:
            lists[0] = program.opening(bucket) + lists[0]
            lists[-1] += program.closing(bucket, counts)
        return lists

    def _replay(self, graphs: object) -> None:
        """They are played one at a time, between the host's turns."""


class RelayBackend(CudaBackend):
    """Its plan is a `SplitPart` as one plan."""

    replayer: _StretchReplayer

    @classmethod
    def of(cls, part: SplitPart, capacity: Capacity, gpu: Gpu | None = None) -> "RelayBackend":
        return cls(part.as_one_plan(), capacity, gpu)

    @property
    def store(self) -> "RelayBackend":
        return self

    def beside(self, part: SplitPart, capacity: Capacity, *, own_cache: bool) -> "RelayBackend":
        return self.companion(part.as_one_plan(), capacity, own_cache=own_cache)

    def stretches(self, batch: Batch, crossed: Crossed) -> Iterator[Outputs]:
        program, replayer, (coming, going) = self.program, self.replayer, self._pinned
        with self.gpu.working():
            bucket = self._prepare([for_stretch(x, {}, program.step.stand_in_width) for x in batch])
            outputs = replace(self._outputs, cold=replayer.run(bucket))
            graphs = replayer.graphs(bucket)
        for stretch, graph in zip(replayer.stretches, graphs, strict=True):
            with self.gpu.working():
                for x, on_card, pinned in self._twins(stretch.imports, coming):
                    pinned.numpy()[:] = crossed[x].reshape(-1)
                    on_card.copy_(pinned, non_blocking=True)
                graph.replay()
                exports = self._twins(stretch.exports, going)
                for _, on_card, pinned in exports:
                    pinned.copy_(on_card, non_blocking=True)
                if program.ranking and graph is graphs[-1]:
                    program.ranking.pull(program.step.selected)
                self.gpu.wait()
            crossed.update({x: pinned.numpy().reshape(-1, x.width).copy() for x, _, pinned in exports})
            yield outputs

    def _new_replayer(self, plan: Plan) -> _StretchReplayer:
        """With pinned memory for each direction. Every stretch ends in a wait, so all can use the same."""
        replayer, step = _StretchReplayer(self.program), self.program.step
        crossing = (own for x in replayer.stretches for own in (x.imports, x.exports))
        count = step.capacity * max((sum(x.width for x in own) for own in crossing), default=0)
        pinned = self.gpu.stream is not None
        self._pinned = torch.empty((2, count), dtype=torch.float32, device="cpu", pin_memory=pinned).unbind()
        return replayer

    def _twins(
        self, tensors: list[Tensor], pinned: torch.Tensor
    ) -> list[tuple[Tensor, torch.Tensor, torch.Tensor]]:
        """Each with the step's rows of it on the card, and as much of the pinned memory."""
        twins, start = [], 0
        for x in tensors:
            rows = self.program.written(x)
            twins.append((x, rows, pinned[start : start + len(rows)]))
            start += len(rows)
        return twins


def relay_footprint(part: SplitPart, capacity: Capacity) -> int:
    """Its bytes on the card, with its weights and without pages or states."""
    gpu = Gpu(abstract=True)
    RelayBackend.of(part, capacity, gpu)
    return gpu.allocated

"""The GPU's part in attention speculation.

The host knows its role, and has graphs for either. It does the exchanges, between graphs. The skip flag
stays on the device, as counts of no rows for the ops that a skip passes over.
"""

from itertools import groupby
from typing import Any

import torch

from forerun.backends.cuda.cache import require
from forerun.backends.cuda.compiler import CudaProgram, Instruction
from forerun.backends.cuda.gpu import KernelLaunch, divide_up
from forerun.backends.cuda.graphs import Graph, Replayer
from forerun.backends.cuda.kernels import mesh as kernels
from forerun.backends.cuda.step import Bucket
from forerun.errors import ForerunError
from forerun.plan.mesh_ops import Choose, Guard, Handshake, Link, MeshOp, Share, When
from forerun.plan.ops import Op


class MeshReplayer(Replayer):
    """Replays a plan that has the mesh's ops."""

    def __init__(self, program: CudaProgram) -> None:
        super().__init__(program)
        self._link: Any = None
        self._rank, self.is_sender = 0, True
        self._unskipped = self._gpu.zeros(len(program.step.counts), torch.int32)
        self._stretches: list[list[tuple[When, list[Op]]]] = [[]]  # between exchanges: ops under one guard
        self._exchanges: list[tuple[When, Op]] = []
        when = When.ALWAYS
        for meshed, run in groupby(program.ops, key=lambda op: isinstance(op, MeshOp)):
            for ops in [[op] for op in run] if meshed else [list(run)]:
                if isinstance(ops[0], Guard):
                    when = ops[0].when
                elif not meshed or isinstance(ops[0], Choose):
                    self._stretches[-1].append((when, ops))
                else:
                    self._exchanges.append((when, ops[0]))
                    self._stretches.append([])
        self._last = when

    def connect(self, link: Link, rank: int) -> None:
        """Makes this one device of two. The link is handed tensors on the device, in place of arrays."""
        require(link is not None and rank in (0, 1), "a mesh has a link, and ranks 0 and 1")
        self._link, self._rank, self._graphs = link, rank, {}
        with self._gpu.working():  # or the peer could time out while a decoding step's kernels compile
            self.graphs(Bucket(8, 8, False))

    def instructions(self, bucket: Bucket) -> list[list[Instruction]]:
        """The sender's stretches, and then the receiver's."""
        program, made = self._program, []
        for sender in (True, False) if self._link else (True,):
            own = [
                [x for guarded in each for x in self._lowered(*guarded, bucket, sender)]
                for each in self._stretches
            ]
            own[0][:0] = program.opening(bucket)
            if sender or self._last is not When.SENDER:
                own[-1] += program.closing(bucket, self._counts(self._last))
            made += own
        return made

    def _counts(self, when: When) -> torch.Tensor:
        return self._unskipped if when is When.UNSKIPPED else self._program.step.counts

    def _lowered(self, when: When, ops: list[Op], bucket: Bucket, sender: bool) -> list[Instruction]:
        program, op, counts, tiles = self._program, ops[0], self._counts(when), self._gpu.tiles
        if when is When.SENDER and not sender:
            return []
        if not isinstance(op, Choose):
            return program.lowered(ops, bucket, counts)
        require(0 <= op.layer < op.hits.width, "no such layer")
        hits = program.buffer[op.hits], op.hits.width, op.layer
        tensors = (program.buffer[x] for x in (op.out, op.guess, op.exact))
        arguments = (*tensors, *hits, counts, op.out.width, int(sender), float(op.tolerance))
        tile = {"ROWS": tiles.rows, "WIDE": tiles.columns}
        launches = [KernelLaunch(kernels.choose, (divide_up(bucket.rows, tiles.rows),), arguments, tile)]
        if self._link and sender:
            flags, sizes = (self._unskipped, program.step.counts, *hits), {"COUNTS": len(counts), "WIDE": 128}
            launches.append(KernelLaunch(kernels.decide_skip, (1,), flags, sizes))
        return [Instruction(op, launches)]

    def _silence(self) -> None:
        super()._silence()
        self._clear_flag()

    def _clear_flag(self) -> None:
        self._unskipped.copy_(self._program.step.counts)

    def _replay(self, graphs: list[Graph]) -> None:
        require(self._link is not None or not self._exchanges, "this plan needs a link to another device")
        self.is_sender = self._rank == 0
        self._clear_flag()
        for i, (when, op) in enumerate([*self._exchanges, (When.ALWAYS, None)]):
            self._play(graphs[i if self.is_sender else i + len(self._stretches)])
            if op and (self.is_sender or when is not When.SENDER):
                with self._timed(op):
                    self._exchange(when, op)

    def _exchange(self, when: When, op: Op) -> None:
        asks = isinstance(op, Handshake) or when is When.UNSKIPPED
        skipped = asks and self.is_sender and not self._unskipped[0].item()
        if skipped and when is When.UNSKIPPED:
            return
        if isinstance(op, Handshake):
            peer_skipped = bool(self._link.exchange(int(skipped)))
            if peer_skipped and self.is_sender:
                raise ForerunError("both devices skipped" if skipped else "the receiver skipped")
            if skipped or peer_skipped:
                self.is_sender = peer_skipped
                self._clear_flag()
            return
        parts = [self._program.written(x) for x in op.inputs()]
        if not len(message := torch.cat(parts)):
            return
        if isinstance(op, Share):
            self._link.share(message, self.is_sender)
        else:
            (self._link.send if self.is_sender else self._link.receive)(message)
        if not self.is_sender:
            for part, received in zip(parts, torch.split(message, [len(x) for x in parts]), strict=True):
                part.copy_(received)

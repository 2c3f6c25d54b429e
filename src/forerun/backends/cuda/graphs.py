"""A program's CUDA graphs. Each bucket of rows has its own, captured when it is first met."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import NamedTuple

from forerun.backends.cuda.compiler import CudaProgram, Instruction
from forerun.backends.cuda.step import Bucket
from forerun.plan.ops import Op


class Graph(NamedTuple):
    """What runs with no word from the host."""

    instructions: list[Instruction]
    replay: Callable[[], None]


class Replayer:
    def __init__(self, program: CudaProgram) -> None:
        self._program, self._gpu = program, program.gpu
        self._version = program.version
        self._graphs: dict[Bucket, list[Graph]] = {}
        self.tracing = False  # then a step has no graphs, and waits for each op
        self.timeline: list[tuple[Op | None, float, float]] = []

    def instructions(self, bucket: Bucket) -> list[list[Instruction]]:
        """Those of each graph."""
        program, counts = self._program, self._program.step.counts
        body = program.lowered(program.ops, bucket, counts)
        return [program.opening(bucket) + body + program.closing(bucket, counts)]

    def graphs(self, bucket: Bucket) -> list[Graph]:
        if self._version != self._program.version:
            self._version, self._graphs = self._program.version, {}
        if bucket not in self._graphs:
            self._silence()
            self._graphs[bucket] = [self._capture(own) for own in self.instructions(bucket)]
        return self._graphs[bucket]

    def run(self, bucket: Bucket) -> bool:
        """Whether its graphs had to be captured first."""
        known = self._graphs.get(bucket)
        graphs, self.timeline = self.graphs(bucket), []
        self._program.step.begin()
        self._replay(graphs)
        return graphs is not known

    def _silence(self) -> None:
        """With the counts at zero, a first run compiles and loads each kernel and changes nothing."""
        self._program.step.counts.zero_()

    def _capture(self, instructions: list[Instruction]) -> Graph:
        launches = [launch for each in instructions for launch in each.launches]
        self._gpu.warm(launches)
        return Graph(instructions, self._gpu.capture(launches))

    def _replay(self, graphs: list[Graph]) -> None:
        self._play(*graphs)

    def _play(self, graph: Graph) -> None:
        if not self.tracing:
            graph.replay()
            return
        for instruction in graph.instructions:
            with self._timed(instruction.op):
                self._gpu.run(instruction.launches)

    @contextmanager
    def _timed(self, op: Op | None) -> Iterator[None]:
        start = monotonic()
        yield
        if self.tracing:
            self._gpu.wait()
            self.timeline.append((op, start, monotonic()))

"""The launches of the recurrent layers, and the walks over trunks and trees that they follow."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from forerun.backends.cuda.cache import DeviceCache, require
from forerun.backends.cuda.gpu import KernelLaunch, PinnedBuffer, divide_up, power_of_two
from forerun.backends.cuda.kernels import recurrent as kernels
from forerun.backends.cuda.step import Bucket, Count
from forerun.options import MAX_GUESSES
from forerun.plan import ops
from forerun.plan.batch import Batch
from forerun.plan.weights import QuantType

_Step = tuple[int, int, int]
_RULES: dict[type[ops.Recurrent], int] = {
    ops.ShortConvolution: kernels.CONVOLUTION.value,
    ops.DeltaNet: kernels.DELTA_NET.value,
    ops.Mamba2: kernels.MAMBA2.value,
}
_OPERANDS = ("mixed", "a", "b", "taps", "rates", "bias", "shift", "skips")  # as `convolve` takes them


class Recurrence:
    def __init__(self, cache: DeviceCache, group: int, rows: int, layers: list[ops.Recurrent]) -> None:
        shape = cache.shape.states[group]
        require(1 <= shape.taps <= 16, "a convolution has 1 to 16 taps")
        self._offset = sum(x.nbytes for x in cache.shape.states[:group])  # of its part of a state
        self._cache, self._gpu, self._shape, self._rows = cache, cache.gpu, shape, rows
        self._rules = {op.layer: _RULES[type(op)] for op in layers}
        self._entry = divide_up(2 * shape.channels + 3 * shape.value_heads, 16) * 16
        # The kernels' constants: the sizes of the heads, and those of an entry and of the stored state.
        keys = {"KEY_HEADS": shape.key_heads, "KEY_SIZE": shape.key_size}
        self._heads = keys | {"HEADS": shape.value_heads, "SIZE": shape.value_size}
        strides = {"ENTRY": self._entry, "LAYER_BYTES": shape.nbytes // shape.layers}
        self._layout = strides | {"TAPS": shape.taps, "CHANNELS": shape.channels}
        self._runs = PinnedBuffer(self._gpu, rows * kernels.RUN.value, torch.int64)
        self._lineage = PinnedBuffer(self._gpu, rows * (shape.taps + 2), torch.int32)
        self._walk = PinnedBuffer(self._gpu, 3 * 4 * rows, torch.int32)
        self._trees: dict[int, tuple[int, list[int]]] = {}  # by state: its first entry, and its parents
        self._make_log(min(rows, MAX_GUESSES))

    @property
    def version(self) -> tuple[int, int]:
        return self._logged, self._walk.moves

    def prepare(self, batch: Batch) -> None:
        self._trees = {}
        runs, lineage, walk = [], list[list[int]](), list[_Step]()
        trees, nodes = {}, 0
        for number, segment in enumerate(batch):
            first, parents = len(lineage), segment.parents
            trunk = len(segment.tokens) - len(parents)
            require(trunk >= 0, "a recurrent model's tree must be all new")
            require(trunk > 0 or segment.start > 0, "a recurrent model's tree needs a trunk")
            require(segment.state not in trees, "two segments share a state")
            entries = [*range(first, first + trunk), *range(-1 - nodes, -1 - nodes - len(parents), -1)]
            before = [*range(-1, trunk - 1), *(trunk + parent for parent in parents)]
            for row, entry in enumerate(entries):
                met = [row]
                while len(met) < self._shape.taps:
                    met.append(before[met[-1]] if met[-1] >= 0 else met[-1] - 1)
                lineage.append([number, entry, *(x + first if x >= 0 else x for x in reversed(met))])
            steps = [(entries[row], first + row, anew) for row, anew in _walk(before, trunk)]
            address = self._cache.state(segment.state).data_ptr() + self._offset
            runs.append([address, not segment.start, len(walk), len(steps), trunk])
            walk += steps
            trees[segment.state] = nodes, list(parents)
            nodes += len(parents)
        if nodes > self._logged:
            self._make_log(nodes)
        self._runs.fill(np.array(runs, np.int64))
        self._lineage.fill(np.array(lineage))
        self._walk.fill(np.array(walk))
        self._trees = trees

    def launches(
        self,
        op: ops.Recurrent,
        out: torch.Tensor,
        held: Mapping[object, torch.Tensor],
        bucket: Bucket,
        counts: torch.Tensor,
    ) -> list[KernelLaunch]:
        """`held` has the op's tensors and weights."""
        layer, heads, each, runs = op.layer, self._heads, self._gpu.tiles.heads, self._runs.device
        if isinstance(op, ops.ShortConvolution):  # it has no heads, so any even cut of its channels will do
            size = math.gcd(op.mixed.width, 128)
            heads = {"KEY_HEADS": 0, "KEY_SIZE": 0, "HEADS": op.mixed.width // size, "SIZE": size}
        tile = {"ROWS": each, "WIDE": power_of_two(max(heads["KEY_SIZE"], heads["SIZE"]))}
        inputs = (held.get(vars(op).get(name)) for name in _OPERANDS)
        convolve = KernelLaunch(
            kernels.convolve,
            (divide_up(bucket.rows * (2 * heads["KEY_HEADS"] + heads["HEADS"]), each),),
            (out, self._entries, *inputs, runs, self._lineage.device, counts, layer, self._logged),
            tile | heads | self._layout | {"RULE": self._rules[layer]},
        )
        programs = min(bucket.rows, self._gpu.tiles.programs, 16)
        tables = (runs, self._walk.device, counts[Count.RUNS :])
        return [convolve, *self._advance(out, tables, programs, range(layer, layer + 1))]

    def accept(self, state: int, nodes: list[int]) -> None:
        address = self._cache.state(state).data_ptr() + self._offset
        if not nodes:
            return
        require(state in self._trees, "that state has no tree to accept from")
        first, parents = self._trees[state]
        steps = zip([-1, *nodes], nodes, strict=False)
        is_path = all(0 <= node < len(parents) and parents[node] == parent for parent, node in steps)
        require(is_path, "accepted nodes must be a path from the trunk")
        del self._trees[state]
        run = np.array([address, 0, 0, len(nodes), len(nodes)], np.int64)
        walk = np.array([(-1 - first - node, -1, 0) for node in nodes], np.int32)
        tables = self._gpu.upload(run), self._gpu.upload(walk), self._gpu.upload(np.ones(1, np.int32))
        every = range(self._shape.layers)
        alike = list(self._rules) == list(every) and len(set(self._rules.values())) == 1
        for layers in [every] if alike else [range(i, i + 1) for i in self._rules]:
            self._gpu.run(self._advance(self._entries, tables, 1, layers))  # no row of the result is written

    def _advance(
        self, out: torch.Tensor, tables: tuple[torch.Tensor, ...], programs: int, layers: range
    ) -> list[KernelLaunch]:
        """The layers have one rule."""
        shape, columns, rule = self._shape, self._gpu.tiles.state_columns, self._rules[layers.start]
        arguments = (self._entries, *tables, layers.start, self._logged)
        tile = {"KEYS": power_of_two(shape.key_size), "COLUMNS": columns}
        state = {"RULE": rule, "HALF": shape.form is QuantType.F16, "CYCLIC": shape.cyclic}
        grid = (divide_up(shape.value_heads * shape.value_size, columns), programs, len(layers))
        by_channel = (divide_up(shape.channels, 256), programs, len(layers))
        recur = KernelLaunch(
            kernels.recur, grid, (out, *arguments), self._heads | self._layout | state | tile
        )
        remember = KernelLaunch(kernels.remember, by_channel, arguments, self._layout | {"WIDE": 256})
        return [remember] if rule == kernels.CONVOLUTION.value else [recur, remember]

    def _make_log(self, nodes: int) -> None:
        below = self._shape.layers * nodes * self._entry
        self._entries, self._logged = self._gpu.zeros(below + self._rows * self._entry)[below:], nodes


def _walk(before: list[int], trunk: int) -> list[tuple[int, int]]:
    """Rows, each with whether it starts from the trunk's end. A branch goes over its ancestors again."""
    steps = [(row, 0) for row in range(trunk)]
    for row in range(trunk, len(before)):
        path = [row]
        while before[row] != row - 1 and before[path[0]] >= trunk:
            path.insert(0, before[path[0]])
        steps += [(each, int(before[each] < trunk)) for each in path]
    return steps

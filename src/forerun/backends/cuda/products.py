"""The launches of matmuls and mixtures, and of the staging of their inputs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from forerun.backends.cuda.gpu import Gpu, KernelLaunch, divide_up, power_of_two
from forerun.backends.cuda.kernels import experts, records, rows
from forerun.backends.cuda.kernels.matmul import matmul
from forerun.backends.cuda.kernels.shared import FINISHES, INTERPRETED
from forerun.backends.cuda.weights import DeviceWeights, PackedMatrix
from forerun.plan import ops
from forerun.plan.ops import Plan
from forerun.plan.weights import QuantType

_TILE, _BAND = records.TILE.value, records.BAND.value
_BEYOND = 8 * records.INTEGER_BYTES.value  # a row's last record may have groups that the row lacks
_MOST_DECODED = 32  # rows
_MANY_OUTPUTS = 20_000  # so many fill a card with a warp for each tile
_MOST_PARTS, _PARTS_WANTED = 8, 1024  # of a matrix; and of all its stretches of outputs together


class Tiling(NamedTuple):
    """How the warps of a matmul share its work. It changes no bit. The kernel's docstring has the terms."""

    warps: int
    ways: int
    tiles: int
    bands: int
    run: int
    ahead: int
    registers: int


def staging(form: QuantType) -> int:
    """What inputs become when they meet this form."""
    floats = rows.HALVES if form is QuantType.BF16 else rows.FLOATS
    return form.span if form.quantized else int(floats.value)


class Products:
    def __init__(self, gpu: Gpu, weights: DeviceWeights, plan: Plan, room: int) -> None:
        self._gpu, self._weights, self._room = gpu, weights, room
        mixtures = plan.ops_of(ops.Experts)
        inner = max((op.active * op.downs[0].columns for op in mixtures), default=0)
        by_heads = (op.x.width for op in plan.ops_of(ops.Matmul))
        staged = 4 * room * max([inner, *by_heads, *(weight.columns for weight in plan.matrices)])
        self._staged = gpu.zeros(staged + _BEYOND, torch.uint8)
        most = max((len(op.ups) for op in mixtures), default=0)
        self._pairs, self._sizes = gpu.zeros(room * most, torch.int32), gpu.zeros(most, torch.int32)
        self._inner = gpu.zeros(room * inner)
        self._results = gpu.zeros(room * max((op.active * op.out.width for op in mixtures), default=0))

    def stage(
        self,
        x: torch.Tensor,
        width: int,
        norm: ops.Norm | None,
        span: int,
        bucket: int,
        count: torch.Tensor,
        out: torch.Tensor | None = None,
        runs: int = 1,
    ) -> KernelLaunch:
        """A row is `runs` of `width`. It goes to `out`, or to where a matmul reads it."""
        tiles = self._gpu.tiles
        gain, eps = (self._weights.vector(norm.gain), norm.eps) if norm else (None, 0.0)
        tensors = (self._staged if out is None else out, x, gain, count)
        wide = min(power_of_two(width), 4 * tiles.columns)
        taken = min(wide, tiles.columns) if bucket <= _MOST_DECODED and not INTERPRETED else wide
        constants = {"SPAN": span, "ROWS": tiles.rows, "WIDE": wide, "TAKEN": taken}
        grid = divide_up(bucket * runs, tiles.rows), divide_up(width, taken)
        numbers = (runs, width, norm.groups if norm else 1, float(eps))
        return KernelLaunch(rows.stage, grid, tensors + numbers, constants, warps=8 if wide > 256 else 1)

    def alike(self, first: PackedMatrix, second: PackedMatrix) -> bool:
        """Whether one launch can take both."""
        return (first.form, self._per_part(first)) == (second.form, self._per_part(second))

    def multiply(
        self,
        outs: Sequence[torch.Tensor],
        matrices: Sequence[PackedMatrix],
        bucket: int,
        count: torch.Tensor,
        how: str = "store",
        other: torch.Tensor | None = None,
        *,
        biases: Sequence[torch.Tensor] = (),
        heads: int = 1,
        mixture: tuple[int, int] | None = None,
    ) -> KernelLaunch:
        """Of the staged input. `mixture` is the count of experts, and the pairs that share an input.

        An activation is of the first of two matrices with one result, or of `other`, or else of the product.
        """
        first, sides, packing = matrices[0], len(matrices) // len(outs), matrices[0].packing
        per_part = first.groups if mixture else self._per_part(first)
        starts = range(0, first.groups, per_part)
        tiling = self._tiling(matrices, sides, len(starts), bucket, mixture is not None)
        runs = max(divide_up(x % packing.groups + per_part, tiling.run) for x in starts)
        even = tiling.run if tiling.ways == 1 else per_part * tiling.ways
        whole = per_part % tiling.run == first.groups % even == 0
        number, fan = mixture or (1, 1)
        widths = tuple(matrix.outputs for matrix in matrices[: len(outs)])
        taken = tiling.warps // tiling.ways // sides * tiling.tiles * _TILE
        grid = divide_up(bucket, tiling.bands * _BAND), sum(divide_up(x, taken) for x in widths), number
        each = tuple(outs), tuple(matrix.data for matrix in matrices), tuple(biases), widths
        tensors = other, self._staged, first.levels, count, self._pairs if mixture else None
        numbers = first.groups, heads, per_part, runs, fan, self._room, tiling.ahead
        names = "WARPS", "WAYS", "TILES", "BANDS", "RUN"
        constants = dict(zip(names, tiling, strict=False)) | {
            "FORM": packing,
            "WHOLE": whole,
            "HOW": FINISHES.index(how),
        }
        arguments = (*each, *tensors, *numbers)
        return KernelLaunch(matmul, grid, arguments, constants, tiling.warps, registers=tiling.registers)

    def mixture(
        self, op: ops.Experts, tensors: list[torch.Tensor], bucket: int, count: torch.Tensor
    ) -> list[KernelLaunch]:
        """`tensors` are the result and the op's inputs."""
        out, x, routes = tensors
        tiles, number, width = self._gpu.tiles, len(op.ups), op.out.width
        *firsts, downs = (self._weights.matrix(*stack) for stack in op.stacks)
        biases = [*map(self._weights.vector, op.biases)]
        listed = (self._pairs, self._sizes, routes, count, op.active, self._room)
        launches = [KernelLaunch(experts.list_pairs, (number,), listed, {"WIDE": 256})]
        inner, sizes, fanned = self._inner, self._sizes, (number, op.active)
        together = firsts[0].form is firsts[-1].form
        for own in [slice(0, len(firsts))] if together else [slice(0, 1), slice(1, 2)]:
            launches.append(self.stage(x, op.x.width, None, staging(firsts[own.start].form), bucket, count))
            how, gate = (
                op.function.value if own.stop == len(firsts) else "store",
                inner if own.start else None,
            )
            common = [inner], firsts[own], bucket, sizes, how, gate
            launches.append(self.multiply(*common, biases=biases[own], mixture=fanned))
        grid = divide_up(bucket, tiles.rows), divide_up(width, tiles.columns)
        mixed = (out, self._results, routes, count, op.active, width)
        return [
            *launches,
            self.stage(inner, op.ups[0].rows, None, staging(downs.form), bucket, count, runs=op.active),
            self.multiply([self._results], [downs], bucket, sizes, biases=biases[-1:], mixture=(number, 1)),
            KernelLaunch(experts.mix, grid, mixed, {"ROWS": tiles.rows, "WIDE": tiles.columns}),
        ]

    def _tiling(
        self, matrices: Sequence[PackedMatrix], sides: int, parts: int, bucket: int, mixed: bool
    ) -> Tiling:
        packing, decodes = matrices[0].packing, bucket <= _MOST_DECODED or mixed
        ways = power_of_two(parts) if decodes and sum(x.outputs for x in matrices) < _MANY_OUTPUTS else 1
        tiles, bands = (1, min(bucket // _BAND, 4)) if decodes else (2, 4)
        run = max(packing.groups, min(32 // packing.low, 8) if decodes else 2)
        run = min(run, matrices[0].records * packing.groups)
        if INTERPRETED:  # whose time goes by programs
            return Tiling(32, ways, tiles, bands if decodes else 16, run, 0, 255)
        if not decodes:
            return Tiling(4, ways, tiles, bands, run, 4, 255)
        warps, roomy = max(ways * sides, 2), 1 if packing.sub_scales else 2  # bands that fit 128 registers
        bands = min(bands, roomy) if warps > 8 else bands
        return Tiling(warps, ways, tiles, bands, run, 2, 128 if bands <= roomy else 255)

    def _per_part(self, matrix: PackedMatrix) -> int:
        """The shape alone fixes it, and with it the order of every sum. Another rule would change texts."""
        tiles = self._gpu.tiles
        wanted = divide_up(_PARTS_WANTED, divide_up(matrix.outputs, tiles.outputs))
        parts = max(min(wanted, _MOST_PARTS, matrix.groups // tiles.least_part), 1)
        return divide_up(matrix.groups, parts)

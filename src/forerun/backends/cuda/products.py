"""The launches of matmuls and mixtures, and of the staging of their inputs."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from forerun.backends.cuda.gpu import Gpu, KernelLaunch, divide_up, power_of_two
from forerun.backends.cuda.kernels import experts, records, rows, staging
from forerun.backends.cuda.kernels.matmul import matmul
from forerun.backends.cuda.kernels.shared import FINISHES, INTERPRETED
from forerun.backends.cuda.step import MOST_DECODED
from forerun.backends.cuda.weights import DeviceWeights, PackedMatrix
from forerun.plan import ops
from forerun.plan.ops import Plan, Tensor
from forerun.plan.weights import GROUP, QuantType

_TILE, _BAND = records.TILE.value, records.BAND.value
_BEYOND = 8 * records.INTEGER_BYTES.value  # a row's last record may have groups that the row lacks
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


class MatmulInput(NamedTuple):
    """Rows of a buffer, each of `runs` that count as rows of their own, and the norm that they still need."""

    name: Tensor
    buffer: torch.Tensor
    bucket: int
    rows: torch.Tensor  # their count, on the device
    norm: ops.Norm | None = None
    runs: int = 1


class _ExpertRows(NamedTuple):
    experts: int
    active: int
    fan: int  # pairs that share an input


def span_of(form: QuantType) -> int:
    """What inputs become when they meet this form."""
    floats = staging.HALVES if form is QuantType.BF16 else staging.FLOATS
    return form.span if form.quantized else int(floats.value)


class Products:
    def __init__(self, gpu: Gpu, weights: DeviceWeights, plan: Plan, room: int) -> None:
        self._gpu, self._weights, self._room = gpu, weights, room
        mixtures = plan.ops_of(ops.Experts)
        inner = max((op.active * op.downs[0].columns for op in mixtures), default=0)
        by_heads = (op.x.width for op in plan.ops_of(ops.Matmul))
        staged = 4 * room * max([inner, *by_heads, *(weight.columns for weight in plan.matrices)])
        gated = max([inner, *(op.out.width for op in plan.ops_of(ops.GatedMatmul))])
        # In decoding, a gated matmul reads one of these and stages its result in the other.
        sizes = staged, 4 * min(room, MOST_DECODED) * gated
        self._staged = [gpu.zeros(size + _BEYOND, torch.uint8) for size in sizes]
        self._held: list[tuple[Tensor, int, int] | None] = [
            None,
            None,
        ]  # in each: what, its span and its runs
        most = max((len(op.ups) for op in mixtures), default=0)
        self._pairs, self._sizes = gpu.zeros(room * most, torch.int32), gpu.zeros(most, torch.int32)
        self._inner = gpu.zeros(room * inner)
        self._results = gpu.zeros(room * max((op.active * op.out.width for op in mixtures), default=0))

    def forget(self) -> None:
        """The launches from here on may follow any others."""
        self._held = [None, None]

    def staging_area(self, x: Tensor, span: int) -> torch.Tensor:
        """Where the next launch must stage x, which a matmul then reads as it is."""
        self._held[0] = x, span, 1
        return self._staged[0]

    def stage(
        self,
        x: torch.Tensor,
        width: int,
        norm: ops.Norm | None,
        span: int,
        bucket: int,
        count: torch.Tensor,
        out: torch.Tensor,
        runs: int,
    ) -> KernelLaunch:
        """A row is `runs` of `width`."""
        tiles = self._gpu.tiles
        gain, eps = (self._weights.vector(norm.gain), norm.eps) if norm else (None, 0.0)
        tensors = (out, x, gain, count)
        wide = min(power_of_two(width), 4 * tiles.columns)
        taken = min(wide, tiles.columns) if bucket <= MOST_DECODED and not INTERPRETED else wide
        constants = {"SPAN": span, "ROWS": tiles.rows, "WIDE": wide, "TAKEN": taken}
        grid = divide_up(bucket * runs, tiles.rows), divide_up(width, taken)
        numbers = (runs, width, norm.groups if norm else 1, float(eps))
        return KernelLaunch(rows.stage, grid, tensors + numbers, constants, warps=8 if wide > 256 else 1)

    def alike(self, first: PackedMatrix, second: PackedMatrix) -> bool:
        """Whether one launch can take both."""
        return (first.form, self._per_part(first)) == (second.form, self._per_part(second))

    def multiply(
        self,
        x: MatmulInput,
        outs: Sequence[torch.Tensor],
        matrices: Sequence[PackedMatrix],
        how: str = "store",
        other: torch.Tensor | None = None,
        *,
        biases: Sequence[torch.Tensor] = (),
        mixture: _ExpertRows | None = None,
        onward: tuple[Tensor, int, int] | None = None,
    ) -> list[KernelLaunch]:
        """It stages x, unless that has been done. `onward` is how the next matmul wants the result staged.

        An activation is of the first of two matrices with one result, or of `other`, or else of the product.
        """
        first, sides, packing = matrices[0], len(matrices) // len(outs), matrices[0].packing
        bucket, span, launches = x.bucket, span_of(first.form), []
        if (wanted := (x.name, span, x.runs)) not in self._held:
            self._held[0], width = wanted, first.groups * GROUP
            launches.append(
                self.stage(x.buffer, width, x.norm, span, bucket, x.rows, self._staged[0], x.runs)
            )
        source, target, onward_span = self._held.index(wanted), None, 0
        if onward and onward[1] <= GROUP and bucket <= MOST_DECODED:  # no program holds a longer span
            self._held[1 - source], target, onward_span = onward, self._staged[1 - source], onward[1]
        per_part = first.groups if mixture else self._per_part(first)
        starts = range(0, first.groups, per_part)
        tiling = self._tiling(matrices, sides, len(starts), bucket, mixture, onward_span)
        runs = max(divide_up(x % packing.groups + per_part, tiling.run) for x in starts)
        even = tiling.run if tiling.ways == 1 else per_part * tiling.ways
        whole = per_part % tiling.run == first.groups % even == 0
        number, _, fan = mixture or (1, 1, 1)
        widths = tuple(matrix.outputs for matrix in matrices[: len(outs)])
        taken = tiling.warps // tiling.ways // sides * tiling.tiles * _TILE
        grid = divide_up(bucket, tiling.bands * _BAND), sum(divide_up(x, taken) for x in widths), number
        each = tuple(outs), tuple(matrix.data for matrix in matrices), tuple(biases), widths
        lists = (self._sizes, self._pairs) if mixture else (x.rows, None)
        tensors = other, self._staged[source], first.levels, *lists, target
        heads = None if mixture or x.runs == 1 else x.runs
        numbers = first.groups, heads, per_part, runs, fan, self._room, tiling.ahead
        names = "WARPS", "WAYS", "TILES", "BANDS", "RUN"
        constants = dict(zip(names, tiling, strict=False)) | {
            "FORM": packing,
            "WHOLE": whole,
            "ONWARD_SPAN": onward_span,
            "HOW": FINISHES.index(how),
        }
        arguments = (*each, *tensors, *numbers)
        own = KernelLaunch(matmul, grid, arguments, constants, tiling.warps, registers=tiling.registers)
        return [*launches, own]

    def gated(
        self,
        x: MatmulInput,
        out: torch.Tensor,
        matrices: Sequence[PackedMatrix],
        function: ops.Activation,
        onward: tuple[Tensor, int, int] | None,
        biases: Sequence[torch.Tensor] = (),
        mixture: _ExpertRows | None = None,
    ) -> list[KernelLaunch]:
        """Of a gate and what it multiplies, in one launch if they are of one type; or of one matrix alone."""
        multiply = partial(self.multiply, x, [out], mixture=mixture)
        if matrices[0].form is matrices[-1].form:
            return multiply(matrices, function.value, biases=biases, onward=onward)
        gate = multiply(matrices[:1], biases=biases[:1])
        return gate + multiply(matrices[1:], function.value, out, biases=biases[1:], onward=onward)

    def mixture(
        self, op: ops.Experts, x: MatmulInput, out: torch.Tensor, routes: torch.Tensor
    ) -> list[KernelLaunch]:
        tiles, number, width = self._gpu.tiles, len(op.ups), op.out.width
        *firsts, downs = (self._weights.matrix(*stack) for stack in op.stacks)
        biases = [*map(self._weights.vector, op.biases)]
        listed = (self._pairs, self._sizes, routes, x.rows, op.active, self._room)
        inner = MatmulInput(Tensor(op.active * op.ups[0].rows), self._inner, x.bucket, x.rows, runs=op.active)
        onward, fanned = (
            (inner.name, span_of(downs.form), inner.runs),
            _ExpertRows(number, op.active, op.active),
        )
        grid = divide_up(x.bucket, tiles.rows), divide_up(width, tiles.columns)
        mixed = (out, self._results, routes, x.rows, op.active, width)
        return [
            KernelLaunch(experts.list_pairs, (number,), listed, {"WIDE": 256}),
            *self.gated(x, self._inner, firsts, op.function, onward, biases[:-1], fanned),
            *self.multiply(
                inner, [self._results], [downs], biases=biases[-1:], mixture=fanned._replace(fan=1)
            ),
            KernelLaunch(experts.mix, grid, mixed, {"ROWS": tiles.rows, "WIDE": tiles.columns}),
        ]

    def _tiling(
        self,
        matrices: Sequence[PackedMatrix],
        sides: int,
        parts: int,
        bucket: int,
        mixture: _ExpertRows | None,
        onward_span: int,
    ) -> Tiling:
        packing, decodes = matrices[0].packing, bucket <= MOST_DECODED or mixture is not None
        if mixture:  # twice an expert's share of the rows; one with more takes further programs
            bucket = min(bucket, max(power_of_two(2 * bucket * mixture.active // mixture.experts), _BAND))
        ways = power_of_two(parts) if decodes and sum(x.outputs for x in matrices) < _MANY_OUTPUTS else 1
        tiles, bands = (1, min(bucket // _BAND, 4)) if decodes else (2, 4)
        run = max(packing.groups, min(32 // packing.low, 8) if decodes else 2)
        run = min(run, matrices[0].records * packing.groups)
        if INTERPRETED:  # whose time goes by programs
            return Tiling(32, ways, tiles, bands if decodes else 16, run, 0, 255)
        if not decodes:
            return Tiling(4, ways, tiles, bands, run, 4, 255)
        warps, roomy = max(ways * sides, 2), 1 if packing.sub_scales else 2  # bands that fit 128 registers
        if onward_span > 0:  # a program must hold a group of outputs
            warps, tiles = (2 * ways * sides, 1) if ways * sides <= 8 else (warps, 2)
            roomy = roomy if tiles == 1 else 1
            run = run if tiles * bands == 1 else max(run // 2, packing.groups)  # to fit the registers
        bands = min(bands, roomy) if warps > 8 else bands
        return Tiling(warps, ways, tiles, bands, run, 2, 128 if bands <= roomy else 255)

    def _per_part(self, matrix: PackedMatrix) -> int:
        """The shape alone fixes it, and with it the order of every sum. Another rule would change texts."""
        tiles = self._gpu.tiles
        wanted = divide_up(_PARTS_WANTED, divide_up(matrix.outputs, tiles.outputs))
        parts = max(min(wanted, _MOST_PARTS, matrix.groups // tiles.least_part), 1)
        return divide_up(matrix.groups, parts)

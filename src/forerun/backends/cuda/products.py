"""The launches of matmuls and mixtures, and of the staging of their inputs."""

import math

import torch

from forerun.backends.cuda.gpu import Gpu, KernelLaunch, divide_up, power_of_two
from forerun.backends.cuda.kernels import experts, rows
from forerun.backends.cuda.kernels.matmul import MOST_PARTS, matmul
from forerun.backends.cuda.kernels.shared import FINISHES
from forerun.backends.cuda.weights import DeviceWeights, PackedMatrix
from forerun.plan import ops
from forerun.plan.ops import Plan
from forerun.plan.weights import GROUP, QuantType

_DECODE_ROWS, _PREFILL_ROWS = 16, 128
_MOST_DECODED = 32  # rows
_PROGRAMS = 1024  # that a decode matmul is cut into, if its shape allows


def staging(form: QuantType) -> int:
    """What inputs become when they meet this form."""
    floats = rows.HALVES if form is QuantType.BF16 else rows.FLOATS
    return form.span if form.quantized else int(floats.value)


class Products:
    def __init__(self, gpu: Gpu, weights: DeviceWeights, plan: Plan, room: int) -> None:
        self._gpu, self._weights, self._room = gpu, weights, room
        mixtures = plan.ops_of(ops.Experts)
        others = (op for op in plan.ops if not isinstance(op, ops.Experts))
        dense = [weights.matrix(weight) for op in others for weight in op.matrices()]
        for op in mixtures:
            for stack in op.stacks:
                weights.matrix(*stack)
        inner = max((op.active * op.downs[0].columns for op in mixtures), default=0)
        by_heads = (op.x.width for op in plan.ops_of(ops.Matmul))
        staged = room * max([inner, 16, *by_heads, *(weight.columns for weight in plan.matrices)])
        self._staged = gpu.zeros(staged)
        self._steps, self._sums = gpu.zeros(staged // 16), gpu.zeros(staged // 16)
        cut = [(divide_up(x.groups, self._per_part(x)), x.padded) for x in dense]
        self._partials = gpu.zeros(_MOST_DECODED * max((n * width for n, width in cut if n > 1), default=0))
        narrowest = _PROGRAMS * gpu.tiles.outputs // GROUP  # tiles, if each is as narrow as a head may be
        self._arrivals = gpu.zeros(narrowest * _MOST_DECODED // _DECODE_ROWS, torch.int32)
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
        gain, eps = (self._weights.vector(norm.gain), norm.eps) if norm else (x, 0.0)
        target = self._input(span) if out is None else out
        tensors = (target, self._steps, self._sums, x, gain, count)
        numbers = (runs, width, norm.groups if norm else 0, float(eps))
        constants = {"SPAN": span, "ROWS": tiles.rows, "WIDE": min(power_of_two(width), 4 * tiles.columns)}
        grid = (divide_up(bucket * runs, tiles.rows),)
        return KernelLaunch(rows.stage, grid, tensors + numbers, constants, warps=8)

    def multiply(
        self,
        out: torch.Tensor,
        matrix: PackedMatrix,
        bucket: int,
        count: torch.Tensor,
        how: str = "store",
        other: torch.Tensor | None = None,
        *,
        bias: torch.Tensor | None = None,
        heads: int = 1,
        mixture: tuple[int, int] | None = None,
    ) -> KernelLaunch:
        """Of the staged input. `mixture` is the count of experts, and the pairs that share an input.

        An activation is of `other`, and multiplies the product; without `other` it is of the product.
        """
        decodes = bucket <= _MOST_DECODED or mixture is not None
        # Two warps, or fewer than 64 outputs, keep both tiles on one tensor-core instruction on every card.
        outputs, each, warps = (self._gpu.tiles.outputs, _DECODE_ROWS, 2)
        if not decodes:
            outputs, each, warps = outputs // 2, _PREFILL_ROWS, 4
        if heads > 1:
            outputs = math.gcd(outputs, matrix.outputs // heads)
        per_part = matrix.groups if mixture else self._per_part(matrix)
        spread = decodes and not mixture
        third, fan = mixture or (divide_up(matrix.groups, per_part) if spread else 1, 1)
        staged = (self._input(staging(matrix.form)), self._steps, self._sums)
        lists = (count, self._pairs if mixture else None, self._partials if spread else None, self._arrivals)
        numbers = (matrix.outputs, heads, per_part, FINISHES.index(how), fan, self._room)
        return KernelLaunch(
            matmul,
            (divide_up(matrix.outputs, outputs), divide_up(bucket, each), third),
            (out, out if how == "store" else other, bias, *staged, *lists, *numbers, *matrix.arguments),
            matrix.constants | {"OUTPUTS": outputs, "ROWS": each},
            warps,
            stages=3 if not decodes else 6 if matrix.form.quantized else 4,
            registers=200 if decodes else 255,
        )

    def mixture(
        self, op: ops.Experts, tensors: list[torch.Tensor], bucket: int, count: torch.Tensor
    ) -> list[KernelLaunch]:
        """`tensors` are the result and the op's inputs."""
        out, x, routes = tensors
        tiles, number, width = self._gpu.tiles, len(op.ups), op.out.width
        *firsts, downs = (self._weights.matrix(*stack) for stack in op.stacks)
        biases: list[torch.Tensor | None] = [*map(self._weights.vector, op.biases)]
        *first_biases, down_bias = biases or [None] * len(op.stacks)
        listed = (self._pairs, self._sizes, routes, count, op.active, self._room)
        launches = [KernelLaunch(experts.list_pairs, (number,), listed, {"WIDE": 256})]
        inner, sizes, fanned = self._inner, self._sizes, (number, op.active)
        for i, (matrix, bias) in enumerate(zip(firsts, first_biases, strict=True)):
            if not i or staging(matrix.form) != staging(firsts[0].form):
                launches.append(self.stage(x, op.x.width, None, staging(matrix.form), bucket, count))
            how, gate = op.function.value if i == len(firsts) - 1 else "store", inner if i else None
            launches.append(self.multiply(inner, matrix, bucket, sizes, how, gate, bias=bias, mixture=fanned))
        grid = divide_up(bucket, tiles.rows), divide_up(width, tiles.columns)
        mixed = (out, self._results, routes, count, op.active, width)
        return [
            *launches,
            self.stage(inner, op.ups[0].rows, None, staging(downs.form), bucket, count, runs=op.active),
            self.multiply(self._results, downs, bucket, sizes, bias=down_bias, mixture=(number, 1)),
            KernelLaunch(experts.mix, grid, mixed, {"ROWS": tiles.rows, "WIDE": tiles.columns}),
        ]

    def _input(self, span: int) -> torch.Tensor:
        return self._staged.view(torch.int8 if span > 0 else torch.bfloat16 if span else torch.float32)

    def _per_part(self, matrix: PackedMatrix) -> int:
        """The shape alone fixes it, and with it the order of every sum."""
        tiles = self._gpu.tiles
        wanted = divide_up(_PROGRAMS, matrix.padded // tiles.outputs)
        parts = max(min(wanted, MOST_PARTS.value, matrix.groups // tiles.least_part), 1)
        return divide_up(matrix.groups, parts)

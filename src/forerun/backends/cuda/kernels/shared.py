"""What the kernels have in common: their decorator, and arithmetic whose bits no tile shape can change."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from triton.language import tensor as Value

from forerun.plan import shapes, weights
from forerun.plan.ops import elementwise

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
PAGE, GROUP = tl.constexpr(shapes.PAGE), tl.constexpr(weights.GROUP)
# `finished` takes an index of these, and `activated` one of those that name an Activation.
FINISHES = (
    "store",
    "add",
    "silu",
    "gelu",
    "sigmoid",
    "relu2",
    "softcap",
    "scale",
    "clamped_swiglu",
    "root_sigmoid",
    "gelu_erf",
    "at_least",
    "at_most",
)
_LIMIT = tl.constexpr(elementwise.SWIGLU_LIMIT)


# Marks a function that runs while a kernel is compiled.
constant: Callable[[Callable[..., Any]], Any] = triton.constexpr_function


def kernel(*varying: str) -> Callable[[Callable[..., Any]], Any]:
    """Triton compiles anew for an integer that is 1 or a multiple of 16, unless it is named here."""
    decorate: Callable[[Callable[..., Any]], Any] = triton.jit(do_not_specialize=list(varying))
    return decorate


@kernel()
def lead(OVERLAP: tl.constexpr) -> None:
    """Once every program has said this, the next kernel may start."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()


@kernel()
def follow(OVERLAP: tl.constexpr) -> None:
    """Waits for the kernels before. Until then a program writes nothing.

    It may read what no overlapping kernel writes: weights, and the step's counts, tables and scans.
    """
    if OVERLAP:
        tl.extra.cuda.gdc_wait()


@kernel()
def begin(OVERLAP: tl.constexpr) -> None:
    lead(OVERLAP)
    follow(OVERLAP)


@kernel()
def product(a: Value, b: Value, total: Value) -> Value:
    """total + a @ b, for floats."""
    if INTERPRETED:  # NumPy's order of adding depends on the shapes, and in f64 that does not show
        if a.dtype == tl.bfloat16:
            a, b = widened(a), widened(b)
        total += tl.dot(a.to(tl.float64), b.to(tl.float64), out_dtype=tl.float64).to(tl.float32)
    elif a.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision="tf32x3")
    else:
        total = tl.dot(a, b, total)
    return total


@kernel()
def when(flag: Value, mask: Value) -> Value:
    """A scalar and a mask. The interpreter's `&` of those gives integers, which it then refuses as a mask."""
    return (mask & flag) != 0


@kernel()
def widened(x: Value) -> Value:
    if x.dtype == tl.bfloat16:
        wide = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@kernel()
def steady_sum(squares: Value) -> Value:
    """Of each row. It adds integers, so the order in which the compiler has threads add does not matter."""
    unit = tl.maximum(tl.max(squares, 1), 1e-30)
    fixed = (squares / unit[:, None] * 1099511627776.0).to(tl.int64)
    return tl.sum(fixed, 1).to(tl.float32) * (1 / 1099511627776.0) * unit


@kernel()
def inverse_rms(squares: Value, width: Value, eps: Value) -> Value:
    """[rows, 1]. `width` must be no constant, or the compiler would divide by it in another way."""
    return (1 / tl.sqrt(steady_sum(squares) / width + eps))[:, None]


@kernel()
def nearest(x: Value) -> Value:
    """Rounds to even, below 2²²."""
    return x + 12582912.0 - 12582912.0


@kernel()
def magnitude(groups: Value) -> Value:
    """Over the last of three axes. A NaN counts as infinite, since a GPU's maximum would drop it."""
    return tl.max(tl.where(groups == groups, tl.abs(groups), float("inf")), 2)


@kernel()
def quantized(groups: Value) -> tuple[Value, Value]:
    """Integers up to 127, as floats, and each group's scale."""
    largest = magnitude(groups)
    usable = (largest > 1e-30) & (largest < float("inf"))
    integers = nearest(groups * tl.div_rn(127.0, largest)[:, :, None])
    return tl.where(usable[:, :, None], integers, 0.0), tl.div_rn(largest, 127.0)


@kernel()
def turned(x: Value, LEVELS: tl.constexpr) -> Value:
    """Sylvester's orthonormal matrix on each run of 2 ** LEVELS columns."""
    column = tl.broadcast_to(tl.arange(0, x.shape[1])[None, :], x.shape)
    for level in tl.static_range(LEVELS):
        partner = tl.gather(x, column ^ (1 << level), 1)
        x = tl.where((column & (1 << level)) != 0, partner - x, x + partner)
    return x * (0.5 ** (LEVELS / 2))


@kernel()
def activated(how: Value, x: Value, constant: Value, times: Value) -> Value:
    """function(x, constant) * times. Bounds are comparisons, since a GPU's minimum would drop a NaN."""
    if how <= 4:
        slope = tl.where(how == 3, 1.5957691216 + 0.0713548163 * x * x, 1.0)  # GELU's tanh
        y = tl.where(how == 4, 1.0, x) / (1 + tl.exp(-slope * x))
    elif how == 5:
        y = tl.where(x < 0, 0.0, x * x)
    elif how == 6:
        u = x / constant  # near 0 tanh is its series, since the quotient loses its digits there
        y = constant * tl.where(tl.abs(u) < 0.05, u - u * u * u * (1 / 3), 1 - 2 / (1 + tl.exp(2 * u)))
    elif how == 7:
        y = x * constant
    elif how == 9:
        root = tl.sqrt(tl.where(tl.abs(x) < 1e-6, 1e-6, tl.abs(x)))
        y = 1 / (1 + tl.exp(tl.where(x == 0, 0.0, tl.where(x < 0, root, -root))))
    elif how == 10:
        y = x * 0.5 * (1 + tl.erf(x * 0.7071067811865476))
    elif how == 11:
        y = tl.where(x < constant, constant, x)
    elif how == 12:
        y = tl.where(x > constant, constant, x)
    else:
        y = tl.where(x > _LIMIT, _LIMIT, x)
        y /= 1 + tl.exp(-1.702 * y)
        times = tl.where(times > _LIMIT, _LIMIT, tl.where(times < -_LIMIT, -_LIMIT, times)) + 1
    return y * times


@kernel()
def finished(how: Value, other: Value, y: Value) -> Value:
    """y, y + other, or function(other) * y."""
    if how == 1:
        y += other
    elif how > 1:
        y = activated(how, other, 1.0, y)
    return y


@kernel()
def ranked(values: Value, ids: Value) -> Value:
    """Distinct integers in the order of the values, a tie going to the lower id."""
    bits = tl.where(values == 0, 0.0, values).to(tl.int32, bitcast=True)
    return (tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64) << 32) + (0x7FFFFFFF - ids)

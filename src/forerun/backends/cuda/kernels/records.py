"""Reading packed weights and staged inputs, each thread its own share of a tensor core's operands.

A warp takes a tile of 16 outputs, a band of 8 rows and a group of 32 inputs at a time. Its thread 4g + t
holds outputs g and g + 8 and row g, at 8 of the inputs. Memory lies in that order, so a load is wide and ends
in the registers that the instruction reads. Tensors here have an axis of threads. If a compiler dealt that
axis out otherwise, the result would be the same, and only slower.
"""

from dataclasses import dataclass

import triton.language as tl
from triton.language import tensor as Value

from forerun.backends.cuda.kernels.shared import INTERPRETED, constant, kernel

TILE, BAND, WARP = tl.constexpr(16), tl.constexpr(8), tl.constexpr(32)  # outputs, rows and threads
SHEET = tl.constexpr(512)  # bytes that a warp loads at once
# A band's staged group is two sheets of floats; or its int8, and for each row a step and three sums.
FLOAT_BYTES, INTEGER_BYTES = tl.constexpr(1024), tl.constexpr(384)
STEPS, SUMS, HALF_SUMS = tl.constexpr(256), tl.constexpr(288), tl.constexpr(320)
_EACH = tl.constexpr(0x01010101)
# prmt picks four of eight bytes by four nibbles. A code's top bit then chooses between two such picks.
_PICK_BYTES = tl.constexpr("""{{
    .reg .b32 nibbles, early, late, top;
    and.b32 nibbles, $1, 0x07070707; shr.u32 top, nibbles, 4; or.b32 nibbles, nibbles, top;
    prmt.b32 nibbles, nibbles, 0, 0x20; prmt.b32 early, {}, {}, nibbles; prmt.b32 late, {}, {}, nibbles;
    shl.b32 top, $1, 4; prmt.b32 top, top, 0, 0xBA98; lop3.b32 $0, top, late, early, 0xCA;
}}""")


@dataclass(frozen=True)
class Packing:
    """A form's record: a tile's weights for a few groups, in planes.

    The codes come first. The other planes start at these bytes, or at 0 if the form lacks them.
    In a plane of few bits, a byte holds the same place of several groups.
    """

    groups: int
    size: int
    kind: str  # of the floats, or else of the scales
    low: int  # bits of a code, in the first plane and in `highs`
    high: int = 0
    lowest: int = 0  # the level of code 0, where levels are consecutive
    raised: int = 0  # signed codes are read into the top of a byte, by so many bits
    table: tuple[int, ...] = ()  # 16 levels that are not consecutive, four to a word
    entry: int = 0  # levels in a run of its codebook
    block: int = 0  # groups to a scale
    pieces: int = 1  # of a group, each with its sub-scale
    divisor: int = 0  # of the scale, in a form with a codebook
    highs: int = 0
    signs: int = 0
    scales: int = 0
    sub_scales: int = 0
    minima: int = 0
    sub_minima: int = 0

    @property
    def staged(self) -> int:
        """The bytes of a band's group of the inputs that it meets."""
        return int((INTEGER_BYTES if self.scales else FLOAT_BYTES).value)


@constant
def _with(shape: list[int], last: int) -> list[int]:
    return [*shape, last]


@kernel()
def _own(at: Value, KIND: tl.constexpr, COUNT: tl.constexpr) -> Value:
    """[..., COUNT]: so many neighbours at each address. The threads are the last axis of `at`.

    With that axis and those before it as one, the compiler has no other way to deal them out.
    """
    every = tl.reshape(at, [at.numel]).to(tl.pointer_type(KIND))
    every = tl.multiple_of(every, COUNT * KIND.primitive_bitwidth // 8)
    return tl.reshape(tl.load(every[:, None] + tl.arange(0, COUNT)), _with(at.shape, COUNT))


@constant
def _written(code: str, numbers: tuple[int, ...]) -> str:
    return code.format(*numbers)


@kernel()
def _in_fours(CODE: tl.constexpr, x: Value, y: Value) -> Value:
    """Runs code that treats a register's four bytes alike. The compiler would take them one by one."""
    return tl.inline_asm_elementwise(CODE, "=r,r,r", [x, y], tl.uint8, True, 4)


@kernel()
def _field(
    plane: Value,
    lane: Value,
    INDEX: tl.constexpr,
    BITS: tl.constexpr,
    TO: tl.constexpr,
) -> Value:
    """A group's 16 fields for each thread, moved to bit TO of their bytes."""
    x = _own(plane + lane * 16 + INDEX * BITS // 8 * SHEET, tl.uint8, 16)
    UP: tl.constexpr = max(TO - INDEX * BITS % 8, 0)
    DOWN: tl.constexpr = max(INDEX * BITS % 8 - TO, 0)
    MASK: tl.constexpr = (1 << BITS) - 1 << TO
    if INTERPRETED:
        x = x << UP >> DOWN & MASK
    elif BITS < 8:
        x = _in_fours(
            _written("shl.b32 $0, $1, {}; shr.u32 $0, $0, {}; and.b32 $0, $0, {};", (UP, DOWN, MASK * _EACH)),
            x,
            x,
        )
    return x


@kernel()
def _plus(x: Value, y: Value) -> Value:
    """No sum may pass 255."""
    return x + y if INTERPRETED else _in_fours("add.u32 $0, $1, $2;", x, y)


@kernel()
def _xor(x: Value, y: Value) -> Value:
    return x ^ y if INTERPRETED else _in_fours("xor.b32 $0, $1, $2;", x, y)


@kernel()
def masked(x: Value, kept: Value) -> Value:
    """Of int8 [bands, threads, 8], with zeros in the threads that are not `kept`."""
    x, mask = x.to(tl.uint8, bitcast=True), tl.where(kept, 255, 0).to(tl.uint8)[:, :, None]
    return (x & mask if INTERPRETED else _in_fours("and.b32 $0, $1, $2;", x, mask)).to(tl.int8, bitcast=True)


@kernel()
def _level(code: Value, FORM: tl.constexpr) -> Value:
    """One of 16 levels, from the form's table."""
    if INTERPRETED:
        level = tl.full(code.shape, 0, tl.uint8)
        for i in tl.static_range(4):
            word = tl.full(code.shape, FORM.table[i], tl.uint32)
            level = tl.where(code // 4 == i, (word >> code.to(tl.uint32) % 4 * 8).to(tl.uint8), level)
    else:
        level = _in_fours(_written(_PICK_BYTES, FORM.table), code, code)
    return level


@kernel()
def _looked_up(at: Value, lane: Value, levels: Value, INDEX: tl.constexpr, FORM: tl.constexpr) -> Value:
    """A thread's 8 inputs of an output are one or two runs of a codebook."""
    RUNS: tl.constexpr = 16 // FORM.entry
    index = _own(at + (INDEX * WARP + lane) * RUNS, tl.uint8, RUNS).to(tl.int32)
    if FORM.high:
        highs = _own(at + FORM.highs + (INDEX * FORM.high // 8 * WARP + lane) * RUNS, tl.uint8, RUNS)
        index |= (highs.to(tl.int32) >> (INDEX * FORM.high % 8) & (1 << FORM.high) - 1) << 8
    runs = _own(
        levels.to(tl.pointer_type(tl.uint8)) + tl.permute(index, 0, 2, 1) * FORM.entry, tl.uint8, FORM.entry
    )
    if FORM.entry == 8:
        named = tl.permute(tl.reshape(runs, [at.shape[0], 2, at.shape[1], 2, 4]), 0, 2, 3, 1, 4)
    else:
        named = tl.permute(runs, 0, 2, 1, 3)
    found = tl.reshape(named, [at.shape[0], at.shape[1], 16])
    if FORM.signs:  # no level is 0, so negating one carries nothing
        minus = _field(at + FORM.signs, lane, INDEX, 1, 0)
        found = _plus(
            _xor(
                found,
                _xor(_plus(minus, tl.full(minus.shape, 127, tl.uint8)), tl.full(minus.shape, 127, tl.uint8)),
            ),
            minus,
        )
    return found


@kernel()
def numbers(at: Value, lane: Value, levels: Value, INDEX: tl.constexpr, FORM: tl.constexpr) -> Value:
    """[tiles, threads, 16]: a group of the records `at`, as int8 or as the floats that they are."""
    if not FORM.scales:
        SHEETS: tl.constexpr = FORM.low // 8
        sheets = (at + lane * 16)[:, None, :] + tl.arange(0, SHEETS)[None, :, None] * SHEET
        floats = _own(sheets, tl.dtype(FORM.kind), 16 // SHEETS)
        found = tl.reshape(tl.permute(floats, 0, 2, 1, 3), [at.shape[0], at.shape[1], 16])
    elif FORM.entry:
        found = _looked_up(at, lane, levels, INDEX, FORM).to(tl.int8, bitcast=True)
    else:
        code = _field(at, lane, INDEX, FORM.low, FORM.raised)
        if FORM.high:
            code = _xor(code, _field(at + FORM.highs, lane, INDEX, FORM.high, FORM.raised + FORM.low))
        if FORM.lowest:
            code = _xor(
                _plus(code, tl.full(code.shape, 128 + FORM.lowest, tl.uint8)),
                tl.full(code.shape, 128, tl.uint8),
            )
        found = (_level(code, FORM) if len(FORM.table) else code).to(tl.int8, bitcast=True)
    return found


@kernel()
def _pair(plane: Value, lane: Value, INDEX: tl.constexpr, KIND: tl.constexpr) -> Value:
    return _own(plane + (INDEX * TILE + lane // 4 * 2) * (KIND.primitive_bitwidth // 8), KIND, 2)


@kernel()
def _small(byte: Value) -> Value:
    """byte - 128 as a float, by way of its bits. A conversion has an eighth of an addition's throughput."""
    return (byte.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + 128)


@kernel()
def scale_of(at: Value, lane: Value, INDEX: tl.constexpr, PIECE: tl.constexpr, FORM: tl.constexpr) -> Value:
    """[tiles, threads, 2]."""
    scale = _pair(at + FORM.scales, lane, INDEX // FORM.block, tl.dtype(FORM.kind))
    if FORM.kind == "uint8":  # 2 ** (byte - 128), of which the least two are subnormal
        byte = scale.to(tl.int32)
        scale = tl.where(byte < 2, (byte + 1) << 21, (byte - 1) << 23).to(tl.float32, bitcast=True)
    scale = scale.to(tl.float32)
    SUB: tl.constexpr = INDEX * FORM.pieces + PIECE
    if FORM.divisor:  # two to a byte, and a nibble n stands for 2n + 1
        both = _pair(at + FORM.sub_scales, lane, SUB // 2, tl.uint8).to(tl.int32)
        scale = scale * _small((both >> (SUB % 2 * 4) & 15) * 2 + 129) * (1 / FORM.divisor)
    elif FORM.sub_scales:
        scale *= _small(_pair(at + FORM.sub_scales, lane, SUB, tl.uint8))
    return scale


@kernel()
def minimum_of(at: Value, lane: Value, INDEX: tl.constexpr, PIECE: tl.constexpr, FORM: tl.constexpr) -> Value:
    """[tiles, threads, 2]."""
    minimum = _pair(at + FORM.minima, lane, INDEX // FORM.block, tl.float16).to(tl.float32)
    if FORM.sub_minima:
        minimum *= _small(_pair(at + FORM.sub_minima, lane, INDEX * FORM.pieces + PIECE, tl.uint8))
    return minimum


@kernel()
def staged(at: Value, KIND: tl.constexpr) -> Value:
    """[bands, threads, 8]."""
    if tl.float32 == KIND:
        sheets = _own(at[:, None, :] + tl.arange(0, 2)[None, :, None] * SHEET, KIND, 4)
        found = tl.reshape(tl.permute(sheets, 0, 2, 1, 3), [at.shape[0], at.shape[1], 8])
    else:
        found = _own(at, KIND, 8)
    return found


@kernel()
def as_left(x: Value) -> Value:
    """[tiles, threads, 16] to [warps, outputs, GROUP]. A register holds neighbouring inputs."""
    NEAR: tl.constexpr = 32 // x.dtype.primitive_bitwidth
    WARPS: tl.constexpr = x.shape[1] // WARP
    named = tl.reshape(x, [x.shape[0], WARPS, 8, 4, 8 // NEAR, 2, NEAR])
    return tl.reshape(tl.permute(named, 1, 0, 5, 2, 4, 3, 6), [WARPS, x.shape[0] * TILE, 32])


@kernel()
def as_right(x: Value) -> Value:
    """[bands, threads, 8] to [warps, GROUP, rows]."""
    NEAR: tl.constexpr = 32 // x.dtype.primitive_bitwidth
    WARPS: tl.constexpr = x.shape[1] // WARP
    named = tl.reshape(x, [x.shape[0], WARPS, 8, 4, 8 // NEAR, NEAR])
    return tl.reshape(tl.permute(named, 1, 4, 3, 5, 0, 2), [WARPS, 32, x.shape[0] * BAND])


@kernel()
def by_output(x: Value, BANDS: tl.constexpr) -> Value:
    """[tiles, threads, 2] to [warps, outputs, rows]."""
    WARPS: tl.constexpr = x.shape[1] // WARP
    named = tl.permute(tl.reshape(x, [x.shape[0], WARPS, 8, 4, 2, 1, 1]), 1, 0, 4, 2, 5, 3, 6)
    wide = tl.broadcast_to(named, [WARPS, x.shape[0], 2, 8, BANDS, 4, 2])
    return tl.reshape(wide, [WARPS, x.shape[0] * TILE, BANDS * BAND])


@kernel()
def by_row(even: Value, odd: Value, TILES: tl.constexpr) -> Value:
    """The floats at two [bands, threads] of addresses, as [warps, outputs, rows]."""
    x = tl.join(_own(even, tl.float32, 1), _own(odd, tl.float32, 1))
    WARPS: tl.constexpr = x.shape[1] // WARP
    named = tl.permute(tl.reshape(x, [x.shape[0], WARPS, 8, 4, 2, 1, 1]), 1, 5, 6, 2, 0, 3, 4)
    wide = tl.broadcast_to(named, [WARPS, TILES, 2, 8, x.shape[0], 4, 2])
    return tl.reshape(wide, [WARPS, TILES * TILE, x.shape[0] * BAND])

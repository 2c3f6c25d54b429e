"""The few PTX instructions that the kernels spell out, on arrays of 32-bit registers, by NVIDIA's manual."""

import re

import numpy as np


def _prmt(a, b, picks):
    """Each nibble picks one of eight bytes. With its top bit set, it spreads that byte's sign."""
    result = 0
    for place in range(4):
        nibble = picks >> 4 * place & 15
        byte = np.where(nibble & 4, b, a) >> 8 * (nibble & 3) & 255
        result |= np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def _lop3(a, b, c, table):
    """Bit 4a + 2b + c of the table is the result for those three bits."""
    rows = (
        (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table >> i & 1
    )
    return sum(rows)


_INSTRUCTIONS = {
    "add.u32": np.add,
    "and.b32": np.bitwise_and,
    "or.b32": np.bitwise_or,
    "xor.b32": np.bitwise_xor,
    "shl.b32": np.left_shift,
    "shr.u32": np.right_shift,
    "prmt.b32": _prmt,
    "lop3.b32": _lop3,
}


def run(code, *operands):
    """$0, given $1 and on as arrays of bytes, which lie four to a register."""
    words = (np.ascontiguousarray(x).reshape(-1).view("<u4") for x in np.broadcast_arrays(*operands))
    registers = {f"${n}": x.astype(np.int64) for n, x in enumerate(words, 1)}
    for name, target, sources in re.findall(r"(\w+\.\w+) ([$\w]+), ([^;]+);", code):
        values = (registers[x] if x in registers else int(x, 0) for x in sources.split(", "))
        registers[target] = _INSTRUCTIONS[name](*values) & 0xFFFFFFFF
    return registers["$0"].astype("<u4").view(np.uint8).reshape(operands[0].shape)

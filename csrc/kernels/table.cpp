// Compiled once for each instruction set, with FORERUN_ISA as its name.
#include "kernels/attention.h"
#include "kernels/limits.h"

#define FORERUN_QUOTE(name) #name
#define FORERUN_NAME(name) FORERUN_QUOTE(name)

namespace forerun::tables {

extern const Kernels FORERUN_ISA = {
    .name = FORERUN_NAME(FORERUN_ISA),
    .panel = kPanel,
    .matrix_bytes = matrix_bytes,
    .pack = pack,
    .unpack_row = unpack_row,
    .stage = stage,
    .matmul = matmul,
    .norm = norm,
    .rope = rope,
    .write_slot = write_slot,
    .copy_slot = copy_slot,
    .attend = attend,
    .close = close,
    .maxima = maxima,
    .sum_exp = sum_exp,
    .read = read,
    .multiply = multiply,
    .multiply_pairs = multiply_pairs,
};

}  // namespace forerun::tables

// The kernels of weights. Compiled once for each instruction set, with FORERUN_ISA as its name.
#include "kernels/limits.h"

namespace forerun::tables::FORERUN_ISA {

extern const MatmulKernels matmul = {
    .panel = kPanel,
    .matrix_bytes = matrix_bytes,
    .pack = pack,
    .unpack_row = unpack_row,
    .stage = stage,
    .matmul = forerun::matmul,
    .read = read,
    .multiply = multiply,
    .multiply_pairs = multiply_pairs,
};

}  // namespace forerun::tables::FORERUN_ISA

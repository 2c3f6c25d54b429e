// The kernels along a row. Compiled once for each instruction set, with FORERUN_ISA as its name.
#include "kernels/rows.h"
#include "kernels/hadamard.h"
#include "kernels/recurrent.h"

namespace forerun::tables::FORERUN_ISA {

extern const RowKernels rows = {
    .norm = norm,
    .layer_norm = layer_norm,
    .elementwise = elementwise,
    .hadamard = hadamard,
    .rope = rope,
    .convolve = convolve,
    .activate = activate,
    .delta = delta,
    .maxima = maxima,
    .sum_exp = sum_exp,
};

}  // namespace forerun::tables::FORERUN_ISA

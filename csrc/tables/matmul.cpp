// The kernels of weights. Compiled once for each instruction set, with FORERUN_ISA as its name.
#include "kernels/coded_tile.h"
#include "kernels/limits.h"

namespace forerun {
namespace {

void stage(Form form, const float* x, int columns, int row, int rows, void* staged) {
  if (is_coded(form)) return stage_coded(kForms[int(form)].coding, x, columns, row, rows, staged);
  stage_plain(form, x, columns, row, rows, staged);
}

void matmul(const Product& product, int panel, const void* staged, int rows) {
  (is_coded(product.matrix.form) ? matmul_coded : matmul_plain)(product, panel, staged, rows);
}

}  // namespace
}  // namespace forerun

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

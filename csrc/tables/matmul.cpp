// The kernels of weights. Compiled once for each instruction set, with FORERUN_ISA as its name.
#include "kernels/indexed_tile.h"
#include "kernels/limits.h"

namespace forerun {
namespace {

void stage(Form form, const float* x, int columns, int first, int end, int row, int rows, void* staged) {
  const RowPart part = {x, columns, first, end, row, rows};
  const Coding& coding = kForms[int(form)].coding;
  if (is_indexed(coding)) return stage_indexed(coding, part, staged);
  if (is_coded(form)) return stage_coded(coding, part, staged);
  stage_plain(form, part, staged);
}

void matmul(const Product& product, int panel, const void* staged, int rows) {
  if (is_indexed(kForms[int(product.matrix.form)].coding))
    return matmul_indexed(product, panel, staged, rows);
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

// The i8mm set. It is NEON's, but for the products of several rows with quantized weights.
#include "kernels/limits.h"
#include "kernels/paired_tile.h"

namespace forerun::tables {

namespace neon {
extern const MatmulKernels matmul;
}

namespace i8mm {

void stage(Form form, const float* x, int columns, int first, int end, int row, int rows, void* staged) {
  if (is_paired(form, rows)) return stage_paired(form, {x, columns, first, end, row, rows}, staged);
  neon::matmul.stage(form, x, columns, first, end, row, rows, staged);
}

void matmul(const Product& product, int panel, const void* staged, int rows) {
  (is_paired(product.matrix.form, rows) ? matmul_paired : neon::matmul.matmul)(product, panel, staged, rows);
}

double multiply(Form form, int rounds) {
  if (!is_paired(form, kPairedRows)) return neon::matmul.multiply(form, rounds);
  return repeat<Ints>(rounds, 8, dot_square);
}

}  // namespace i8mm
}  // namespace forerun::tables

#include "weights.h"

#include "require.h"

namespace forerun {

int Weights::add(Form form, int rows, int columns) {
  require(rows > 0 && rows <= kMaxWidth && columns > 0 && columns <= kMaxWidth &&
              columns % kForms[int(form)].block == 0,
          "a matrix needs rows, and columns in whole groups");
  Matrix added = {form, rows, columns, nullptr};
  added.data = arena_.take<uint8_t>(kernels.matrix_bytes(added));
  matrices_.push_back(added);
  return int(matrices_.size()) - 1;
}

void Weights::pack(int index, int first_row, Form stored, std::span<const uint8_t> source) {
  const Matrix target = matrix(index);
  const FormFacts& facts = kForms[int(stored)];
  require(can_pack(stored, target.form) && target.columns % facts.block == 0,
          "that form cannot be packed as this one");
  const size_t row_bytes = size_t(target.columns / facts.block) * facts.block_bytes;
  const size_t rows = source.size() / row_bytes;
  require(source.size() % row_bytes == 0, "weights must come in whole rows");
  require(first_row >= 0 && first_row + rows <= size_t(target.rows), "rows to pack are out of range");
  kernels.pack(target, first_row, int(rows), stored, source.data());
}

Matrix Weights::matrix(int index) const {
  require(index >= 0 && size_t(index) < matrices_.size(), "no such matrix");
  return matrices_[index];
}

}  // namespace forerun

#include "weights.h"

#include "coded.h"
#include "require.h"

namespace forerun {

void Weights::set_codebook(Form form, std::span<const uint8_t> codes) {
  const Coding& coding = kForms[int(form)].coding;
  require(has_codebook(coding) && !codebooks_[int(form)], "that form takes no codebook, or has it already");
  const size_t width = coding.codebook.width, count = size_t{1} << coding.codebook.index_bits;
  require(codes.size() == count * width, "a codebook has an entry for each index");
  uint16_t* const entries = reinterpret_cast<uint16_t*>(take(count * sizeof(uint16_t)));
  const EntryLayout layout(coding.codebook);
  for (size_t i = 0; i < codes.size(); ++i)
    entries[i / width] |= (codes[i] & layout.mask) << layout.shift(i % width);
  codebooks_[int(form)] = entries;
}

const uint16_t* Weights::codebook(Form form) const {
  require(codebooks_[int(form)] || !has_codebook(kForms[int(form)].coding), "that form needs its codebook");
  return codebooks_[int(form)];
}

uint8_t* Weights::take(size_t bytes) {
  uint8_t* const taken = arena_.take<uint8_t>(bytes);
  size_ += bytes;
  return taken;
}

int Weights::add(Form form, int rows, int columns) {
  require(rows > 0 && rows <= kMaxWidth && columns > 0 && columns <= kMaxWidth &&
              columns % kForms[int(form)].block == 0,
          "a matrix needs rows, and columns in whole groups");
  Matrix added = {form, rows, columns, nullptr, codebook(form)};
  added.data = take(kernels.matrix_bytes(added));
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
  kernels.pack(target, first_row, int(rows), as_stored(stored), codebook(stored), source.data());
}

Matrix Weights::matrix(int index) const {
  require(index >= 0 && size_t(index) < matrices_.size(), "no such matrix");
  return matrices_[index];
}

}  // namespace forerun

// The arithmetic of one instruction set, as a table of functions. Every table gives the same bits.
// Nothing here checks its arguments: Program does, before it calls.
#pragma once

#include <cstddef>
#include <cstdint>

namespace forerun {

inline constexpr int kGroup = 32;  // inputs that share a scale
inline constexpr int kPage = 64;   // positions in a page, and in a tile of attention
inline constexpr int kSpan = 512;  // positions in one online softmax; spans fold in order
inline constexpr int kMaxHeadSize = 512;
inline constexpr int kMaxTree = 256;    // nodes
inline constexpr int kMaxQueries = 48;  // that share one read of K and V
inline constexpr int kMaxPanel = 32;    // outputs; a row of activations is padded to this
inline constexpr int kChunk = 64;       // logits that share an entry of `maxima`

using Half = uint16_t;

enum class Form { f32, f16, bf16, q8, q4 };

// The size of a group as a checkpoint stores it.
inline constexpr int kStoredBytes[] = {128, 64, 64, 34, 18};
// The most that a staged group of activations takes, in any form.
inline constexpr int kStagedBytes = 136;

// Weights in panels of `Kernels::panel` outputs, laid out for the table that packed them.
struct Matrix {
  Form form;
  int rows;
  int columns;
  uint8_t* data;
};

struct Rows {
  float* data;
  size_t stride;
};

// What becomes of a product y.
enum class Finish {
  store,  // out = y
  add,    // out = other + y
  gate,   // out = silu(other) * y
};

struct Product {
  Matrix matrix;
  Finish finish;
  Rows out;
  Rows other;
};

struct Query {
  const float* q;
  float* out;
  int position;
  const int* branch;  // the slots of positions trunk..position
};

// Queries of one sequence against one KV head. A page holds K as [dimension][position], then V as
// [position][dimension], at `offset`.
struct Attention {
  Half* const* pages;
  size_t offset;
  int head_size;
  float scale;
  int trunk;  // slots before this one hold the position of the same number
  int slots;
  const Query* queries;
  int count;
};

struct alignas(64) Scratch {
  float scores[kMaxQueries][kPage];
  float tree_scores[kMaxQueries][kMaxTree + kPage];  // by slot, from the tile in which the trunk ends
  float values[kMaxQueries * kMaxHeadSize];
};

struct Kernels {
  const char* name;
  int panel;
  size_t (*matrix_bytes)(const Matrix& matrix);
  void (*pack)(const Matrix& matrix, int first_row, int rows, Form stored, const uint8_t* source);
  void (*unpack_row)(const Matrix& matrix, int row, float* out);

  // Writes one of `rows` rows of activations as a matrix of this form reads them.
  void (*stage)(Form form, const float* x, int columns, int row, int rows, void* staged);
  void (*matmul)(const Product& product, int panel, const void* staged, int rows);
  void (*norm)(const float* x, const float* gain, float eps, int width, float* out);

  // `turn` is the cosines, then the sines.
  void (*rope)(const float* x, const float* turn, int head_size, float* out);
  void (*write_cache)(const float* k, const float* v, int head_size, int offset, Half* tile);
  void (*attend)(const Attention& task, Scratch& scratch);

  // Returns the largest of the row, and writes the largest of each chunk.
  float (*maxima)(const float* row, int count, float* maxima);
  // The sum of exp((x - largest) * scale).
  double (*sum_exp)(const float* row, int count, float largest, float scale);

  // The machine's limits: a loop that only reads, and one that only multiplies (it returns how many times).
  int (*read)(const uint8_t* data, size_t bytes, int streams, int ahead);
  double (*multiply)(Form form, int rounds);
};

}  // namespace forerun

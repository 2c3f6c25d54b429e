// The arithmetic of one instruction set, as a table of functions. Every table gives the same bits.
// Nothing here checks its arguments: Program does, before it calls.
#pragma once

#include <cstddef>
#include <cstdint>

#include "forms.h"

namespace forerun {

inline constexpr int kPage = 64;   // positions in a page, and in a tile of attention
inline constexpr int kSpan = 512;  // positions in one online softmax; spans fold in order
inline constexpr int kMaxHeadSize = 576;
inline constexpr int kMaxTree = 256;      // nodes
inline constexpr int kMaxQueries = 48;    // that share one read of K and V
inline constexpr int kMaxHeld = 256;      // queries of all the heads in an output tile
inline constexpr int kMaxPanel = 32;      // outputs; a row of activations is padded to this
inline constexpr int kChunk = 64;         // logits that share an entry of `maxima`
inline constexpr int kStateColumns = 16;  // value dimensions that lie together in a recurrent state
inline constexpr int kMaxTaps = 16;

using Half = uint16_t;

// Weights in panels of `Kernels::panel` outputs, laid out for the table that packed them.
struct Matrix {
  Form form;
  int rows;
  int columns;
  uint8_t* data;
  const uint16_t* codebook = nullptr;  // if the form has one; coded.h says how an entry lies
};

struct Rows {
  float* data;
  size_t stride;
};

// What becomes of a product y.
enum class Finish {
  store,  // out = y
  add,    // out = other + y
  scale,  // out = scale(other) * y, and likewise for the rest: forerun.plan.ops.Activation has them
  softcap,
  silu,
  gelu,
  relu2,
  sigmoid,
  clamped_swiglu,
  root_sigmoid,
  gelu_erf,
  at_least,
  at_most,
};

struct Product {
  Matrix matrix;
  Finish finish;
  Rows out;
  Rows other;
  const float* bias = nullptr;  // added to y first
};

enum Side { kKeys, kValues };

// What the cache holds for one position of one KV head. Each side is f16, q8 or q4.
struct HeadShape {
  int size;
  Form forms[2];        // by side
  bool latent = false;  // only f16 keys are held, and they are the values too
};

// An array over the four logical axes, as strides in bytes. An element is an f16, or a byte of integers.
struct Grid {
  size_t start, page, position, head, element;
};

// Where things lie in a slab of pages. Within a tiled head, the kernels' own order stands in for the
// strides of position and element.
struct Geometry {
  bool tiled;
  size_t layer;
  Grid scales[2], numbers[2];  // by side
};

struct Page {
  uint8_t* slab;
  const Geometry* geometry;
  int index;  // in the slab
};

// One KV head of one layer in one page.
struct Tile {
  Page page;
  int layer, head;
};

struct Query {
  const float* q;
  float* out;
  int first, position;  // it sees these positions and those between; in a span, some lie past its own
  const float* sink;    // its head's, among all heads'; or null
  const int* branch;    // the slots of positions trunk..position; null if each is its position
};

// How much of an output tile's spans a piece holds, and so where its results go.
enum class Role {
  whole,    // all: it writes the output
  opening,  // the first: it folds them into one partial
  closing,  // later ones: each leaves a partial of its own, since the fold must run in order
};

// A partial is a query's weighted values, then the largest score and the sum of shares that go with them.
inline constexpr int kPartialExtra = 16;

// Some spans of one output tile, which is a block of one sequence's queries for a few neighbouring KV heads.
struct Attention {
  const Page* pages;
  int layer;
  HeadShape shape;
  float scale;
  int trunk;   // slots before this one hold the position of the same number
  int prefix;  // first positions that every query also sees; if any, each query's `first` starts a tile
  int first_head, heads;
  int next_head;         // where the worker is likely to go on, or -1
  const Query* queries;  // of the first head
  int count;
  size_t q_stride, out_stride;  // from a KV head's query to the next head's
  int first_span, end_span;
  Role role;
  float* partials;  // [span][head][query]
};

struct alignas(64) Scratch {
  float scores[kMaxQueries][kPage];
  float steps[kMaxQueries];
  int16_t shares[kMaxQueries * kMaxHeadSize / kGroup * kPage];  // [group][query][position]
  uint8_t loaded[2][kPage * kMaxHeadSize * sizeof(Half)];       // a tile of another layout, by side
  uint8_t gathered[2][kPage * kMaxHeadSize * sizeof(Half)];     // a tile as a tree's row sees it
  float sums[kMaxHeld][16];
  float queries[kMaxHeld * kMaxHeadSize];
  float spans[kMaxHeld * (kMaxHeadSize + kPartialExtra)];
  float totals[kMaxHeld * (kMaxHeadSize + kPartialExtra)];
};

// One token of Gated DeltaNet or Mamba-2, for kStateColumns value dimensions of one head.
struct Delta {
  const float *q, *k, *v;
  float fade, rate;   // of the old state, and of what it failed to predict
  const float* skip;  // Mamba-2's, which predicts nothing, and adds this much of v to the output; or null
  float* out;
};

struct MatmulKernels {
  int panel;
  size_t (*matrix_bytes)(const Matrix& matrix);
  void (*pack)(const Matrix& matrix, int first_row, int rows, Form stored, const uint16_t* stored_codebook,
               const uint8_t* source);
  void (*unpack_row)(const Matrix& matrix, int row, float* out);

  // Writes one of `rows` rows of activations as a matrix of this form reads them. It reads and writes
  // only columns [first, end), which start at a multiple of kMaxBlock, so threads may share a row.
  void (*stage)(Form form, const float* x, int columns, int first, int end, int row, int rows, void* staged);
  void (*matmul)(const Product& product, int panel, const void* staged, int rows);

  // The machine's limits: a loop that only reads, and one that only multiplies (it returns how many times).
  int (*read)(const uint8_t* data, size_t bytes, int streams, int ahead);
  double (*multiply)(Form form, int rounds);
  double (*multiply_pairs)(int rounds);
};

struct CacheKernels {
  // Leaves `x` changed.
  void (*write_slot)(const HeadShape& shape, Side side, float* x, const Tile& tile, int offset);
  void (*copy_slot)(const HeadShape& shape, const Tile& from, int source, const Tile& to, int target);
  void (*attend)(const Attention& piece, Scratch& scratch);
  // The fix-up: folds an output tile's partials, `end_span - first_span` for each query, into its output.
  void (*close)(const Attention& output);
  // For each of a tile's f16 keys, the sum of its positive products with `count` queries in the scratch.
  void (*index)(const Tile& tile, int size, int count, Scratch& scratch, float* scores);
};

struct RowKernels {
  // Writes only the columns from `first` to `end`.
  void (*norm)(const float* x, const float* gain, float eps, int width, int first, int end, float* out);
  void (*layer_norm)(const float* x, const float* gain, const float* bias, float eps, int width, float* out);
  // `how` of x and `times`, and then `plus`; either may be null. It works on whole vectors, so it may run on
  // into the rows' padding.
  void (*elementwise)(Finish how, float constant, const float* x, const float* times, const float* plus,
                      int width, float* out);
  // In blocks of the largest power of two that divides the size. It is its own inverse.
  void (*hadamard)(float* x, int size);
  // `turn` is the cosines, then the sines.
  void (*rope)(const float* x, const float* turn, int size, float* out);

  // The sum of `shift`, if any, and inputs[t] * taps[t * stride], for `width` channels.
  void (*convolve)(const float* const* inputs, const float* taps, size_t stride, int count,
                   const float* shift, int width, float* out);
  // silu, in place. With `unit`, the result is then brought to that length.
  void (*activate)(float* x, int width, float unit);
  // A state is [key_size][kStateColumns] in f32 or f16. `to` may be `from`.
  void (*delta)(const Delta& token, Form form, int key_size, const void* from, void* to);

  // Returns the largest of the row, and writes the largest of each chunk.
  float (*maxima)(const float* row, int count, float* maxima);
  // For each chunk, writes 16 partial sums of exp((x - largest) * scale).
  void (*sum_exp)(const float* row, int count, float largest, float scale, float* sums);
};

struct Kernels : MatmulKernels, CacheKernels, RowKernels {
  const char* name;
};

}  // namespace forerun

// Shares out light work along rows: by rows if there are many, and by columns too if there are few.
#pragma once

#include <algorithm>

#include "pool.h"

namespace forerun {

inline constexpr int kPieceColumns = 256;  // a piece has a multiple: whole blocks of every form

// Calls visit(row, first column, end, thread) to cover the rows. `passes` is about how many times that goes
// over each column. Work that takes no longer than waking the other threads stays on the caller.
template <class Visitor>
void share_rows(Pool& pool, int rows, int width, int passes, const Visitor& visit) {
  constexpr int64_t kLeastJob = 6 << 10, kLeastTask = 1 << 10;  // columns times passes, of about 0.7 ns each
  const int64_t each = int64_t{width} * passes;
  if (rows * each < kLeastJob) {
    for (int row = 0; row < rows; ++row) visit(row, 0, width, 0);
    return;
  }
  const int wanted = int(std::clamp<int64_t>(each / kLeastTask, 1, divide_up(pool.threads(), rows)));
  const int size = divide_up(divide_up(width, wanted), kPieceColumns) * kPieceColumns;
  const int pieces = divide_up(width, size);
  pool.run(rows * pieces, [&](int task, int thread) {
    const int first = task % pieces * size;
    visit(task / pieces, first, std::min(first + size, width), thread);
  });
}

}  // namespace forerun

#include "matmuls.h"

#include <algorithm>

#include "share.h"

namespace forerun {
namespace {

constexpr int64_t kBlockBytes = 160 << 10;  // of activations, and of weights: together they fit an L2 cache
constexpr int kBlockStep = 40;              // rows; whole tiles on every instruction set

// How many rows meet a panel at a time. All of them do, if they are few.
int rows_in_block(Form form, int rows, int columns) {
  if (rows <= 4 * kBlockStep) return rows;
  const int staged = form == Form::q8 ? 2 : form < Form::q8 ? 4 : 1;  // bytes for an input, at most
  const int most = std::max(int(kBlockBytes / (int64_t{columns} * staged)) / kBlockStep, 1) * kBlockStep;
  return divide_up(divide_up(rows, divide_up(rows, most)), kBlockStep) * kBlockStep;
}

}  // namespace

Matmuls::Job Matmuls::plan(Rows x, int width, std::optional<Norm> norm, const std::vector<Part>& parts,
                           int heads) {
  Job job = {x, width, heads, std::move(norm)};
  for (size_t node = 0; node < parts[0].matrix.shards.size(); ++node) {
    for (const Part& part : parts) {
      const Shard& shard = part.matrix.shards[node];
      if (!shard.rows) continue;
      if (!part.follows) {
        job.chains.push_back({{}, job.panels});
        job.panels += divide_up(shard.rows, kernels_.panel);
      }
      const int input = int(std::ranges::find(job.forms, shard.form) - job.forms.begin());
      if (size_t(input) == job.forms.size()) job.forms.push_back(shard.form);
      job.chains.back().steps.push_back({shard.product(part.finish, part.out, part.other), input});
      job.bytes += double(kernels_.matrix_bytes(shard));
    }
  }
  if (const size_t all = job.forms.size() * width; all > staged_width_)
    staged_ = arena_.take<uint8_t>(most_rows_ * (all / kGroup) * kStagedBytes), staged_width_ = all;
  if (job.norm && size_t(width) > normed_width_)
    normed_ = arena_.take<float>(size_t(pool_.threads()) * width), normed_width_ = width;
  return job;
}

void Matmuls::run(const Job& job, int rows) {
  if (!rows) return;
  const int heads = job.heads, columns = job.width / heads, inputs = int(job.forms.size());
  const int block = rows_in_block(job.forms[0], rows, columns), blocks = divide_up(rows, block);
  const auto staged = [&](size_t input, size_t head, int first_row) {
    return staged_ + ((input * heads + head) * rows + first_row) * (columns / kGroup) * kStagedBytes;
  };
  // A piece is the same columns of every head.
  const auto stage = [&](int row, int first, int end, int thread) {
    const float* const own = job.x.data + row * job.x.stride;
    float* const normed = normed_ + thread * normed_width_;
    const int first_row = row / block * block, count = std::min(block, rows - first_row);
    for (int head = 0, at = 0; head < heads; ++head, at += columns) {
      if (job.norm) job.norm->apply(kernels_, own, at + first, at + end, normed);
      for (int i = 0; i < inputs; ++i) {
        kernels_.stage(job.forms[i], (job.norm ? normed : own) + at, columns, first, end, row - first_row,
                       count, staged(i, head, first_row));
      }
    }
  };
  if (!pacer_.unfinished()) share_rows(pool_, rows, columns, heads * (inputs + job.norm.has_value()), stage);

  // Among blocks, a task has as many panels as stay in the cache for the thread's next task, which has the
  // same panels and the next block.
  const int fitting = blocks == 1 ? 1 : int(kBlockBytes / (job.bytes / job.panels));
  const int size = std::max(std::min(fitting, job.panels * blocks / (4 * pool_.threads())), 1);
  const auto multiply = [&](int task, int) {
    const int first = task % blocks * block, count = std::min(block, rows - first), run = task / blocks;
    for (int panel = run * size; panel < std::min((run + 1) * size, job.panels); ++panel) {
      const Chain* chain = &job.chains.back();
      while (chain->first_panel > panel) --chain;
      const int head = heads == 1 ? 0 : panel / (job.panels / heads);
      for (auto [product, input] : chain->steps) {
        for (Rows* own : {&product.out, &product.other}) own->data += first * own->stride;
        kernels_.matmul(product, panel - chain->first_panel, staged(input, head, first), count);
      }
    }
  };
  const int at_once = panels_at_once(int64_t{block} * columns * kernels_.panel * size);
  pacer_.run(pool_, divide_up(job.panels, size) * blocks, multiply, {at_once, job.bytes});
}

}  // namespace forerun

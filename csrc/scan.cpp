#include "scan.h"

#include <algorithm>

namespace forerun {
namespace {

constexpr int kSharesEach = 8;  // for a thread, so that a faster one has something to steal
constexpr int kReadCost = 3;    // reading a tile takes about as long as multiplying it for this many queries

constexpr size_t kMostPartialBytes = 32 << 20;
constexpr int64_t kSliceProducts = 1 << 28;  // about 10 ms of one core

// Of the output's live tiles between two positions.
int64_t cost(const Scan::Output& output, int first, int end) {
  const int tiles = divide_up(std::min(end, output.end), kPage) - std::max(first, output.first) / kPage;
  return int64_t{tiles} * output.heads * (kReadCost + output.count);
}

}  // namespace

void Scan::build(const Step& step, const Cache& cache, const Schedule& schedule, int threads, bool sliced) {
  const int64_t longest = sliced ? kSliceProducts / (2 * kPage * cache.shape.size) : INT64_MAX;
  outputs.clear();
  list_outputs(step, cache, schedule, threads);
  bytes = 0;
  for (const Output& it : outputs) {
    if (!it.first_query) bytes += double(it.end - it.first) * it.heads * cache.slot_bytes();
  }
  // Partials grow as queries times depth. So many queries make enough outputs to be shared out whole.
  for (const bool splits : {true, false}) {
    pieces.clear(), shares.clear(), fix_ups.clear();
    cut(threads == 1 ? 1 : threads * kSharesEach, longest, schedule.alignment, splits && !key.mask.prefix);
    assign_partials();
    if (partials * (cache.shape.size + kPartialExtra) * sizeof(float) <= kMostPartialBytes) break;
  }
}

void Scan::list_outputs(const Step& step, const Cache& cache, const Schedule& schedule, int threads) {
  const int in_line = schedule.alignment ? cache.heads_in_line() : 1;
  // With positions outermost, a thread takes its part of the heads at each tile.
  const int together = schedule.heads_outermost ? 1 : divide_up(cache.kv_heads, threads);
  // A span is the least that a thread can take. If there are too few, each KV head's queries are divided too.
  int64_t spans = 0;
  for (const Step::Sequence& sequence : step.sequences) {
    const Step::Run run = sequence.run(key.selected);
    if (!run.rows) continue;
    const Step::Row& row = step.rows[run.first_row];
    const int seen = key.mask.last_seen(row) + 1 - key.mask.first_seen(row);
    spans += int64_t{cache.kv_heads} * (key.mask.prefix ? 1 : std::max(seen / kSpan, 1));
  }
  for (int number = 0; number < int(step.sequences.size()); ++number) {
    const Step::Run run = step.sequences[number].run(key.selected);
    if (!run.rows) continue;
    const int queries = run.rows * key.group, wanted = int((threads + spans - 1) / spans);
    const int block = divide_up(queries, std::max(divide_up(queries, kMaxQueries), wanted));
    const int blocks = divide_up(queries, block), room = kMaxHeld / block;
    const int heads =
        std::min(divide_up(together, in_line) * in_line, room < in_line ? room : room / in_line * in_line);
    const int bundles = divide_up(cache.kv_heads, heads);
    for (int i = 0; i < bundles * blocks; ++i) {
      const int first_head = (schedule.heads_outermost ? i / blocks : i % bundles) * heads;
      const int first_query = (schedule.heads_outermost ? i % blocks : i / bundles) * block;
      Output output = {number,
                       first_query,
                       std::min(block, queries - first_query),
                       first_head,
                       std::min(heads, cache.kv_heads - first_head),
                       INT32_MAX,
                       0};
      for (int row = first_query / key.group; row * key.group < first_query + output.count; ++row) {
        const Step::Row& place = step.rows[run.first_row + row];
        output.first = std::min(output.first, key.mask.first_seen(place));
        output.end = std::max(output.end, key.mask.last_seen(place) + 1);
      }
      outputs.push_back(output);
    }
  }
}

// A cut falls at the nearest edge of a span. Aligned, it moves to the edge of an output tile that is close.
void Scan::cut(int count, int64_t longest, bool aligned, bool splits) {
  int64_t total = 0, done = 0;
  for (const Output& output : outputs) total += cost(output, 0, output.end);
  const int64_t share = std::clamp<int64_t>((total + count - 1) / count, 1, longest),
                slack = aligned ? share / 2 : 0;
  int64_t due = 0;  // where the next share should begin
  for (int number = 0; number < int(outputs.size()); ++number) {
    const Output& output = outputs[number];
    const int first = output.first / kSpan, end = divide_up(output.end, kSpan);
    const int64_t last = done + cost(output, 0, output.end);
    for (int span = first; span < end; ++span) {
      const int64_t own = cost(output, span * kSpan, (span + 1) * kSpan);
      const int64_t reach = done + std::max(own / 2, span == first ? slack : 0);
      const bool cuts = reach >= due && (span == first || (splits && last - due > slack));
      if (cuts) shares.push_back(int(pieces.size())), due = (reach / share + 1) * share;
      if (cuts || span == first)
        pieces.push_back({number, span, span, span == first ? Role::opening : Role::closing, 0});
      ++pieces.back().end_span;
      done += own;
    }
    if (pieces.back().role == Role::opening) pieces.back().role = Role::whole;
  }
  shares.push_back(int(pieces.size()));
}

void Scan::assign_partials() {
  partials = 0;
  for (Piece& piece : pieces) {
    if (piece.role == Role::whole) continue;
    if (piece.role == Role::opening) fix_ups.push_back({piece.output, 0, 0, Role::whole, partials});
    const int rows = piece.role == Role::opening ? 1 : piece.end_span - piece.first_span;
    piece.partials = partials;
    partials += size_t(rows) * outputs[piece.output].heads * outputs[piece.output].count;
    fix_ups.back().end_span += rows;
  }
}

}  // namespace forerun

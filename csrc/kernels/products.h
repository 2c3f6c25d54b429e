// A tile's two products: queries with its keys, and shares with its values. A lane is an output, and its sum
// runs in one order, so the bits do not depend on which queries go together.
#pragma once

#include "kernels/tiles.h"

namespace forerun {
namespace {

// Fetches a later tile at an even pace through all the passes over this one.
class Fetcher {
 public:
  Fetcher() = default;
  explicit Fetcher(const uint8_t* later) : at_(uintptr_t(later)), line_(64) {}

  void spread_over(int passes) { line_ = (line_ + passes - 1) / passes; }

  // Called for each kBytes that a pass reads.
  template <int kBytes>
  FORERUN_INLINE void step() {
    FORERUN_UNROLL
    for (int done = 0; done < kBytes; done += 64) {
      __builtin_prefetch(reinterpret_cast<void*>(at_), 0, 3);
      at_ += (line_ * min(kBytes, 64) + 63) / 64;
    }
  }

 private:
  uintptr_t at_ = uintptr_t(&kRounder);
  size_t line_ = 0;  // bytes to move on for each 64 that are read
};

// Deals queries evenly into passes of at most kMost, and calls `pass.operator()<count>(first)` for each.
template <int kMost, class Pass>
FORERUN_INLINE void in_passes(int queries, Fetcher& ahead, Pass pass) {
  int passes = 1;
  if (queries > kMost) ahead.spread_over(passes = (queries + kMost - 1) / kMost);
  for (int first = 0; passes > 0; --passes) {
    const int count = passes == 1 ? queries - first : (queries - first) / passes;
    with_count<kMost>(count, [&]<int kQueries>() { pass.template operator()<kQueries>(first); });
    first += count;
  }
}

// The most vectors, a power of two up to `limit`, that each of some queries can hold in `registers`.
constexpr int widest(int queries, int registers, int limit) {
  return limit > 1 && queries * limit > registers ? widest(queries, registers, limit / 2) : limit;
}

constexpr int kFloatQueries = kLanes == 8 ? kAccumulators / 2 : kAccumulators / 4;
constexpr int kIntegerSums = kVectors * kTileRows;

// c[query][column] += a[query][i] * b[i][column], for i in order.
struct Accumulation {
  Rows a, c;
  const Half* b;
  int depth, width;
  bool fresh;  // c starts from zero
};

template <int kQueries, int kWide>
[[gnu::noinline]] int accumulate_columns(const Accumulation& job, int first, int column, Fetcher& fetcher) {
  Fetcher ahead = fetcher;
  const float* a[kQueries];
  for (int q = 0; q < kQueries; ++q) a[q] = job.a.data + (first + q) * job.a.stride;
  for (; column + kWide * kLanes <= job.width; column += kWide * kLanes) {
    float* const c = job.c.data + first * job.c.stride + column;
    Floats sums[kQueries][kWide];
    FORERUN_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      FORERUN_UNROLL
      for (int v = 0; v < kWide; ++v)
        sums[q][v] = job.fresh ? Floats{} : load<Floats>(c + q * job.c.stride + v * kLanes);
    }
    const Half* b = job.b + column;
    const size_t depth = job.depth, width = job.width;
    const auto add = [&](size_t i) __attribute__((always_inline)) {
      if constexpr (kQueries < kWide) {
        FORERUN_UNROLL
        for (int v = 0; v < kWide; ++v) {
          const Floats row = load_half(b + v * kLanes);
          for (int q = 0; q < kQueries; ++q) sums[q][v] = fma(splat(a[q][i]), row, sums[q][v]);
        }
      } else {
        Floats row[kWide];
        for (int v = 0; v < kWide; ++v) row[v] = load_half(b + v * kLanes);
        FORERUN_UNROLL
        for (int q = 0; q < kQueries; ++q) {
          for (int v = 0; v < kWide; ++v) sums[q][v] = fma(splat(a[q][i]), row[v], sums[q][v]);
        }
      }
      b += width;
    };
    size_t i = 0;
    // Many queries leave arithmetic as the limit, and the loop's own instructions then count.
    for (; kQueries >= kWide && kQueries > 2 && i + 4 <= depth; i += 4) {
      ahead.step<4 * kWide * kLanes * sizeof(Half)>();
      add(i), add(i + 1), add(i + 2), add(i + 3);
    }
    for (; i < depth; ++i) {
      ahead.step<kWide * kLanes * sizeof(Half)>();
      add(i);
    }
    FORERUN_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      FORERUN_UNROLL
      for (int v = 0; v < kWide; ++v) store(c + q * job.c.stride + v * kLanes, sums[q][v]);
    }
  }
  fetcher = ahead;
  return column;
}

template <int kQueries, int kWide>
FORERUN_INLINE void accumulate_from(const Accumulation& job, int first, int column, Fetcher& ahead) {
  column = accumulate_columns<kQueries, kWide>(job, first, column, ahead);
  if constexpr (kWide * kLanes > 16) {  // a width is a multiple of 16
    if (column < job.width) accumulate_from<kQueries, kWide / 2>(job, first, column, ahead);
  }
}

void accumulate(const Accumulation& job, int queries, Fetcher ahead) {
  in_passes<kFloatQueries>(queries, ahead, [&]<int kQueries>(int first) {
    accumulate_from<kQueries, widest(kQueries, kAccumulators, 8)>(job, first, 0, ahead);
  });
}

// The same sums for one query of each of several heads, whose rows are read by turns. One query leaves memory
// as the only limit, and a core reads several streams at once faster than it reads one.
constexpr int kAbreast = 4;

struct Abreast {
  const float* a[kAbreast];
  const Half* b[kAbreast];
  float* c[kAbreast];
};

[[gnu::noinline]] void accumulate_abreast(const Abreast job, size_t depth, size_t width) {
  constexpr int kLine = 64 / sizeof(Half),
                kNear = 4 * kLine;  // fetching farther would displace the hardware's
  for (size_t i = 0; i < depth; ++i) {
    for (size_t column = 0; column < width; column += 2 * kLine) {
      FORERUN_UNROLL
      for (int s = 0; s < kAbreast; ++s) {
        const Floats a = splat(job.a[s][i]);
        const Half* const b = job.b[s] + i * width + column;
        float* const c = job.c[s] + column;
        FORERUN_UNROLL
        for (int at = 0; at < 2 * kLine; at += kLanes) {
          if (at % kLine == 0) __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(b + at) + 2 * kNear));
          store(c + at, fma(a, load_half(b + at), load<Floats>(c + at)));
        }
      }
    }
  }
}

// `x` is [query][group]. Each group's dot product is exact, and the groups add in order.
template <class F, int kQueries>
[[gnu::noinline]] void score_integers(const Staged<typename F::Input>* x, const uint8_t* keys, int groups,
                                      float (*scores)[kPage], Fetcher& fetcher) {
  constexpr int kWide = widest(kQueries, kIntegerSums, 4), kUnits = F::kGroupBytes / F::kUnit;
  constexpr int kRow = kPage * F::kUnit, kRead = kWide * kLanes * F::kUnit;
  Fetcher ahead = fetcher;
  const uint8_t* numbers = keys + groups * kPage * sizeof(Half);
  for (int g = 0; g < groups; ++g, ++x, numbers += kUnits * kRow) {
    ahead.step<kPage * sizeof(Half)>();
    for (int column = 0; column < kPage; column += kWide * kLanes) {
      const Staged<typename F::Input>* own = x;
      asm volatile("" : "+r"(own));  // or every broadcast is hoisted out of this loop, and spilled
      Ints sums[kQueries][kWide];
      FORERUN_UNROLL
      for (int q = 0; q < kQueries; ++q) {
        for (int v = 0; v < kWide; ++v) sums[q][v] = F::start(own[q * groups]);
      }
      FORERUN_UNROLL
      for (int step = 0; step < kUnits * F::kFields; ++step) {
        const int unit = step / F::kFields, field = step % F::kFields;
        if (!field && unit * kRead % 64 == 0) ahead.step<(kRead + 63) / 64 * 64>();
        Ints w[kWide];
        FORERUN_UNROLL
        for (int v = 0; v < kWide; ++v)
          w[v] = F::weights(numbers + unit * kRow + (column + v * kLanes) * F::kUnit, field);
        FORERUN_UNROLL
        for (int q = 0; q < kQueries; ++q) {
          const auto inputs = F::inputs(own[q * groups].x, field * kUnits + unit);
          FORERUN_UNROLL
          for (int v = 0; v < kWide; ++v) sums[q][v] = F::add(sums[q][v], w[v], inputs);
        }
      }
      FORERUN_UNROLL
      for (int v = 0; v < kWide; ++v) {
        const Floats scales = load_half(keys + (g * kPage + column + v * kLanes) * sizeof(Half));
        FORERUN_UNROLL
        for (int q = 0; q < kQueries; ++q) {
          float* const total = scores[q] + column + v * kLanes;
          store(total, fma(F::finish(sums[q][v]), scales * own[q * groups].scale,
                           g ? load<Floats>(total) : Floats{}));
        }
      }
    }
  }
  fetcher = ahead;
}

// A query as this type of key meets it takes no more room than its floats.
template <class T>
void stage_query(const float* q, int size, float* room) {
  if constexpr (T::kQuantized) {
    using Group = Staged<typename T::Dot::Input>;
    static_assert(sizeof(Group) <= kGroup * sizeof(float));
    float turned[kMaxHeadSize];
    __builtin_memcpy(turned, q, size * sizeof(float));
    hadamard(turned, size);
    for (int g = 0; g < size / kGroup; ++g)
      stage_group<typename T::Dot>(turned + g * kGroup, reinterpret_cast<Group*>(room)[g]);
  } else {
    __builtin_memcpy(room, q, size * sizeof(float));
  }
}

// In floats.
template <class T>
int query_stride(int size) {
  return T::kQuantized ? size / kGroup * sizeof(Staged<typename T::Dot::Input>) / sizeof(float) : size;
}

template <class T>
void score(float* queries, int count, const uint8_t* keys, int size, float (*scores)[kPage], Fetcher ahead) {
  if constexpr (T::kQuantized) {
    const auto* x = reinterpret_cast<const Staged<typename T::Dot::Input>*>(queries);
    in_passes<kIntegerSums / 2>(count, ahead, [&]<int kQueries>(int first) {
      score_integers<typename T::Dot, kQueries>(x + first * T::groups(size), keys, T::groups(size),
                                                scores + first, ahead);
    });
  } else {
    accumulate(
        {{queries, size_t(size)}, {scores[0], kPage}, reinterpret_cast<const Half*>(keys), size, kPage, true},
        count, ahead);
  }
}

// Multiplies each share by its position's scales, and rounds the products to 16 bits. A query has one step
// for the whole tile. A share of zero hides its position, whatever lies there.
void stage_shares(const uint8_t* values, int groups, int count, Scratch& scratch) {
  constexpr int kRow = kPage / kLanes;
  Floats scales[kMaxHeadSize / kGroup][kRow];
  Ints peaks[kRow] = {};  // compared as integers, so that a NaN is never lost
  for (int g = 0; g < groups; ++g) {
    FORERUN_UNROLL
    for (int v = 0; v < kRow; ++v) {
      scales[g][v] = load_half(values + (g * kPage + v * kLanes) * sizeof(Half));
      peaks[v] = max(peaks[v], Ints(scales[g][v]) & 0x7fffffff);
    }
  }
  float inverses[kMaxQueries];
  for (int q = 0; q < count; ++q) {
    Ints largest = {};
    FORERUN_UNROLL
    for (int v = 0; v < kRow; ++v) {
      const Floats share = load<Floats>(scratch.scores[q] + v * kLanes);
      largest = max(largest, Ints(share * Floats(peaks[v])) & (share > 0.0f));
    }
    const float bound = __builtin_bit_cast(float, largest_lane(largest));
    inverses[q] = bound > 1e-30f ? 32767 / bound : 0;
    scratch.steps[q] = bound <= 1e-30f ? 0 : bound * (1.0f / 32767);
  }
  for (int q = 0; q < count; ++q) {
    FORERUN_UNROLL
    for (int v = 0; v < kRow; v += 2) {
      const Floats a = load<Floats>(scratch.scores[q] + v * kLanes) * inverses[q];
      const Floats b = load<Floats>(scratch.scores[q] + (v + 1) * kLanes) * inverses[q];
      const Ints low_a = (a > 0.0f) & 0xffff, low_b = (b > 0.0f) & 0xffff;
      for (int g = 0; g < groups; ++g) {
        store(scratch.shares + (g * count + q) * kPage + v * kLanes,
              narrow(Ints(fma(a, scales[g][v], splat(kRounder))) & low_a,
                     Ints(fma(b, scales[g][v + 1], splat(kRounder))) & low_b));
      }
    }
  }
}

// out[query][dimension] += step[query] * the exact sum over positions of shares times integers.
template <class T, int kQueries>
[[gnu::noinline]] void weigh_integers(const int16_t* shares, size_t group_stride, const float* steps,
                                      const uint8_t* values, int size, int pairs, Rows out,
                                      Fetcher& fetcher) {
  constexpr int kFields = kGroup / T::kGroupBytes;
  constexpr int kLoads = widest(kQueries * kFields, kIntegerSums, T::kGroupBytes / kLanes);
  constexpr int kRead = kLoads * kLanes * 2, kAtOnce = kRead < 64 ? 64 / kRead : 1;
  Fetcher ahead = fetcher;
  const size_t row = T::elements(size) * 2;
  for (int g = 0; g < size / kGroup; ++g, shares += group_stride) {
    ahead.step<kPage * sizeof(Half)>();
    for (int byte = 0; byte < T::kGroupBytes; byte += kLoads * kLanes) {
      Ints sums[kQueries][kLoads][kFields] = {};
      const uint8_t* from = values + T::scale_bytes(size) + (g * T::kGroupBytes + byte) * 2;
      for (const int16_t* share = shares; share < shares + 2 * pairs;) {
        ahead.step<kRead * kAtOnce>();
        FORERUN_UNROLL
        for (int pair = 0; pair < kAtOnce; ++pair, share += 2, from += row) {
          Shorts w[kLoads][kFields];
          FORERUN_UNROLL
          for (int v = 0; v < kLoads; ++v) {
            w[v][0] = load_bytes(from + v * kLanes * 2);
            // The low halves are summed along with 16 times the high ones, which is taken back below.
            if constexpr (kFields == 2) w[v][1] = w[v][0] >> 4, w[v][0] -= 8;
          }
          FORERUN_UNROLL
          for (int q = 0; q < kQueries; ++q) {
            const Ints x = splat(load<int32_t>(share + q * kPage));
            FORERUN_UNROLL
            for (int v = 0; v < kLoads; ++v) {
              for (int f = 0; f < kFields; ++f) sums[q][v][f] = dot_pairs(sums[q][v][f], w[v][f], x);
            }
          }
        }
      }
      FORERUN_UNROLL
      for (int q = 0; q < kQueries; ++q) {
        FORERUN_UNROLL
        for (int v = 0; v < kLoads; ++v) {
          if constexpr (kFields == 2) sums[q][v][0] -= sums[q][v][1] * 16;
          FORERUN_UNROLL
          for (int f = 0; f < kFields; ++f) {
            float* const to = out.data + q * out.stride + g * kGroup + f * T::kGroupBytes + byte + v * kLanes;
            store(to, fma(__builtin_convertvector(sums[q][v][f], Floats), splat(steps[q]), load<Floats>(to)));
          }
        }
      }
    }
  }
  fetcher = ahead;
}

// The positions of a tile that a query sees.
struct Seen {
  int first, end;
};

// Adds the values, weighed by the shares in `scratch.scores`, to `out`. `all` is what every query sees.
template <class T>
void weigh(const uint8_t* values, int size, const Seen* seen, Seen all, int count, Rows out, Scratch& scratch,
           Fetcher ahead) {
  if constexpr (T::kQuantized) {
    int end = all.end;
    for (int q = 0; q < count && end < kPage; ++q) end = max(end, seen[q].end);
    stage_shares(values, T::groups(size), count, scratch);
    in_passes<kIntegerSums / 2>(count, ahead, [&]<int kQueries>(int first) {
      weigh_integers<T, kQueries>(scratch.shares + first * kPage, count * kPage, scratch.steps + first,
                                  values, size, (end + 15) / 16 * 8,
                                  {out.data + first * out.stride, out.stride}, ahead);
    });
  } else {
    const auto add = [&](int q, int queries, int first, int end, Fetcher fetcher = {}) {
      if (first >= end) return;
      accumulate({{scratch.scores[q] + first, kPage},
                  {out.data + q * out.stride, out.stride},
                  reinterpret_cast<const Half*>(values) + first * size,
                  end - first,
                  size,
                  false},
                 queries, fetcher);
    };
    // Floats must add in the text's order: each query's own positions, the common ones, then its own again.
    all.end = max(all.end, all.first);
    for (int q = 0; q < count && all.first > 0; ++q) add(q, 1, seen[q].first, min(all.first, seen[q].end));
    add(0, count, all.first, all.end, ahead);
    for (int q = 0; q < count && all.end < kPage; ++q) add(q, 1, all.end, seen[q].end);
  }
}

}  // namespace
}  // namespace forerun

// Runs small seeded models in every form of weights and cache on every usable instruction set, and prints a
// hash for each set. It needs no Python, so it also runs under an emulator: equal hashes there and here carry
// the NumPy tests over to that CPU. With names as arguments, it fails unless those sets are among the usable.
#include <array>
#include <bit>
#include <cstdio>

#include "draw.h"
#include "isa.h"
#include "program.h"

using namespace forerun;

namespace {

constexpr int kWidth = 192, kInner = 160, kVocabulary = 203, kRows = 100, kTop = 5;

struct Model {
  Form weights, keys, values;
  int head_size;
};

constexpr Model kModels[] = {{Form::f32, Form::f16, Form::f16, 48},
                             {Form::f16, Form::q8, Form::q8, 96},
                             {Form::bf16, Form::q4, Form::q4, 64},
                             {Form::q8, Form::q8, Form::q4, 32},
                             {Form::q4, Form::q4, Form::f16, 96}};

struct Random {
  uint64_t key = 0;
  int below(int limit) { return int((key = next_key(key, 1)) % limit); }
  std::vector<float> floats(size_t count, float size) {
    std::vector<float> values(count);
    for (float& value : values) value = float(below(20001) - 10000) * 1e-4f * size;
    return values;
  }
};

void build(Program& program, const Model& model, Random& random) {
  const auto matrix = [&](int rows, int columns) {
    const auto values = random.floats(size_t(rows) * columns, 0.3f);
    const int index = program.add_matrix(model.weights, rows, columns);
    program.pack(index, 0, Form::f32, {reinterpret_cast<const uint8_t*>(values.data()), values.size() * 4});
    return index;
  };
  const auto buffer = [&](int width, bool selected = false) { return program.add_buffer(width, selected); };
  const Program::Norm norm = {random.floats(kWidth, 2), 1e-5f};
  const int head = model.head_size;
  const int x = buffer(kWidth), q = buffer(kWidth), k = buffer(head), v = buffer(head);
  const int turned = buffer(kWidth), inner = buffer(kInner), last = buffer(kWidth, true);
  const int logits = buffer(kVocabulary, true), table = matrix(kVocabulary, kWidth);
  program.embed(x, table);
  for (int layer = 0; layer < 2; ++layer) {
    program.matmul(x, norm,
                   {{q, matrix(kWidth, kWidth), Finish::store, 0},
                    {k, matrix(head, kWidth), Finish::store, 0},
                    {v, matrix(head, kWidth), Finish::store, 0}});
    program.rope_cache(turned, q, k, v, layer);
    program.attention(q, turned, layer, 0.1f, layer ? std::optional(150) : std::nullopt);
    program.matmul(q, {}, {{x, matrix(kWidth, kWidth), Finish::add, x}});
    program.matmul(x, norm,
                   {{inner, matrix(kInner, kWidth), Finish::store, 0},
                    {inner, matrix(kInner, kWidth), Finish::gate, inner}});
    program.matmul(inner, {}, {{x, matrix(kWidth, kInner), Finish::add, x}});
  }
  program.select(last, x);
  program.matmul(last, norm, {{logits, table, Finish::store, 0}});
  program.softmax(logits, kTop);
  program.add_pages(5, {});
  for (const auto& order : {std::array{0, 2, 1, 3}, std::array{0, 2, 3, 1}, std::array{3, 1, 2, 0}})
    program.add_pages(2, order);
}

uint64_t digest(const Kernels& kernels, int threads) {
  uint64_t hash = 0;
  for (const Model& model : kModels) {
    Random random;
    std::vector<double> frequencies(model.head_size / 2, 1);
    for (size_t i = 1; i < frequencies.size(); ++i) frequencies[i] = frequencies[i - 1] * 0.7;
    Program program(kernels, std::make_shared<Pool>(threads), kRows, 2, 1, frequencies, model.keys,
                    model.values);
    build(program, model, random);
    const Program::Results& results = program.results();
    int start = 0;
    for (const int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 17, 100, 100, 100, 100, 45, 12, 30}) {
      Segment segment = {{}, start, {10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0}, {}, rows < 50 ? rows : 1};
      for (int i = 0; i < rows; ++i) segment.tokens.push_back(random.below(kVocabulary));
      for (int i = 0; rows % 3 == 0 && i < rows; ++i) segment.parents.push_back(random.below(i + 1) - 1);
      program.run({&segment, 1});
      start += rows;
      for (int row = 0; row < segment.logits; ++row) {
        const std::span<const float> whole(results.whole.data + row * results.whole.stride, kVocabulary);
        for (const float logit : whole) hash = next_key(hash, std::bit_cast<uint32_t>(logit));
        for (int i = 0; i < kTop; ++i) hash = next_key(hash, results.top_ids[row * kTop + i]);
        hash = next_key(hash, std::bit_cast<uint64_t>(results.log_sums[row]));
        hash =
            next_key(hash, std::bit_cast<uint64_t>(gumbel(hash, gumbel_argmax(whole, nullptr, 1.25, hash))));
      }
    }
  }
  return hash;
}

}  // namespace

int main(int count, char** arguments) {
  for (int i = 1; i < count; ++i) kernels_named(arguments[i]);
  int threads = 0;
  for (const Kernels* kernels : usable_kernels()) {
    std::printf("%016llx %s\n", static_cast<unsigned long long>(digest(*kernels, 3 - threads++ % 3)),
                kernels->name);
  }
}

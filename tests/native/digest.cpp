// Runs small seeded models in every form of weights and cache on every usable instruction set, and prints a
// hash for each set. It needs no Python, so it also runs under an emulator: equal hashes there and here carry
// the NumPy tests over to that CPU. With names as arguments, it fails unless those sets are among the usable.
// With `--default NAME`, it fails unless that is the set that this CPU chooses, and runs it alone.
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
  Recurrence::Rule rule = Recurrence::Rule::delta_net;
  bool latent = false;
};

constexpr Model kModels[] = {{Form::f32, Form::f16, Form::f16, 48, Recurrence::Rule::mamba2, true},
                             {Form::f16, Form::q8, Form::q8, 96, Recurrence::Rule::mamba2},
                             {Form::bf16, Form::q4, Form::q4, 64},
                             {Form::q8, Form::q8, Form::q4, 32},
                             {Form::q4, Form::q4, Form::f16, 96},
                             {Form::q5_0, Form::f16, Form::q8, 32},
                             {Form::q8_headroom, Form::f16, Form::f16, 64}};

StateShape state_of(const Model& model) {
  return {1, 2, 4, 32, kWidth / 4, 4, model.keys == Form::q8 ? Form::f16 : Form::f32, false};
}

struct Random {
  uint64_t key = 0;
  int below(int limit) { return int((key = next_key(key, 1)) % limit); }
  std::vector<float> floats(size_t count, float size) {
    std::vector<float> values(count);
    for (float& value : values) value = float(below(20001) - 10000) * 1e-4f * size;
    return values;
  }
};

std::vector<double> frequencies(int count) {
  std::vector<double> values(count, 1);
  for (size_t i = 1; i < values.size(); ++i) values[i] = values[i - 1] * 0.7;
  return values;
}

void build(Program& program, Weights& weights, const Model& model, Random& random) {
  const auto matrix = [&](int rows, int columns) {
    const auto values = random.floats(size_t(rows) * columns, 0.3f);
    const int index = weights.add(model.weights, rows, columns);
    weights.pack(index, 0, Form::f32, {reinterpret_cast<const uint8_t*>(values.data()), values.size() * 4});
    return index;
  };
  const auto buffer = [&](int width, bool selected = false) { return program.add_buffer(width, selected); };
  const Norm norm = {random.floats(kWidth, 2), 1e-5f};
  const int head = model.head_size;
  const int x = buffer(kWidth), q = buffer(kWidth), k = buffer(head), v = buffer(head);
  const int turned = buffer(kWidth), inner = buffer(kInner), last = buffer(kWidth, true);
  const int logits = buffer(kVocabulary, true), table = matrix(kVocabulary, kWidth);
  program.embed(q, table, 1, 7);
  program.stand_in(x, q, 0);
  for (int layer = 0; layer < 2; ++layer) {
    program.matmul(x, norm,
                   {{q, matrix(kWidth, kWidth), Finish::store, 0},
                    {k, matrix(head, kWidth), Finish::store, 0},
                    {v, matrix(head, kWidth), Finish::store, 0}});
    program.rope_cache(turned, q, model.latent ? std::vector{k} : std::vector{k, v}, {0, layer},
                       program.add_rope(frequencies(head / (2 + 2 * layer)), 1 + 0.1 * layer, 0.1 * layer, 90,
                                        std::vector(layer * head / 4, 2)));
    program.attention(q, turned, {0, layer}, 0.1f, {layer ? 150 : INT32_MAX, layer * (head - 32), !layer},
                      random.floats(layer * kWidth / head, 3));
    if (model.latent && layer) {  // its latents serve as an indexer's keys too
      const int picks = buffer(40);
      program.indexer(picks, turned, {0, layer}, 3);
      program.elementwise(x, q, Finish::scale, 1, {}, x);
      program.sparse_attention(q, turned, picks, {0, layer}, 0.1f, 3);
    }
    program.matmul(q, {}, {{x, matrix(kWidth, kWidth), Finish::add, x}});
    program.matmul(x, norm,
                   {{inner, matrix(kInner, kWidth), Finish::store, 0},
                    {inner, matrix(kInner, kWidth), layer ? Finish::gelu : Finish::silu, inner}});
    program.matmul(inner, {}, {{x, matrix(kWidth, kInner), Finish::add, x}});
  }

  const int channels = int(state_of(model).channels()), mixed = buffer(channels), a = buffer(4),
            b = buffer(4);
  program.matmul(x, norm,
                 {{mixed, matrix(channels, kWidth), Finish::store, 0},
                  {a, matrix(4, kWidth), Finish::store, 0},
                  {b, matrix(4, kWidth), Finish::store, 0}});
  const bool mamba = model.rule == Recurrence::Rule::mamba2;
  program.recurrent(q, mamba ? std::vector{mixed, a} : std::vector{mixed, a, b},
                    {model.rule,
                     0,
                     random.floats(channels * 4, 1),
                     {-0.01f, -0.1f, -1, -9},
                     random.floats(4, 1),
                     random.floats(mamba * channels, 1),
                     random.floats(mamba * 4, 1)});
  program.elementwise(q, x, Finish::sigmoid, 1, q, {});
  program.elementwise(turned, a, Finish::root_sigmoid, 1, q, x);
  program.elementwise(turned, turned, Finish::gelu_erf, 1, {}, turned);
  program.elementwise(q, turned, Finish::scale, 1, {}, q);
  program.elementwise(turned, q, Finish::gelu, 1, {}, {});
  program.elementwise(turned, turned, Finish::at_least, 0.01f, {}, q);
  program.elementwise(turned, turned, Finish::at_most, 9, {}, {});
  program.stand_in(q, turned, 1);
  program.hadamard(turned, q, 64, {}, false);
  program.elementwise(x, turned, Finish::softcap, 3, {}, x);
  program.concat(turned, {{x, 64, kWidth - 64}, {q, 3, 64}});
  program.layer_norm(turned, turned, norm, random.floats(kWidth, 1));
  program.norm(q, turned, norm);
  program.matmul(q, {}, {{turned, matrix(kWidth, kWidth / 3), Finish::store, 0}}, 3);
  std::vector<std::vector<int>> stacks(3 - model.latent);
  std::vector<std::vector<float>> biases;
  for (auto& stack : stacks) {
    const bool down = &stack == &stacks.back();
    for (int i = 0; i < 4; ++i) stack.push_back(down ? matrix(kWidth, 32) : matrix(32, kWidth));
    biases.push_back(random.floats(4 * (down ? kWidth : 32), 1));
  }
  program.route(b, a, {head == 96, random.floats(4, 2), mamba, random.floats(mamba * 4, 1), 1 + mamba, 1});
  program.experts(q, turned, b, stacks, biases, head == 32 ? Finish::clamped_swiglu : Finish::silu);
  program.elementwise(x, q, Finish::scale, 0.22f, {}, x);

  program.select(last, x);
  program.matmul(last, norm, {{logits, table, Finish::store, 0}});
  program.softmax(logits, kTop);
  program.add_states(1);
  program.add_pages(0, 5, {});
  for (const auto& order : {std::array{0, 2, 1, 3}, std::array{0, 2, 3, 1}, std::array{3, 1, 2, 0}})
    program.add_pages(0, 2, order);
}

// Every form, from stored blocks of random bytes.
uint64_t digest_forms(const Kernels& kernels, int threads, int outputs, int least_inputs,
                      std::initializer_list<int> counts) {
  uint64_t hash = 0;
  for (size_t form = 0; form < std::size(kForms); ++form) {
    Random random;
    const int inputs = least_inputs + kForms[form].block % kMaxBlock;
    std::vector<uint8_t> stored(outputs * inputs / kForms[form].block * kForms[form].block_bytes);
    // Any float among them stays under 2.
    for (size_t i = 0; i < stored.size(); ++i) stored[i] = uint8_t(random.below(256) & (i % 2 ? 0xbf : 0xff));
    for (size_t i = 0; Form(form) == Form::mxfp4 && i < stored.size(); i += kForms[form].block_bytes)
      stored[i] = 112 + stored[i] % 16;
    const auto weights = std::make_shared<Weights>(kernels);
    if (const CodebookShape shape = kForms[form].coding.codebook; shape.width) {
      std::vector<uint8_t> codes(shape.width << shape.index_bits);
      for (uint8_t& code : codes) code = uint8_t(random.below(shape.width == 8 ? 3 : 8));
      weights->set_codebook(Form(form), codes);
    }
    const int matrix = weights->add(Form(form), outputs, inputs);
    weights->pack(matrix, 0, Form(form), stored);
    Program program(std::make_shared<Pool>(threads), 2 * kRows, weights, {}, nullptr);
    const int x = program.add_buffer(inputs, false), out = program.add_buffer(outputs, false);
    program.embed(x, matrix, 1);
    program.matmul(x, {}, {{out, matrix, Finish::store, 0}});
    for (const int rows : counts) {
      Segment segment = {{}, 0, {}, {}, 0};
      for (int i = 0; i < rows; ++i) segment.tokens.push_back(random.below(outputs));
      program.run({&segment, 1});
      for (int i = 0; i < rows * outputs; ++i)
        hash = next_key(hash, std::bit_cast<uint32_t>(program.buffer(out).row(i / outputs)[i % outputs]));
    }
  }
  return hash;
}

uint64_t digest(const Kernels& kernels, int threads) {
  // The outputs end within a panel. The long rows are staged in pieces, by several threads.
  uint64_t hash =
      next_key(digest_forms(kernels, threads, 45, 512, {1, 2, 3, 4, 5, 6, 7, 8, 19, 65, 2 * kRows}),
               digest_forms(kernels, threads, 5, 6144, {1, 2}));
  for (const Model& model : kModels) {
    Random random;
    const auto weights = std::make_shared<Weights>(kernels);
    const HeadShape shape = {model.head_size, {model.keys, model.values}, model.latent};
    Program program(std::make_shared<Pool>(threads), kRows, weights,
                    {std::make_shared<Cache>(kernels, 2, 1, shape)},
                    std::make_shared<States>(state_of(model)));
    build(program, *weights, model, random);
    const Program::Results& results = program.results();
    int start = 0;
    for (const int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 17, 100, 100, 100, 100, 45, 12, 30}) {
      Segment segment = {{}, start, {{10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0}}, {}, rows < 50 ? rows : 1, 0};
      for (int i = 0; i < rows; ++i) segment.tokens.push_back(random.below(kVocabulary));
      for (int i = 0; rows % 3 == 0 && i < rows; ++i) segment.parents.push_back(random.below(i + 1) - 1);
      const std::vector<float> picture = random.floats(rows == 100 ? 80 * 2 * kWidth : 0, 1);
      std::vector<int32_t> positions(rows * kAxes);
      for (int32_t& position : positions) position = random.below(500);
      segment.shift = -start / 3;
      if (rows == 100) {
        segment.spans = {{start + 10, start + 90}}, segment.stand_ins = {{start + 10, 80, picture}};
        segment.positions = positions;
      }
      if (threads == 2) {  // slices change no bit either
        program.begin({segment});
        while (!program.resume(0)) continue;
      } else {
        program.run({&segment, 1});
      }
      if (!segment.parents.empty()) program.accept(0, std::array{0});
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
  std::vector<const Kernels*> sets = usable_kernels();
  if (count == 3 && arguments[1] == std::string("--default")) {
    sets.resize(1);
    if (sets[0] != &kernels_named(arguments[2]))
      return std::fprintf(stderr, "this CPU chooses %s\n", sets[0]->name), 1;
  } else {
    for (int i = 1; i < count; ++i) kernels_named(arguments[i]);
  }
  int threads = 0;
  for (const Kernels* kernels : sets) {
    std::printf("%016llx %s\n", static_cast<unsigned long long>(digest(*kernels, 3 - threads++ % 3)),
                kernels->name);
  }
}

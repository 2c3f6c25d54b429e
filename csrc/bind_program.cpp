// Programs and their parts, for Python.
#include "bind.h"
#include "isa.h"
#include "program.h"
#include "require.h"

namespace forerun {
namespace {

using NormTuple = std::tuple<Input<float>, float, int>;
using InputRows = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Positions = nb::ndarray<const int32_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Pair = std::pair<int, int>;
using SegmentTuple = std::tuple<std::vector<int>, int, std::vector<std::vector<int>>, std::vector<int>, int,
                                int, std::vector<Pair>, std::vector<InputRows>,
                                std::vector<std::pair<int, InputRows>>, std::optional<Positions>, int>;

std::vector<float> copied(const Input<float>& values) {
  return {values.data(), values.data() + values.size()};
}

Norm norm_of(const NormTuple& norm) {
  const auto& [gain, eps, groups] = norm;
  return {copied(gain), eps, groups};
}

std::optional<Norm> norm_of(const std::optional<NormTuple>& norm) {
  return norm ? std::optional(norm_of(*norm)) : std::nullopt;
}

std::vector<std::vector<float>> copied(const std::vector<Input<float>>& vectors) {
  std::vector<std::vector<float>> all;
  for (const Input<float>& values : vectors) all.push_back(copied(values));
  return all;
}

Output<float> view(Program& program, Rows rows, size_t width) {
  return Output<float>(rows.data, {size_t(program.most_rows()), width}, nb::find(program),
                       {int64_t(rows.stride), 1});
}

void bind_parts(nb::module_& m) {
  nb::enum_<Finish>(m, "Finish")
      .value("STORE", Finish::store)
      .value("ADD", Finish::add)
      .value("SCALE", Finish::scale)
      .value("SOFTCAP", Finish::softcap)
      .value("SILU", Finish::silu)
      .value("GELU", Finish::gelu)
      .value("RELU2", Finish::relu2)
      .value("SIGMOID", Finish::sigmoid)
      .value("CLAMPED_SWIGLU", Finish::clamped_swiglu)
      .value("ROOT_SIGMOID", Finish::root_sigmoid)
      .value("GELU_ERF", Finish::gelu_erf)
      .value("AT_LEAST", Finish::at_least)
      .value("AT_MOST", Finish::at_most);
  nb::enum_<Recurrence::Rule>(m, "Rule")
      .value("ShortConvolution", Recurrence::Rule::short_convolution)
      .value("DeltaNet", Recurrence::Rule::delta_net)
      .value("Mamba2", Recurrence::Rule::mamba2);
  nb::class_<Weights>(m, "Weights")
      .def("__init__", [](Weights* self, const std::string& isa) { new (self) Weights(kernels_named(isa)); })
      .def("__init__", [](Weights* self, const std::string& isa,
                          const Pool& pool) { new (self) Weights(kernels_named(isa), pool.nodes()); })
      .def("set_codebook",
           [](Weights& self, Form form, const Input<uint8_t>& codes) {
             self.set_codebook(form, {codes.data(), codes.size()});
           })
      .def_prop_ro("size", &Weights::size)
      .def("add", &Weights::add)
      .def("pack", [](Weights& self, int matrix, int first_row, Form stored, const Input<uint8_t>& source) {
        const nb::gil_scoped_release unlocked;
        self.pack(matrix, first_row, stored, {source.data(), source.size()});
      });
  nb::class_<Cache>(m, "Cache")
      .def(
          "__init__",
          [](Cache* self, const std::string& isa, int layers, int kv_heads, int head_size, Form keys,
             Form values, std::optional<int> window, bool latent) {
            new (self) Cache(kernels_named(isa), layers, kv_heads, {head_size, {keys, values}, latent},
                             window.value_or(INT32_MAX));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("read_page",
           [](const Cache& self, int64_t page, int count, const Bytes& bytes, Pool& pool) {
             const nb::gil_scoped_release unlocked;
             const auto claim = pool.claim();
             self.read_page(page, count, {bytes.data(), bytes.size()}, pool);
           })
      .def("write_page", [](Cache& self, int64_t page, int count, const Input<uint8_t>& bytes, Pool& pool) {
        const nb::gil_scoped_release unlocked;
        const auto claim = pool.claim();
        self.write_page(page, count, {bytes.data(), bytes.size()}, pool);
      });
  nb::class_<States>(m, "States")
      .def("__init__",
           [](States* self, int layers, int key_heads, int value_heads, int key_size, int value_size,
              int taps, Form form, bool cyclic) {
             new (self) States({layers, key_heads, value_heads, key_size, value_size, taps, form, cyclic});
           })
      .def("view", [](States& self, int state) {
        const std::span<uint8_t> bytes = self.bytes(state);
        return Output<uint8_t>(bytes.data(), {bytes.size()}, nb::find(self));
      });
}

void bind_instructions(nb::class_<Program>& program) {
  program.def("add_buffer", &Program::add_buffer)
      .def("add_constant", [](Program& self, const Input<float>& values,
                              bool selected) { return self.add_constant(copied(values), selected); })
      .def("add_rope", &Program::add_rope, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg() = std::vector<int>())
      .def("add_state_group", &Program::add_state_group)
      .def("embed", &Program::embed, nb::arg(), nb::arg(), nb::arg(), nb::arg().none() = nb::none())
      .def("stand_in", &Program::stand_in)
      .def("input", &Program::input)
      .def("norm",
           [](Program& self, int out, int x, const NormTuple& norm) { self.norm(out, x, norm_of(norm)); })
      .def("layer_norm",
           [](Program& self, int out, int x, const NormTuple& norm, const Input<float>& bias) {
             self.layer_norm(out, x, norm_of(norm), copied(bias));
           })
      .def("elementwise", &Program::elementwise, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg().none())
      .def("concat",
           [](Program& self, int out, const std::vector<std::array<int, 3>>& tuples) {
             std::vector<Program::Columns> pieces;
             for (const auto& [buffer, first, count] : tuples) pieces.push_back({buffer, first, count});
             self.concat(out, pieces);
           })
      .def("hadamard", &Program::hadamard)
      .def(
          "matmul",
          [](Program& self, int x, const std::optional<NormTuple>& norm,
             const std::vector<std::tuple<int, int, Finish, int>>& tuples, int heads) {
            std::vector<Program::Part> parts;
            for (const auto& [out, matrix, finish, other] : tuples)
              parts.push_back({out, matrix, finish, other});
            self.matmul(x, norm_of(norm), parts, heads);
          },
          nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("route",
           [](Program& self, int out, int scores, bool renormalized, const Input<float>& factors,
              bool sigmoid, const Input<float>& bias, int groups, int kept) {
             self.route(out, scores, {renormalized, copied(factors), sigmoid, copied(bias), groups, kept});
           })
      .def("experts", [](Program& self, int out, int x, int routes,
                         const std::vector<std::vector<int>>& stacks, const std::vector<Input<float>>& biases,
                         Finish function) { self.experts(out, x, routes, stacks, copied(biases), function); })
      .def(
          "rope_cache",
          [](Program& self, int out, int q, const std::vector<int>& written, Pair at, int rope,
             const std::optional<NormTuple>& q_norm, const std::optional<NormTuple>& k_norm) {
            self.rope_cache(out, q, written, {at.first, at.second}, rope, {norm_of(q_norm), norm_of(k_norm)});
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none() = nb::none(),
          nb::arg().none() = nb::none())
      .def("attention",
           [](Program& self, int out, int q, Pair at, float scale,
              std::tuple<std::optional<int>, int, bool, bool> mask, const Input<float>& sinks) {
             const auto [window, prefix, spans, symmetric] = mask;
             self.attention(out, q, {at.first, at.second}, scale,
                            {window.value_or(INT32_MAX), prefix, spans, symmetric}, copied(sinks));
           })
      .def("indexer", [](Program& self, int out, int q, Pair at,
                         int block) { self.indexer(out, q, {at.first, at.second}, block); })
      .def("sparse_attention",
           [](Program& self, int out, int q, int picks, Pair at, float scale, int block) {
             self.sparse_attention(out, q, picks, {at.first, at.second}, scale, block);
           })
      .def(
          "recurrent",
          [](Program& self, int out, const std::vector<int>& inputs, Recurrence::Rule rule, int layer,
             const std::vector<Input<float>>& weights, int group) {
            auto own = copied(weights);
            own.resize(5);
            self.recurrent(out, inputs, {rule, layer, own[0], own[1], own[2], own[3], own[4]}, group);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg() = 0)
      .def("select", &Program::select)
      .def("softmax", [](Program& self, int logits, int count) {
        self.softmax(logits, count);
        const Program::Results& it = self.results();
        const size_t rows = self.most_rows(), k = it.k;
        const nb::object owner = nb::find(self);
        return std::tuple(Output<int32_t>(it.top_ids, {rows, k}, owner),
                          Output<float>(it.top_values, {rows, k}, owner),
                          Output<double>(it.log_sums, {rows}, owner), view(self, it.whole, it.vocabulary));
      });
}

// It points into the tuples' arrays.
std::vector<Segment> batch_of(std::vector<SegmentTuple>& tuples) {
  std::vector<Segment> batch;
  for (auto& [tokens, start, tables, parents, logits, state, spans, inputs, stand_ins, positions, shift] :
       tuples) {
    Segment& segment = batch.emplace_back(Segment{std::move(tokens), start, std::move(tables),
                                                  std::move(parents), logits, state, std::move(spans)});
    for (const InputRows& input : inputs) segment.inputs.emplace_back(input.data(), input.size());
    for (const auto& [first, rows] : stand_ins)
      segment.stand_ins.push_back({first, int(rows.shape(0)), {rows.data(), rows.size()}});
    if (positions) segment.positions.emplace(positions->data(), positions->size());
    segment.shift = shift;
  }
  return batch;
}

void run(Program& self, std::vector<SegmentTuple> tuples) {
  const std::vector<Segment> batch = batch_of(tuples);
  const nb::gil_scoped_release unlocked;
  self.run(batch);
}

void begin(Program& self, std::vector<SegmentTuple> tuples) {
  const std::vector<Segment> batch = batch_of(tuples);
  const nb::gil_scoped_release unlocked;
  self.begin(batch);
}

}  // namespace

void bind_program(nb::module_& m) {
  bind_parts(m);
  nb::class_<Program> program(m, "Program");
  bind_instructions(program);
  program
      .def(nb::init<std::shared_ptr<Pool>, int, std::shared_ptr<Weights>, Groups, std::shared_ptr<States>>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("view",
           [](Program& self, int index) { return view(self, self.buffer(index), self.buffer(index).width); })
      .def_prop_ro("size", &Program::size)
      .def("trace", &Program::trace, Unlocked())
      .def("times", &Program::times)
      .def(
          "schedule",
          [](Program& self, bool heads_outermost, bool scan_once, bool alignment) {
            self.schedule({heads_outermost, scan_once, alignment});
          },
          Unlocked())
      .def("counts",
           [](const Program& self) {
             return std::tuple(self.counts().scans, self.counts().fix_ups, self.counts().tiles);
           })
      .def(
          "add_pages",
          [](Program& self, int group, int count, const std::vector<int>& order) {
            self.add_pages(group, count, order);
          },
          Unlocked())
      .def(
          "copy_slots",
          [](Program& self, int group, const Cache& from, const std::vector<int64_t>& sources,
             const std::vector<int64_t>& targets) { self.copy_slots(group, from, sources, targets); },
          Unlocked())
      .def(
          "discard_pages",
          [](Program& self, int group, const std::vector<int>& pages) { self.discard_pages(group, pages); },
          Unlocked())
      .def("add_states", &Program::add_states, Unlocked())
      .def("copy_state", &Program::copy_state, Unlocked())
      .def(
          "accept",
          [](Program& self, int state, const std::vector<int>& nodes) { self.accept(state, nodes); },
          Unlocked())
      .def("run", run)
      .def("begin", begin)
      .def("resume", &Program::resume, Unlocked());
}

}  // namespace forerun

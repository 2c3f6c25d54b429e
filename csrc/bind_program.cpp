// Programs and their parts, for Python.
#include "bind.h"
#include "isa.h"
#include "program.h"
#include "require.h"

namespace forerun {
namespace {

using NormTuple = std::pair<Input<float>, float>;
using Hidden = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using SegmentTuple = std::tuple<std::vector<int>, int, std::vector<int>, std::vector<int>, int, int, int,
                                std::optional<Hidden>>;
using StateTuple = std::tuple<int, int, int, int, int, int, Form, bool>;

std::vector<float> copied(const Input<float>& values) {
  return {values.data(), values.data() + values.size()};
}

Program::Norm norm_of(const NormTuple& norm) { return {copied(norm.first), norm.second}; }

// Calls a Python object's methods, from a step that runs without the GIL.
class PythonLink : public Link {
 public:
  explicit PythonLink(nb::object link) : link_(std::move(link)) {}

  int exchange(int flag) override {
    const nb::gil_scoped_acquire locked;
    return nb::cast<int>(link_.attr("exchange")(flag));
  }
  void share(std::span<float> data, bool sending) override { call("share", data, sending); }
  void send(std::span<float> data) override { call("send", data); }
  void receive(std::span<float> data) override { call("receive", data); }

 private:
  // Python gets an array of its own, which it may keep.
  template <class... More>
  void call(const char* name, std::span<float> data, More... more) {
    const nb::gil_scoped_acquire locked;
    auto* const own = new std::vector<float>(data.begin(), data.end());
    const nb::capsule owner(own, [](void* it) noexcept { delete static_cast<std::vector<float>*>(it); });
    link_.attr(name)(Output<float>(own->data(), {own->size()}, owner), more...);
    std::ranges::copy(*own, data.begin());
  }

  nb::object link_;
};

Output<float> view(Program& program, Rows rows, size_t width) {
  return Output<float>(rows.data, {size_t(program.most_rows()), width}, nb::find(program),
                       {int64_t(rows.stride), 1});
}

void bind_parts(nb::module_& m) {
  nb::enum_<Finish>(m, "Finish")
      .value("STORE", Finish::store)
      .value("ADD", Finish::add)
      .value("SILU", Finish::silu)
      .value("GELU", Finish::gelu)
      .value("RELU2", Finish::relu2)
      .value("SIGMOID", Finish::sigmoid);
  nb::enum_<Program::When>(m, "When")
      .value("ALWAYS", Program::When::always)
      .value("SENDER", Program::When::sender)
      .value("UNSKIPPED", Program::When::unskipped);
  nb::exception<LinkError>(m, "LinkError", PyExc_RuntimeError);
  nb::class_<LocalLink>(m, "LocalLink").def_static("pair", &LocalLink::pair).def("close", &LocalLink::close);
  nb::class_<Weights>(m, "Weights")
      .def("__init__", [](Weights* self, const std::string& isa) { new (self) Weights(kernels_named(isa)); })
      .def("add", &Weights::add)
      .def("pack", [](Weights& self, int matrix, int first_row, Form stored, const Input<uint8_t>& source) {
        const nb::gil_scoped_release unlocked;
        self.pack(matrix, first_row, stored, {source.data(), source.size()});
      });
  nb::class_<Cache>(m, "Cache")
      .def(
          "__init__",
          [](Cache* self, const std::string& isa, int layers, int kv_heads, int head_size, Form keys,
             Form values, const std::optional<StateTuple>& state) {
            std::optional<StateShape> shape;
            if (state) shape = std::apply([](auto... facts) { return StateShape{facts...}; }, *state);
            new (self) Cache(kernels_named(isa), layers, kv_heads, {head_size, {keys, values}}, shape);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

void bind_instructions(nb::class_<Program>& program) {
  program.def("add_buffer", &Program::add_buffer)
      .def("add_constant", [](Program& self, const Input<float>& values,
                              bool selected) { return self.add_constant(copied(values), selected); })
      .def("add_rope", &Program::add_rope)
      .def("embed", &Program::embed)
      .def("hidden", &Program::hidden)
      .def("norm",
           [](Program& self, int out, int x, const NormTuple& norm) { self.norm(out, x, norm_of(norm)); })
      .def("combine", &Program::combine)
      .def("join", &Program::join)
      .def("hadamard", &Program::hadamard)
      .def(
          "matmul",
          [](Program& self, int x, const std::optional<NormTuple>& norm,
             const std::vector<std::tuple<int, int, Finish, int>>& tuples) {
            std::vector<Program::Part> parts;
            for (const auto& [out, matrix, finish, other] : tuples)
              parts.push_back({out, matrix, finish, other});
            self.matmul(x, norm ? std::optional(norm_of(*norm)) : std::nullopt, parts);
          },
          nb::arg(), nb::arg().none(), nb::arg())
      .def("experts", &Program::experts)
      .def("rope_cache", &Program::rope_cache)
      .def("attention", &Program::attention, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg())
      .def("delta_net",
           [](Program& self, int out, int mixed, int a, int b, int layer, const Input<float>& taps,
              const Input<float>& rates, const Input<float>& bias) {
             self.delta_net(out, mixed, a, b, {layer, copied(taps), copied(rates), copied(bias)});
           })
      .def("select", &Program::select)
      .def("guard", &Program::guard)
      .def("choose", &Program::choose)
      .def("handshake", &Program::handshake)
      .def("share", &Program::share)
      .def("send", &Program::send)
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

void run(Program& self, std::vector<SegmentTuple> tuples) {
  std::vector<Segment> batch;
  for (auto& [tokens, start, pages, parents, logits, state, speculative, hidden] : tuples) {
    batch.push_back({std::move(tokens), start, std::move(pages), std::move(parents), logits, state,
                     speculative,
                     hidden ? std::span(hidden->data(), hidden->size()) : std::span<const float>()});
  }
  const nb::gil_scoped_release unlocked;
  self.run(batch);
}

}  // namespace

void bind_program(nb::module_& m) {
  bind_parts(m);
  nb::class_<Program> program(m, "Program");
  bind_instructions(program);
  program.def(nb::init<std::shared_ptr<Pool>, int, std::shared_ptr<Weights>, std::shared_ptr<Cache>>())
      .def("view",
           [](Program& self, int index) { return view(self, self.buffer(index), self.buffer(index).width); })
      .def("hits",
           [](Program& self) {
             return Output<uint8_t>(self.hits(), {size_t(self.cache().layers), size_t(self.most_rows())},
                                    nb::find(self));
           })
      .def("connect",
           [](Program& self, nb::object link, int rank) {
             if (nb::isinstance<LocalLink>(link))
               return self.connect(nb::cast<std::shared_ptr<LocalLink>>(link), rank);
             self.connect(std::make_shared<PythonLink>(link), rank);
           })
      .def("rest_in", &Program::rest_in, Unlocked())
      .def("is_sender", &Program::is_sender)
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
          [](Program& self, int count, const std::vector<int>& order) { self.add_pages(count, order); },
          Unlocked())
      .def(
          "copy_slots",
          [](Program& self, const Cache& from, const std::vector<int64_t>& sources,
             const std::vector<int64_t>& targets) { self.copy_slots(from, sources, targets); },
          Unlocked())
      .def("add_states", &Program::add_states, Unlocked())
      .def("copy_state", &Program::copy_state, Unlocked())
      .def(
          "accept",
          [](Program& self, int state, const std::vector<int>& nodes) { self.accept(state, nodes); },
          Unlocked())
      .def("run", run);
}

}  // namespace forerun

// The Python module forerun._native. Its types are in src/forerun/_native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "draw.h"
#include "exact.h"
#include "isa.h"
#include "probe.h"
#include "program.h"
#include "require.h"

namespace nb = nanobind;
using namespace forerun;

namespace {

template <class T>
using Input = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
template <class T>
using Output = nb::ndarray<nb::numpy, T>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;
using NormTuple = std::pair<Input<float>, float>;
using SegmentTuple = std::tuple<std::vector<int>, int, std::vector<int>, std::vector<int>, int>;

template <class T>
Output<T> new_array(size_t count) {
  T* const data = new T[count];
  return Output<T>(data, {count}, nb::capsule(data, [](void* it) noexcept { delete[] static_cast<T*>(it); }));
}

std::span<const float> row_of(const Input<float>& values) {
  require(values.size() > 0 && values.size() <= 1 << 24, "a row has 1 to 2^24 values");
  return {values.data(), values.size()};
}

Ranker scanned(const Input<float>& values) {
  const auto row = row_of(values);
  Ranker ranker(*usable_kernels().front(), int(row.size()));
  ranker.scan(row);
  return ranker;
}

Program::Norm norm_of(const NormTuple& norm) {
  return {{norm.first.data(), norm.first.data() + norm.first.size()}, norm.second};
}

void bind_sampling(nb::module_& m) {
  m.def("exp", exact::exp);
  m.def("log", exact::log);
  m.def("next_key", next_key);
  m.def("gumbel", gumbel);
  m.def("log_sum_exp",
        [](const Input<float>& values, double scale) { return scanned(values).log_sum_exp(scale); });
  m.def("top_k", [](const Input<float>& values, size_t k) {
    k = std::min(k, values.size());
    auto best = std::pair(new_array<int32_t>(k), new_array<float>(k));
    scanned(values).top(int(k), best.first.data(), best.second.data());
    return best;
  });
  m.def("odds", [](const Input<float>& values, double scale) {
    const auto row = row_of(values);
    const double largest = *std::ranges::max_element(row);
    auto odds = new_array<double>(row.size());
    for (size_t i = 0; i < row.size(); ++i) odds.data()[i] = exact::exp((row[i] - largest) * scale);
    return odds;
  });
  m.def("likeliest", [](const Input<float>& values, const Input<int32_t>& ids, double noise, uint64_t key,
                        double sharpness, size_t count) {
    require(ids.size() == values.size(), "ids and values must pair up");
    return likeliest(row_of(values), ids.data(), noise, key, sharpness, count);
  });
  m.def(
      "gumbel_argmax",
      [](const Input<float>& values, const std::optional<Input<int32_t>>& ids, double scale, uint64_t key) {
        require(!ids || ids->size() == values.size(), "ids and values must pair up");
        return gumbel_argmax(row_of(values), ids ? ids->data() : nullptr, scale, key);
      },
      nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
}

void bind_program(nb::module_& m) {
  nb::class_<Program>(m, "Program")
      .def("__init__",
           [](Program* self, const std::string& isa, std::shared_ptr<Pool> pool, int rows, int layers,
              int kv_heads, std::vector<double> frequencies, Form keys, Form values) {
             new (self) Program(kernels_named(isa), std::move(pool), rows, layers, kv_heads,
                                std::move(frequencies), keys, values);
           })
      .def("add_buffer", &Program::add_buffer)
      .def("add_matrix", &Program::add_matrix)
      .def("pack",
           [](Program& self, int matrix, int first_row, Form stored, const Input<uint8_t>& source) {
             nb::gil_scoped_release unlocked;
             self.pack(matrix, first_row, stored, {source.data(), source.size()});
           })
      .def("embed", &Program::embed)
      .def("norm",
           [](Program& self, int out, int x, const NormTuple& norm) { self.norm(out, x, norm_of(norm)); })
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
      .def("rope_cache", &Program::rope_cache)
      .def("attention", &Program::attention, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("select", &Program::select)
      .def("softmax",
           [](Program& self, int logits, int count) {
             self.softmax(logits, count);
             const Program::Results& it = self.results();
             const size_t rows = self.most_rows(), k = it.k;
             const nb::object owner = nb::find(self);
             return std::tuple(Output<int32_t>(it.top_ids, {rows, k}, owner),
                               Output<float>(it.top_values, {rows, k}, owner),
                               Output<double>(it.log_sums, {rows}, owner),
                               Output<float>(it.whole.data, {rows, size_t(it.vocabulary)}, owner,
                                             {int64_t(it.whole.stride), 1}));
           })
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
          [](Program& self, const std::vector<int64_t>& sources, const std::vector<int64_t>& targets) {
            self.copy_slots(sources, targets);
          },
          Unlocked())
      .def("run", [](Program& self, std::vector<SegmentTuple> tuples) {
        nb::gil_scoped_release unlocked;
        std::vector<Segment> batch;
        for (auto& [tokens, start, pages, parents, logits] : tuples) {
          batch.push_back({std::move(tokens), start, std::move(pages), std::move(parents), logits});
        }
        self.run(batch);
      });
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // a model that is still loaded when Python exits is no fault
  nb::enum_<Form>(m, "Form")
      .value("F32", Form::f32)
      .value("F16", Form::f16)
      .value("BF16", Form::bf16)
      .value("Q8", Form::q8)
      .value("Q4", Form::q4);
  nb::enum_<Finish>(m, "Finish")
      .value("STORE", Finish::store)
      .value("ADD", Finish::add)
      .value("GATE", Finish::gate);
  m.def("usable_isas", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.emplace_back(kernels->name);
    return names;
  });
  nb::class_<Pool>(m, "Pool").def(nb::init<int>());
  nb::class_<Probe>(m, "Probe")
      .def("__init__", [](Probe* self, const std::string& isa, std::shared_ptr<Pool> pool,
                          size_t bytes) { new (self) Probe(kernels_named(isa), std::move(pool), bytes); })
      .def("read", &Probe::read, Unlocked())
      .def("multiply", &Probe::multiply, Unlocked())
      .def("multiply_pairs", &Probe::multiply_pairs, Unlocked());
  bind_program(m);
  bind_sampling(m);
}

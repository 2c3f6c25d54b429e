// The Python module forerun._native. Its types are in src/forerun/_native.pyi.
#include <algorithm>

#include "bind.h"
#include "draw.h"
#include "exact.h"
#include "isa.h"
#include "kalman.h"
#include "probe.h"
#include "ranking.h"
#include "require.h"
#include "suffixes.h"

using namespace forerun;

namespace {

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

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // a model that is still loaded when Python exits is no fault
  nb::enum_<Form> forms(m, "Form");
  for (size_t i = 0; i < std::size(kForms); ++i) forms.value(kForms[i].name, Form(i));
  m.def("usable_isas", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.emplace_back(kernels->name);
    return names;
  });
  nb::class_<TracedJob>(m, "TracedJob")
      .def_ro("start", &TracedJob::start)
      .def_ro("ends", &TracedJob::ends)
      .def_ro("at_once", &TracedJob::at_once)
      .def_ro("bytes", &TracedJob::bytes);
  using Numbers = std::vector<int>;
  nb::class_<Pool>(m, "Pool")
      .def(nb::init<int, std::vector<Numbers>, const Numbers&>(), nb::arg("threads"),
           nb::arg("cpus") = std::vector<Numbers>(), nb::arg("nodes") = Numbers())
      .def("trace", &Pool::trace, Unlocked());
  nb::class_<Probe>(m, "Probe")
      .def("__init__", [](Probe* self, const std::string& isa, std::shared_ptr<Pool> pool,
                          size_t bytes) { new (self) Probe(kernels_named(isa), std::move(pool), bytes); })
      .def("read", &Probe::read, Unlocked())
      .def("multiply", &Probe::multiply, Unlocked())
      .def("multiply_pairs", &Probe::multiply_pairs, Unlocked());
  using Square = std::vector<Kalman::Vector>;
  nb::class_<Kalman>(m, "Kalman")
      .def(nb::init<Square, Kalman::Vector, Square, double>())
      .def("update", &Kalman::update);
  using Tokens = const std::vector<int32_t>&;
  nb::class_<SuffixIndex>(m, "SuffixIndex")
      .def(nb::init<int>())
      .def("add", [](SuffixIndex& self, Tokens text) { self.add(text); })
      .def("successors",
           [](SuffixIndex& self, Tokens text, size_t count) { return self.successors(text, count); });
  bind_program(m);
  bind_mesh(m);
  bind_sampling(m);
}

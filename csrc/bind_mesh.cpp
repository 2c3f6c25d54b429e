// Attention speculation's instructions and links, for Python.
#include <algorithm>

#include "bind.h"
#include "mesh.h"

namespace forerun {
namespace {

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

}  // namespace

void bind_mesh(nb::module_& m) {
  nb::exception<LinkError>(m, "LinkError", PyExc_RuntimeError);
  nb::class_<LocalLink>(m, "LocalLink").def_static("pair", &LocalLink::pair).def("close", &LocalLink::close);
  nb::class_<MeshOps>(m, "MeshOps")
      .def(nb::init<Program&>(), nb::keep_alive<1, 2>())
      .def("guard", &MeshOps::guard)
      .def("choose", &MeshOps::choose)
      .def("handshake", &MeshOps::handshake)
      .def("share", &MeshOps::share)
      .def("send", &MeshOps::send)
      .def("connect",
           [](MeshOps& self, nb::object link, int rank) {
             if (nb::isinstance<LocalLink>(link))
               return self.connect(nb::cast<std::shared_ptr<LocalLink>>(link), rank);
             self.connect(std::make_shared<PythonLink>(link), rank);
           })
      .def("rest_in", &MeshOps::rest_in, Unlocked())
      .def_prop_ro("is_sender", &MeshOps::is_sender);
}

}  // namespace forerun

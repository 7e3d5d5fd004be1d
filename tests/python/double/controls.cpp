// The module _double, through which Python controls the test double of CUDA and NCCL. It is linked
// into a build of rankwise._core that only the tests use.

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <bit>
#include <rankwise/graph.hpp>

#include "double.hpp"

namespace nb = nanobind;

namespace rankwise::test {
namespace {

Event record_event(const Stream& stream) {
  Event event = Event::create(stream.device());
  event.record(stream);
  return event;
}

Graph capture_function(const Stream& stream, const nb::callable& function) {
  return Graph::capture(stream, [&] { function(); });
}

/// The methods have the names that they have in torch.cuda.
void bind_streams(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  nb::class_<Event>(module, "Event")
      .def("query", [](const Event& event) { return event.done(); }, without_gil);
  nb::class_<Stream>(module, "Stream")
      .def_prop_ro("cuda_stream",
                   [](const Stream& s) { return std::bit_cast<std::uintptr_t>(s.native()); })
      .def("record_event", &record_event, without_gil)
      .def(
          "wait_event", [](const Stream& stream, const Event& event) { stream.wait(event); },
          without_gil)
      .def("synchronize", [](const Stream& stream) { stream.synchronize(); }, without_gil);
  nb::class_<Graph>(module, "Graph")
      .def_static("capture", &capture_function)
      .def(
          "launch", [](const Graph& graph, const Stream& stream) { graph.launch(stream); },
          without_gil);
  nb::class_<gpus::Hold>(module, "Hold")
      .def(nb::init<const Stream&>())
      .def("release", &gpus::Hold::release);
  module.def("new_stream", [](int gpu) { return Stream::create(Device::cuda(gpu)); });
  module.def("default_stream", [](int gpu) { return Stream::wrap(nullptr, Device::cuda(gpu)); });
}

void bind_controls(nb::module_& module) {
  module.def("install", [] {
    gpus::install();
    gpus::use_host_memory(true);
  });
  nb::class_<gpus::Counts>(module, "Counts")
      .def_ro("allocations", &gpus::Counts::allocations)
      .def_ro("pageable_copies", &gpus::Counts::pageable_copies)
      .def_ro("nccl_groups", &gpus::Counts::nccl_groups);
  module.def("counts", &gpus::counts);
  module.def("set_count", &gpus::set_count);
  module.def("fail_next",
             [](int gpu, const std::string& function) { gpus::fail_next(gpu, function); });
}

}  // namespace
}  // namespace rankwise::test

NB_MODULE(_double, module) {
  rankwise::test::bind_streams(module);
  rankwise::test::bind_controls(module);
}

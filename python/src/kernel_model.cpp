// The classes of rankwise._core that tell a rank's process of its GPU and of its operators' times.

#include "bindings.hpp"
#include "rankwise/detail/operator_cost.hpp"

namespace rankwise::python {

void bind_kernel_model(nb::module_& module) {
  using sim::KernelModel;
  using Sizes = std::vector<std::int64_t>;
  nb::class_<sim::TensorSpec>(module, "TensorSpec")
      .def(nb::init<std::string, int, Sizes, Sizes, bool>());
  nb::class_<Cluster::Gpu>(module, "Gpu")
      .def("__init__",
           [](Cluster::Gpu* gpu, const std::string& cluster) {
             new (gpu) Cluster::Gpu(Cluster::parse(cluster).gpu);
           })
      .def_ro("memory", &Cluster::Gpu::memory)
      .def_ro("bandwidth", &Cluster::Gpu::bandwidth)
      .def_ro("flops", &Cluster::Gpu::flops)
      .def_ro("multiprocessors", &Cluster::Gpu::multiprocessors);
  nb::class_<KernelModel>(module, "KernelModel")
      .def("__init__",
           [](KernelModel* model, const std::string& cluster) {
             new (model) KernelModel(Cluster::parse(cluster));
           })
      .def_prop_ro("host_operator_us",
                   [](const KernelModel& m) { return m.tuning().host_operator; })
      .def_prop_ro("host_view_us", [](const KernelModel& m) { return m.tuning().host_view; })
      .def_prop_ro("host_backward_us",
                   [](const KernelModel& m) { return m.tuning().host_backward; })
      .def("memory_seconds",
           [](const KernelModel& m, double bytes) { return m.seconds(sim::MemoryBound{bytes}); })
      .def("copy_seconds",
           [](const KernelModel& m, double bytes, bool is_pinned) {
             return m.seconds(sim::HostCopy{bytes, is_pinned});
           })
      .def("cost", [](const KernelModel& m, std::string name,
                      std::vector<sim::OperatorCall::Argument> arguments,
                      std::vector<sim::TensorSpec> results, bool is_pointwise, bool tf32) {
        const sim::OperatorCost cost = sim::cost_of(
            {std::move(name), std::move(arguments), std::move(results), is_pointwise, tf32}, m);
        return std::tuple(cost.seconds, cost.kernels, cost.is_modelled, cost.is_fusable);
      });
}

}  // namespace rankwise::python

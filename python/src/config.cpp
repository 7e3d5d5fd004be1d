// rankwise._core.Config, which has the parts of a config that the PyTorch backend reads or sets.

#include "bindings.hpp"
#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/config/ignored_checks.hpp"
#include "rankwise/detail/config/launcher.hpp"

namespace rankwise::python {
namespace {

/// Returns the id that the launcher gives a job that meets at `host`. It may be empty.
std::string find_job(Config config, const std::string& host) {
  config.tcp.address = detail::format_address({host, 1});  // The port does not count.
  return detail::find_rendezvous(config).job;
}

}  // namespace

void bind_config(nb::module_& module) {
  nb::class_<Config>(module, "Config")
      .def_static("load", [](const std::filesystem::path& file) { return Config::load(file); })
      .def_static("parse", [](const std::string& json) { return Config::parse(json); })
      .def_rw("backend", &Config::backend)
      .def_rw("device", &Config::device)
      .def_rw("rank", &Config::rank, nb::arg().none())
      .def_rw("world_size", &Config::world_size)
      .def_ro("seed", &Config::seed)
      .def_prop_rw(
          "address", [](const Config& c) { return c.tcp.address; },
          [](Config& c, std::string address) { c.tcp.address = std::move(address); })
      .def_prop_rw(
          "job", [](const Config& c) { return c.tcp.job; },
          [](Config& c, std::string job) { c.tcp.job = std::move(job); })
      .def_prop_rw(
          "timeout_ns", [](const Config& c) { return c.timeout.count(); },
          [](Config& c, std::int64_t time) { c.timeout = std::chrono::nanoseconds(time); })
      .def_prop_rw(
          "binds_gpu_late", [](const Config& c) { return c.nccl.binds_late; },
          [](Config& c, bool late) { c.nccl.binds_late = late; })
      .def_prop_rw(
          "strict", [](const Config& c) { return c.sim.strict; },
          [](Config& c, bool strict) { c.sim.strict = strict; })
      .def_prop_rw(
          "ignore", [](const Config& c) { return c.sim.ignore; },
          [](Config& c, std::vector<std::string> ignore) {
            detail::validate_ignored(ignore);
            c.sim.ignore = std::move(ignore);
          })
      .def("ignores",
           [](const Config& c, const std::string& kind, const std::string& name) {
             return detail::is_ignored(c.sim.ignore, kind, name);
           })
      .def("without_trace",
           [](Config copy) {
             copy.trace.clear();
             return copy;
           })
      .def("find_job", &find_job)
      .def_prop_rw(
          "play", [](const Config& c) { return c.sim.play; },
          [](Config& c, std::vector<int> ranks) { c.sim.play = std::move(ranks); })
      .def("use_cluster",
           [](Config& c, const std::string& name) { c.sim.cluster = Cluster::named(name); })
      .def_prop_ro("cluster_json", [](const Config& c) { return c.sim.cluster.to_json(); })
      .def_prop_ro("stuck_after_ns", [](const Config& c) { return c.sim.stuck_after.count(); })
      .def_prop_ro("ranks_per_node", [](const Config& c) { return detail::ranks_per_node(c.sim); });
}

}  // namespace rankwise::python

// The module rankwise._core, with a rank's start, clock and end. Its types are in _core.pyi.

#include "rank.hpp"
#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/connect.hpp"
#include "rankwise/detail/diagnosis/call_errors.hpp"
#include "rankwise/detail/diagnosis/running_clock.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::python {
namespace {

/// Reads the clock that timeouts run on. On TCP it stands still while the process is suspended.
std::int64_t running_ns(Rank& rank) {
  if (rank.core->has_real_backend()) return detail::RunningClock::now().time_since_epoch().count();
  return rank.without_gil([&] { return rank.world.group.now().count(); });
}

std::vector<std::shared_ptr<Rank>> connect(const Config& config) {
  const nb::gil_scoped_release release;
  const Config resolved = detail::resolve(config, [](const std::string&) { return std::nullopt; });
  std::vector<std::shared_ptr<Rank>> ranks;
  for (auto& rank : detail::connect(resolved))
    ranks.push_back(std::make_shared<Rank>(std::move(rank), config.nccl.binds_late));
  return ranks;
}

std::uint64_t hash_bytes(std::uintptr_t address, std::size_t size) {
  return detail::fingerprint(Tensor::wrap(std::span(std::bit_cast<std::uint8_t*>(address), size)));
}

void bind_enums(nb::module_& module) {
  nb::enum_<CallKind>(module, "Kind")
      .value("SEND", CallKind::Send)
      .value("RECV", CallKind::Recv)
      .value("ALLREDUCE", CallKind::AllReduce)
      .value("REDUCE", CallKind::Reduce)
      .value("BROADCAST", CallKind::Broadcast)
      .value("ALLGATHER", CallKind::AllGather)
      .value("REDUCE_SCATTER", CallKind::ReduceScatter)
      .value("GATHER", CallKind::Gather)
      .value("SCATTER", CallKind::Scatter)
      .value("ALLTOALL", CallKind::AllToAll)
      .value("BARRIER", CallKind::Barrier);
  nb::enum_<ReduceOp>(module, "Op")
      .value("SUM", ReduceOp::Sum)
      .value("AVG", ReduceOp::Avg)
      .value("PRODUCT", ReduceOp::Product)
      .value("MAX", ReduceOp::Max)
      .value("MIN", ReduceOp::Min)
      .value("BAND", ReduceOp::BitAnd)
      .value("BOR", ReduceOp::BitOr)
      .value("BXOR", ReduceOp::BitXor);
}

void bind_rank(nb::module_& module) {
  const nb::class_<Communicator> group(module, "Group");
  const nb::class_<Handle> handle(module, "Handle");
  nb::class_<Rank> rank(module, "Rank");
  bind_host_calls(rank);
  bind_gpu_calls(rank);
  bind_virtual_gpu(module, rank);
  rank.def_ro("world", &Rank::world)
      .def("group",
           [](Rank& r, std::uint64_t key, std::string name, std::vector<int> members) {
             const std::uint64_t id = detail::kKeyedGroups | key % detail::kKeyedGroups;
             return Communicator(r.core->make_group(key, std::move(name), std::move(members)), id,
                                 r.has_nccl);
           })
      .def("idle_ns",  // Unlike elapse_ns, it is no compute in a trace.
           [](Rank& r, std::int64_t time) {
             r.without_gil([&] { r.core->primitive().elapse(nanoseconds(time)); });
           })
      .def("now_ns",
           [](Rank& r) { return r.without_gil([&] { return r.world.group.now().count(); }); })
      .def("running_ns", &running_ns)
      .def("elapse_ns",
           [](Rank& r, std::int64_t time) {
             r.without_gil([&] { r.world.group.elapse(nanoseconds(time)); });
           })
      .def("let_others_run",
           [](Rank& r, std::int64_t timeout) {
             r.within(timeout, [&] { r.core->let_others_run(); });
           })
      .def("fail",
           [](Rank& r, const std::string& why) { r.without_gil([&] { r.core->fail(why); }); })
      .def("caused_failure", [](Rank& r) { return r.core->caused_failure(); })
      .def("close", [](Rank& r, std::int64_t timeout) {
        if (const auto cause = r.within(timeout, [&] { return r.core->close(); }))
          std::rethrow_exception(cause);
      });
  module.def("connect", &connect);
  module.def("hash_bytes", &hash_bytes);
  module.def("name_ranks", &detail::name_ranks);
}

}  // namespace
}  // namespace rankwise::python

NB_MODULE(_core, module) {
  nanobind::set_leak_warnings(false);  // PyTorch keeps its groups until the process ends.
  rankwise::python::bind_errors();
  rankwise::python::bind_enums(module);
  rankwise::python::bind_config(module);
  rankwise::python::bind_rank(module);
  rankwise::python::bind_kernel_model(module);
  rankwise::python::bind_messages(module);
}

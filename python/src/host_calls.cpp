// The methods of rankwise._core.Rank for calls whose tensors are on the host.

#include "calls.hpp"
#include "rank.hpp"

namespace rankwise::python {
namespace {

std::unique_ptr<Handle> submit(Rank& rank, const Communicator& on, CallKind kind, nb::handle in,
                               nb::handle out, ReduceOp op, int peer, Rows rows, Rows recv_rows,
                               const std::string& name, const std::string& file, int line,
                               bool blocking, std::int64_t timeout_ns) {
  auto made = std::make_unique<Handle>();
  const auto view = [&](nb::handle capsule) {
    return capsule.is_none()
               ? Tensor()
               : flat_view(made->owners.emplace_back(take(capsule)), Device::cpu(), name);
  };
  const Arguments arguments{
      kind, view(in), view(out), op, peer, std::move(rows), std::move(recv_rows), {file, line}};
  rank.within(timeout_ns, [&] {
    blocking ? call(on.group, arguments) : void(made->handle = start(on.group, {&arguments, 1}));
  });
  if (blocking) made.reset();
  return made;
}

/// Sleeps until the call has finished, or for `limit_ns`. Other threads may make calls meanwhile.
void sleep_on(Rank& rank, const Handle& handle, std::int64_t limit_ns) {
  const auto request = rank.without_gil([&] { return detail::Rank::request_of(handle.handle); });
  const nb::gil_scoped_release release;
  if (request) request->sleep_for(nanoseconds(limit_ns));
}

/// Returns the members from which a send has arrived that no receive has matched yet.
std::vector<int> senders(Rank& rank, const Communicator& on) {
  return rank.without_gil([&] {
    rank.core->require_running();
    std::vector<int> found;
    for (int member = 0; member < on.group.size(); ++member) {
      if (member != on.group.rank() &&
          rank.core->primitive().probe(on.group.global_rank(member), on.channel))
        found.push_back(member);
    }
    return found;
  });
}

}  // namespace

void bind_host_calls(nb::class_<Rank>& rank) {
  const auto arg = nb::arg();
  const auto capsule = nb::arg().none();
  rank.def("submit", &submit, arg, arg, capsule, capsule, arg, arg, arg, arg, arg, arg, arg, arg,
           arg)
      .def("wait", [](Rank& r, Handle& h,
                      std::int64_t timeout) { r.within(timeout, [&] { h.handle.wait(); }); })
      .def("test",
           [](Rank& r, Handle& h, std::int64_t timeout) {
             return r.within(timeout, [&] { return h.handle.test(); });
           })
      .def("sleep_on", &sleep_on)
      .def("senders", &senders);
}

}  // namespace rankwise::python

// The methods of rankwise._core.Rank for a virtual GPU. A rank's process computes the values
// itself, and tells the GPU only what each operator has touched. It numbers its streams and events,
// and the stream 0 is the default stream.

#include <bit>
#include <tuple>

#include "rank.hpp"
#include "rankwise/detail/framework_gpu.hpp"

namespace rankwise::python {
namespace {

enum class GpuAction {
  Launch,
  Elapse,
  AccessOnHost,
  Forget,
  MakeStream,
  Record,
  Wait,
  DropEvent,
  SynchronizeStream,
  SynchronizeEvent
};

/// An address, the number of elements from there to the end of the last, their dtype, whether they
/// are written, and a name. Unless the access is contiguous, the last field has the length and the
/// step in elements of each dimension, by ascending step.
using GpuAccess = std::tuple<std::uintptr_t, std::int64_t, std::string, bool, std::string,
                             std::vector<std::pair<std::int64_t, std::int64_t>>>;

/// The seconds that the host has taken since the last command, a GpuAction as a number, its stream,
/// its event, a kernel's name, accesses and seconds, and the file and the line. Each action uses
/// only some of them.
using GpuCommand = std::tuple<double, int, std::uintptr_t, std::uint64_t, std::string,
                              std::vector<GpuAccess>, double, std::string, int>;

nanoseconds rounded(double seconds) {
  return std::chrono::round<nanoseconds>(std::chrono::duration<double>(seconds));
}

Kernel kernel_of(const GpuCommand& command, std::uintptr_t base, const Device& gpu) {
  const auto& [host, action, stream, event, kernel_name, accesses, seconds, file, line] = command;
  Kernel kernel{.name = kernel_name, .time = rounded(seconds)};
  for (const auto& [address, count, dtype, writes, name, dimensions] : accesses) {
    Tensor tensor =
        detail::flat_view(std::bit_cast<void*>(base + address), count, parse_dtype(dtype), gpu);
    if (!name.empty()) tensor = tensor.named(name);
    if (dimensions.empty()) {
      (writes ? kernel.writes : kernel.reads).push_back(std::move(tensor));
      continue;
    }
    const auto width = static_cast<std::int64_t>(size_of(tensor.dtype()));
    detail::StridedAccess access{.tensor = std::move(tensor), .width = width, .writes = writes};
    for (const auto& [length, step] : dimensions) access.strides.push_back({length, step * width});
    kernel.strided.push_back(std::move(access));
  }
  return kernel;
}

const Event& event_of(Rank& rank, std::uint64_t number) {
  const auto [entry, is_new] = rank.events.try_emplace(number);
  if (is_new) entry->second = Event::create(rank.gpu);
  return entry->second;
}

void run_command(Rank& rank, std::uintptr_t base, const GpuCommand& command) {
  const auto& [host, action, stream, event, name, accesses, seconds, file, line] = command;
  const CallSite site(file, line);
  if (host > 0 && rank.core->running()) rank.core->primitive().elapse(rounded(host));
  switch (static_cast<GpuAction>(action)) {
    case GpuAction::Elapse:
      return;
    case GpuAction::Launch:
      return rank.stream_of(stream, site).launch(kernel_of(command, base, rank.gpu), {}, site);
    case GpuAction::AccessOnHost:
      return detail::access_on_host(rank.gpu, kernel_of(command, base, rank.gpu), site);
    case GpuAction::Forget:
      return detail::forget_accesses(kernel_of(command, base, rank.gpu).writes.at(0));
    case GpuAction::MakeStream:
      return void(rank.stream_of(stream, site));
    case GpuAction::Record:
      return event_of(rank, event).record(rank.stream_of(stream, site), site);
    case GpuAction::Wait:
      return rank.stream_of(stream, site).wait(event_of(rank, event), site);
    case GpuAction::DropEvent:
      return void(rank.events.erase(event));
    case GpuAction::SynchronizeStream:
      return rank.stream_of(stream, site).synchronize(site);
    case GpuAction::SynchronizeEvent:
      return event_of(rank, event).synchronize(site);
  }
}

/// Carries out the commands in order. Their addresses count from `base`. The program has gone on
/// since it queued them, and so cannot handle their errors: a race ends the world.
void run_on_gpu(Rank& rank, std::uintptr_t base, const std::vector<GpuCommand>& commands) {
  rank.without_gil([&] {
    try {
      for (const GpuCommand& command : commands) run_command(rank, base, command);
    } catch (const RaceError&) {
      if (rank.core->running()) rank.core->primitive().abort(std::current_exception());
      throw;
    }
  });
}

bool event_is_done(Rank& rank, std::uint64_t event, const std::string& file, int line) {
  return rank.without_gil([&] { return event_of(rank, event).done({file, line}); });
}

/// Unlike event_is_done(), it is no wait of the host, and so puts nothing in order.
bool event_has_fired(Rank& rank, std::uint64_t event) {
  return rank.without_gil([&] { return detail::has_fired(event_of(rank, event)); });
}

/// The host must have waited for the event.
std::int64_t event_time_ns(Rank& rank, std::uint64_t event) {
  return rank.without_gil([&] { return detail::time_of(event_of(rank, event)).count(); });
}

}  // namespace

void bind_virtual_gpu(nb::module_& module, nb::class_<Rank>& rank) {
  nb::enum_<GpuAction>(module, "GpuAction")
      .value("LAUNCH", GpuAction::Launch)
      .value("ELAPSE", GpuAction::Elapse)
      .value("ACCESS_ON_HOST", GpuAction::AccessOnHost)
      .value("FORGET", GpuAction::Forget)
      .value("MAKE_STREAM", GpuAction::MakeStream)
      .value("RECORD", GpuAction::Record)
      .value("WAIT", GpuAction::Wait)
      .value("DROP_EVENT", GpuAction::DropEvent)
      .value("SYNCHRONIZE_STREAM", GpuAction::SynchronizeStream)
      .value("SYNCHRONIZE_EVENT", GpuAction::SynchronizeEvent);
  rank.def("run_on_gpu", &run_on_gpu)
      .def("event_is_done", &event_is_done)
      .def("event_time_ns", &event_time_ns)
      .def("event_has_fired", &event_has_fired)
      .def("move_call_data", [](Rank& r, bool moves) {
        r.without_gil([&] { detail::move_call_data(r.gpu, moves); });
      });
}

}  // namespace rankwise::python

// Implements virtual_gpu.hpp.

#include "virtual_gpu.hpp"

#include <fmt/format.h>

#include <bit>

namespace rankwise::python {
namespace {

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

// rankwise/torch/_virtual/_allocation/_memory.py gives a block such a name.
constexpr std::string_view kReusedBlock = "reuses memory freed at ";

std::string hint_for(const detail::StreamRaceError::Facts& race) {
  const auto& [summary, earlier, later] = race;
  const std::string waiter = later.is_call ? "the current stream" : later.stream;
  if (earlier.is_call && earlier.waited) {
    return fmt::format(
        "only another stream has waited for the call at {}; before {}, let {} wait for that stream "
        "by wait_stream(), or for the call's work by wait()",
        earlier.location, later.location, waiter);
  }
  if (earlier.is_call) {
    return fmt::format("call wait() on the work of the call at {} before {}", earlier.location,
                       later.location);
  }
  if (later.on_host) {
    return fmt::format(
        "the copy at {} is non_blocking, and may not have ended; synchronize {}, or an event that "
        "was recorded after the copy, before {}",
        earlier.location, earlier.stream, later.location);
  }
  if (later.tensor_name.starts_with(kReusedBlock) && later.tensor_name != earlier.tensor_name) {
    return fmt::format(
        "the tensor of {0} was freed while {1} may still use it; call record_stream() on it with "
        "{1}, or let {2} wait for {1} before the tensor is freed",
        earlier.location, earlier.stream, waiter);
  }
  return fmt::format("{} must wait for {} after {} and before {}; use wait_stream() or an event",
                     waiter, earlier.stream, earlier.location, later.location);
}

}  // namespace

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

bool event_has_fired(Rank& rank, std::uint64_t event) {
  return rank.without_gil([&] { return detail::has_fired(event_of(rank, event)); });
}

std::int64_t event_time_ns(Rank& rank, std::uint64_t event) {
  return rank.without_gil([&] { return detail::time_of(event_of(rank, event)).count(); });
}

std::string in_terms_of_pytorch(const detail::StreamRaceError& error) {
  return error.facts().summary + "\nhint: " + hint_for(error.facts());
}

}  // namespace rankwise::python

// Implements the functions of a virtual GPU that concern its rank's calls.
//
// The order rules let a stream's wait block the host until the call's partners have made it, and
// TCP and NCCL both do that at times. The GPU applies that rule in full, but at no cost in time:
// the rank's thread is held before its next call or body, and its clock stands still meanwhile. By
// then the call's data has moved, so a body always finds the values that it may read.

#include <fmt/format.h>

#include "gpu/virtual_gpu.hpp"
#include "rankwise/detail/operation/signature.hpp"
#include "rankwise/detail/text.hpp"

namespace rankwise::sim {
namespace {

/// The host waits once it is this many requests ahead of the GPU, as it does when CUDA's queues are
/// full. That bounds the simulator's memory in a loop that never waits for the GPU.
constexpr std::size_t kMaxRequestsAhead = 256;

/// Returns a function that tells the trace when the GPU reached the calls, or none.
std::function<void(Time)> tell_trace_of(const Request& request, Time made) {
  std::vector<std::shared_ptr<CallTimes>> all_times;
  for (const Operation& call : request.operations()) {
    if (call.times) all_times.push_back(call.times);
  }
  if (all_times.empty()) return nullptr;
  return [all_times, made](Time ready) {
    for (const auto& times : all_times) times->reached = std::max(ready, made);
  };
}

}  // namespace

QueuedRequest VirtualGpu::queue(const Request& request) {
  const Operation& first = request.operations().front();
  const Stream current = Stream::current(device());
  StreamState& stream = state_of(current);
  // A fault begins by the host's clock. So that it hits no earlier work, the host first lets the
  // GPU catch up, which orders nothing.
  if (host_->faults().may_begin_within(request.operations().size())) {
    const Time start = host_->now();
    limit_lead(0);
    await(*timeline_->record(stream.queue));
    trace_wait(start, first.site);
  }
  QueuedRequest queued;
  queued.order = races_.add_calls(stream.order, request.operations());
  timeline_->start_after(stream.queue, queued.timing,
                         visible() ? tell_trace_of(request, host_->now()) : nullptr);
  return queued;
}

void VirtualGpu::expect_data(const QueuedRequest& queued, const Request& original, Time timeout,
                             const CallSite& wait_site) {
  if (queued.timing->request->finished() && !queued.timing->failed) return;
  ExpectedData& expected = expected_.emplace_back(ExpectedData{queued.timing, timeout, wait_site});
  for (const Operation& call : original.operations()) {
    for (const Tensor* tensor : {&call.in, &call.out})
      expected.kept.push_back(memory_->keep_values(*tensor));
  }
}

void VirtualGpu::hold_for_data(const std::function<std::string()>& next) {
  for (ExpectedData& expected : std::exchange(expected_, {})) {
    const Request& request = *expected.timing->request;
    const std::function<std::string()> held_back = [&] {
      const Operation& call = request.operations().front();
      return fmt::format("{} comes after the wait at {} for the {} at {}", next(),
                         detail::location_of(expected.wait_site), detail::name_of(call.kind),
                         detail::location_of(call.site));
    };
    host_->hold(*expected.timing, host_->now() + expected.timeout, next ? held_back : nullptr);
    if (request.error()) lost_data_ = true;
    for (Tensor& tensor : expected.kept) mutex_.release_after_unlock(std::move(tensor));
  }
}

Event VirtualGpu::end_event(QueuedRequest queued, const CallSite& site) {
  races_.event_waits(queued.timing, queued.order, site);
  const Time start = host_->now();
  limit_lead(kMaxRequestsAhead);
  trace_wait(start, site);
  running_.push_back(queued.timing);
  return make<Event>(device(), std::make_shared<EventState>(EventState{
                                   std::move(queued.order.clock), timeline_->end_of(queued.timing),
                                   Recording{queued.timing->request->operations().front().site}}));
}

void VirtualGpu::host_waited(const QueuedRequest& queued) {
  races_.host_waits(queued.timing, queued.order);
}

void VirtualGpu::limit_lead(std::size_t most) {
  const auto is_over = [&](const RequestTiming& timing) {
    return timing.end.value_or(kNever) <= host_->now();
  };
  for (; !running_.empty() && (running_.size() > most || is_over(*running_.front()));
       running_.pop_front()) {
    if (!is_over(*running_.front()))
      host_->await_end(*running_.front(), host_->now() + options_->timeout);
  }
}

void VirtualGpu::finish() {
  const Time start = host_->now();
  await_data([] { return std::string("the end of the rank"); });
  limit_lead(0);
  timeline_->await_kernels([] { return false; });
  host_->advance_to(timeline_->latest_end());
  trace_wait(start, {});
  races_.host_waits_for_all();
}

void VirtualGpu::attach(SimulatedRank& host, int rank) {
  detached_ = false;
  host_ = &host;
  timeline_.emplace(host, events_, options_->overlap_slowdown);
  races_.attach(rank, visible() ? &host.peer_race_check() : nullptr);
  events_.clear();
  spans_.clear();
  traced_bytes_ = 0;
}

void VirtualGpu::detach() {
  detached_ = true;
  host_ = nullptr;
  lost_data_ = false;
  timeline_.reset();
  races_.detach();
  on_events_ = nullptr;
  expected_.clear();
  running_.clear();
}

}  // namespace rankwise::sim

// Implements RaceDetector.

#include "gpu/race_detector.hpp"

#include <fmt/format.h>

#include "rankwise/detail/driver.hpp"
#include "rankwise/detail/operation/access.hpp"
#include "rankwise/detail/operation/signature.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "symmetric/peer_race_check.hpp"

namespace rankwise::sim {
namespace {

bool puts_or_gets_on_gpu(const Operation& call) {
  return (call.kind == CallKind::Put || call.kind == CallKind::Get) &&
         detail::is_virtual(call.internal.window->own.data.device());
}

std::string peer_text(const Operation& call) {
  if (!call.is_transfer()) return "";
  return fmt::format("{} {}", detail::is_outgoing(call.kind) ? "to" : "from",
                     call.group->global_rank(call.peer));
}

std::vector<Access> accesses_of_call(const Operation& call, const std::shared_ptr<Task>& task) {
  std::vector<Access> accesses;
  const auto add = [&](const Tensor& tensor, bool writes, bool one_sided) {
    if (tensor.numel() > 0 && detail::is_virtual(tensor.device()))
      accesses.push_back({task, detail::meta_like(tensor), Region::of(tensor), writes, one_sided});
  };
  for (const detail::Access& access : detail::accesses_of({&call, 1}))
    add(access.tensor, access.writes, /*one_sided=*/false);
  if (puts_or_gets_on_gpu(call)) {
    const detail::WindowMemory theirs{SharedWindow::of(call).data_of(call.peer)};
    add(theirs.part(call), call.kind == CallKind::Put, /*one_sided=*/true);
  }
  return accesses;
}

}  // namespace

bool is_on_virtual_gpu(const Operation& call) {
  return detail::is_virtual(call.device()) || puts_or_gets_on_gpu(call);
}

void RaceDetector::remember(Access access, const VectorClock& clock) {
  if (peers_ != nullptr) peers_->log_access(rank_, access, clock);
  history_.add(std::move(access), clock);
  history_.trim(host_, tasks_);
}

void RaceDetector::check(std::span<const Access> accesses, const VectorClock& clock) const {
  for (const Access& access : accesses) {
    if (const Access* earlier = history_.find_race(access, clock))
      throw race_error(rank_, *earlier, access);
  }
}

void RaceDetector::add_kernel(StreamOrder& stream, Task task, std::vector<Access> accesses) {
  if (accesses.empty()) return;
  task.sequence = tasks_++;
  task.last_wait = stream.last_wait;
  const auto shared = std::make_shared<Task>(std::move(task));
  for (Access& access : accesses) access.task = shared;
  stream.clock.join(host_);
  check(accesses, stream.clock);
  shared->stamp = stream.last = stream.clock.append(chain_ends_, stream.last);
  for (Access& access : accesses) remember(std::move(access), stream.clock);
}

RequestOrder RaceDetector::add_calls(const StreamOrder& stream, std::span<const Operation> calls) {
  const VectorClock before = recorded(stream);
  RequestOrder request{before};
  for (const Operation& call : calls) {
    if (!is_on_virtual_gpu(call)) continue;
    const auto& task = request.tasks.emplace_back(std::make_shared<Task>(
        Task{.sequence = tasks_++,
             .kind = Task::Kind::Call,
             .name = fmt::format("{} #{}", detail::name_of(call.kind), call.number),
             .site = call.site,
             .group = call.group->name,
             .peer = peer_text(call),
             .last_wait = stream.last_wait}));
    std::vector<Access> accesses = accesses_of_call(call, task);
    StreamOrder& own =
        call_streams_[call.is_transfer() ? CallStream(call.group->id, call.kind, call.peer)
                                         : CallStream(call.group->id, CallKind::Barrier, 0)];
    own.clock.join(before);
    check(accesses, own.clock);
    task->stamp = own.last = own.clock.append(chain_ends_, own.last);
    for (Access& access : accesses) remember(std::move(access), own.clock);
    request.clock.join(own.clock);
  }
  return request;
}

void RaceDetector::will_submit(std::shared_ptr<RequestTiming> timing, const RequestOrder& request) {
  if (peers_ != nullptr)
    peers_->log_submit(rank_, std::move(timing), request.tasks.empty() ? host_ : request.clock);
}

void RaceDetector::event_waits(std::shared_ptr<RequestTiming> timing, const RequestOrder& request,
                               const CallSite& site) {
  for (const std::shared_ptr<Task>& task : request.tasks) {
    task->waited = true;
    task->wait_site = site;
  }
  if (peers_ != nullptr) peers_->log_wait(rank_, std::move(timing), request.tasks.front()->stamp);
}

void RaceDetector::host_waits(std::shared_ptr<RequestTiming> timing, const RequestOrder& request) {
  for (const std::shared_ptr<Task>& task : request.tasks) task->waited = true;
  if (peers_ != nullptr) peers_->log_wait(rank_, std::move(timing), std::nullopt);
  host_waits(request.clock);
}

VectorClock RaceDetector::recorded(const StreamOrder& stream) const {
  VectorClock clock = stream.clock;
  clock.join(host_);
  return clock;
}

void RaceDetector::stream_waits(StreamOrder& stream, const VectorClock& clock, const CallSite& site,
                                const std::optional<Recording>& source) const {
  stream.clock.join(clock);
  stream.last_wait = {tasks_, site, source};
}

void RaceDetector::host_waits(const VectorClock& clock) {
  host_.join(clock);
  if (call_streams_.size() < trim_streams_at_) return;
  // This forgets the streams that the host has waited for, as their groups may have been dropped.
  // No order is lost, because all later calls follow what the host has waited for.
  std::erase_if(call_streams_, [&](const auto& entry) { return host_.covers(entry.second.last); });
  trim_streams_at_ = 2 * call_streams_.size() + 32;
}

}  // namespace rankwise::sim

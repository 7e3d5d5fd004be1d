// Implements Rank's groups, and how it submits calls and waits for them. Its other functions are in
// rank_end.cpp, rank_gpu.cpp, rank_trace.cpp and rank_windows.cpp.

#include "rankwise/detail/group/rank.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "backend/request_editor.hpp"
#include "diagnosis/finite_check.hpp"
#include "group/member.hpp"
#include "group/memory_in_flight.hpp"
#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/diagnosis/call_errors.hpp"
#include "rankwise/detail/diagnosis/running_clock.hpp"
#include "rankwise/detail/driver.hpp"
#include "rankwise/detail/group/elastic_member.hpp"
#include "rankwise/detail/group/internal_group.hpp"
#include "rankwise/detail/operation/posted.hpp"

namespace rankwise::detail {
namespace {

[[noreturn, gnu::noinline]] void refuse_call_in_update(int rank) {
  throw UsageError(
      fmt::format("rank {} makes a communication call within the update of a commit, which may run "
                  "after its world has ended\nhint: make the call before the commit",
                  rank),
      {rank});
}

}  // namespace

Rank::Rank(std::unique_ptr<CommunicationPrimitive> primitive, const Config& config, int rank,
           std::shared_ptr<const std::vector<int>> world_ranks,
           const std::shared_ptr<TraceSinks>& sinks)
    : primitive_(std::move(primitive)),
      tracer_(sinks ? std::make_unique<Tracer>(sinks, rank, *primitive_) : nullptr),
      rank_(rank),
      world_ranks_(std::move(world_ranks)),
      timeout_(config.timeout),
      check_finite_(config.check_finite),
      has_real_backend_(config.backend == "tcp" || config.backend == "nccl"),
      simulated_(config.backend == "sim"),
      simulator_(dynamic_cast<Simulator*>(primitive_.get())),
      virtual_gpu_(simulator_ != nullptr ? simulator_->gpu() : Device::cpu()),
      memory_in_flight_(simulated_ ? std::make_shared<MemoryInFlight>() : nullptr),
      training_checks_(simulator_ != nullptr ? simulator_->training_checks() : nullptr),
      placement_(place(config, rank)),
      helper_state_{
          Random(config.seed).keyed("common"), Random(config.seed).keyed("rank").keyed(rank),
          config.mesh,
          simulated_ && !config.sim.play.empty() && config.sim.play.size() < world_ranks_->size()} {
  if (has_virtual_gpus(config)) placement_.device = virtual_gpu_;
  if (config.rank) process_identity_.emplace(identity());
}

Rank& Rank::of(const ProcessGroup& group) { return *member_of(group)->rank(); }

Attachments& attachments_of(const ProcessGroup& group) {
  return Rank::of(group).helper_state().attachments;
}

ProcessGroup Rank::make_world() {
  if (process_identity_) process_identity_->set_rank(weak_from_this());
  if (simulator_ != nullptr && tracer_) {
    simulator_->trace_gpu([weak = weak_from_this()] {
      if (const std::shared_ptr<Rank> rank = weak.lock()) rank->trace_gpu_events();
    });
  }
  ProcessGroup world = group_of(std::make_shared<Member>(
      shared_from_this(), Group{.id = 0, .name = "world", .members = world_ranks_, .rank = rank_}));
  registered_groups_.emplace("world", world);
  return world;
}

ProcessGroup Rank::make_group(std::uint64_t key, std::string name, std::vector<int> members) {
  const auto own = std::ranges::find(members, rank_);
  const auto outside = [&](int rank) { return rank < 0 || rank >= std::ssize(*world_ranks_); };
  if (own == members.end() || std::ranges::any_of(members, outside))
    throw UsageError("a group's members must be ranks of the world, with the caller among them");
  const auto rank = static_cast<int>(own - members.begin());
  return group_of(std::make_shared<Member>(
      shared_from_this(),
      Group{kKeyedGroups | key % kKeyedGroups, std::move(name),
            std::make_shared<const std::vector<int>>(std::move(members)), rank}));
}

void Rank::register_group(std::string name, const ProcessGroup& group) {
  if (!name.empty() && name != "world") registered_groups_.insert_or_assign(std::move(name), group);
}

std::optional<ProcessGroup> Rank::registered_group(std::string_view name) const {
  primitive();
  const auto found = registered_groups_.find(name);
  return found == registered_groups_.end() ? std::nullopt : std::optional(found->second);
}

void Rank::require_running() const {
  if (const std::exception_ptr cause = primitive().failure()) std::rethrow_exception(cause);
}

std::string Rank::why_unusable(const Device& device) const {
  if (is_virtual(device) && device != virtual_gpu_) {
    return fmt::format("its tensors are on {}, which is the GPU of another {}", to_string(device),
                       device.index == rank_ ? "world" : "rank");
  }
  if (device == Device::meta() && !simulated_)
    return "meta tensors have no data, so only the simulator takes them";
  if (!is_cuda(device) || !placement_.bound || device == placement_.gpu) return "";
  return fmt::format("its tensors are on {}, but this rank's GPU is {}", to_string(device),
                     to_string(placement_.gpu.value()));
}

std::shared_ptr<const MemoryInFlight> Rank::memory_in_flight() const { return memory_in_flight_; }

std::vector<Tensor> Rank::outputs_in_flight() const {
  std::vector<Tensor> outputs;
  for (const auto& [id, pending] : unwaited_) {
    for (const Access& access : accesses_of(pending->request->operations())) {
      if (access.writes) outputs.push_back(access.tensor);
    }
  }
  return outputs;
}

void Rank::set_timeout(std::chrono::nanoseconds timeout) {
  // With this bound, no deadline overflows.
  constexpr std::chrono::nanoseconds kLongest = std::chrono::years(100);
  timeout_ = std::clamp(timeout, std::chrono::nanoseconds::zero(), kLongest);
}

bool Rank::updating() const {
  return helper_state_.elastic_member != nullptr && helper_state_.elastic_member->updating;
}

std::shared_ptr<Request> Rank::empty_request() {
  if (updating()) refuse_call_in_update(rank_);
  std::shared_ptr<Request> request = free_requests_.take();
  if (!request) request = RequestEditor::make_empty();
  return request;
}

void Rank::submit(Pending& pending, std::shared_ptr<Request>&& request, bool blocking) {
  const CommunicationPrimitive& backend = primitive();
  // Freeing memory may wait for the GPU, which a host_only call must not do.
  if (!request->operations().front().internal.host_only) {
    if (!handed_over_.empty()) release_handed_over();
    if (!windows_.empty()) release_dropped_windows();
  }
  pending.error = backend.failure();
  if (pending.error) return;
  RequestEditor::restart(*request, blocking);
  // The simulator sends no envelopes. A user's backend may change a copy of an operation, or keep
  // it for longer than the request lives.
  if (has_real_backend_) RequestEditor::add_envelopes(*request);
  try {
    if (simulated_ || check_finite_ || tracer_) {
      pending.error = check_and_submit(request);
    } else {
      primitive_->submit(request);
    }
  } catch (const BackendError& error) {
    pending.error = fail_in_device(*request, error);
  }
  if (!pending.error) pending.request = std::move(request);
}

[[gnu::noinline]] std::exception_ptr Rank::check_and_submit(
    const std::shared_ptr<Request>& request) {
  if (const std::exception_ptr error = check_tensors(request->operations())) {
    primitive_->abort(error);
    return primitive_->failure();
  }
  if (tracer_) Tracer::prepare(RequestEditor::operations(*request));
  const auto time = tracer_ ? primitive_->now() : std::chrono::nanoseconds();
  primitive_->submit(request);
  if (tracer_) tracer_->record_submit(*request, time);
  return nullptr;
}

// The calls have already taken their numbers, so the world cannot go on without them.
[[gnu::noinline]] std::exception_ptr Rank::fail_in_device(const Request& request,
                                                          const BackendError& error) {
  primitive_->abort(
      std::make_exception_ptr(device_error(request.operations().front(), error.what())));
  return primitive_->failure();
}

// The race comes first, because the simulator fills the output of an unfinished call with NaNs.
std::exception_ptr Rank::check_tensors(const std::vector<Operation>& calls) const {
  if (const auto race = simulated_ ? memory_in_flight_->find_conflict(calls) : std::nullopt)
    return std::make_exception_ptr(*race);
  const auto non_finite = check_finite_ ? find_non_finite(calls) : std::nullopt;
  return non_finite ? std::make_exception_ptr(*non_finite) : nullptr;
}

void Rank::call(std::shared_ptr<Request>&& request) {
  Pending pending;
  submit(pending, std::move(request), /*blocking=*/true);
  wait(pending);
  if (!handed_over_.empty()) release_handed_over();
  if (pending.error) std::rethrow_exception(pending.error);
}

CommHandle Rank::start(std::shared_ptr<Request>&& request) {
  std::shared_ptr<Pending> pending = free_pendings_.take();
  if (!pending) pending = std::make_shared<Pending>();
  pending->deadline.reset();
  pending->end.reset();
  pending->kind = request->operations().front().kind;
  pending->captured = request->operations().front().internal.captured;
  pending->site = request->operations().front().site;
  submit(*pending, std::move(request), /*blocking=*/false);
  pending->id = ++handles_;
  pending->waited = !pending->request;
  if (pending->request) unwaited_.emplace(pending->id, pending);
  if (pending->request && simulated_) memory_in_flight_->add(*pending->request);
  return {shared_from_this(), std::move(pending)};
}

void Rank::wait(Pending& pending) {
  if (!pending.request) return;
  const CommunicationPrimitive& backend = primitive();
  // Reading the clock takes long beside a small call that has finished already.
  const bool needs_no_time = has_real_backend_ && !tracer_ && pending.request->finished();
  const auto start = needs_no_time ? std::chrono::nanoseconds() : backend.now();
  wait_until(pending, start, needs_no_time ? std::chrono::nanoseconds::max() : start + timeout_);
}

// This runs on the caller's thread, because destroying a tensor may run the program's own deleter.
[[gnu::noinline]] void Rank::release_handed_over() {
  while (!handed_over_.empty()) {
    const std::shared_ptr<Pending> oldest = handed_over_.begin()->second;
    primitive_->poll(*oldest->request, std::chrono::nanoseconds::max());
    if (!oldest->request->finished()) return;
    wait(*oldest);
  }
}

void Rank::wait_until(Pending& pending, std::chrono::nanoseconds start,
                      std::chrono::nanoseconds deadline) {
  primitive_->wait(*pending.request, deadline);
  const Request& request = *pending.request;
  if (request.error_) {
    primitive_->abort(request.error_);
    pending.error = primitive_->failure();
  }
  if (tracer_) trace_wait(pending, start);
  if (involves_others(request)) ++finished_calls_;
  if (!request.blocking()) return retire_handle(pending);
  RequestEditor::retire(free_requests_, pending.request);
}

[[gnu::noinline]] void Rank::retire_handle(Pending& pending) {
  if (simulated_) memory_in_flight_->remove(*pending.request);
  RequestEditor::retire(free_requests_, pending.request);
  pending.waited.store(!pending.end, std::memory_order_release);
  auto entry = unwaited_.extract(pending.id);
  if (!entry) entry = handed_over_.extract(pending.id);
  free_pendings_.give_back(std::move(entry.mapped()));
}

// The deadline starts anew whenever another call finishes. So a program may test a receive for a
// stop message for days, as long as its other calls make progress.
std::chrono::nanoseconds Rank::poll_deadline(Pending& pending) const {
  const std::chrono::nanoseconds now = primitive().now();
  const auto suspended =
      has_real_backend_ ? RunningClock::time_suspended() : std::chrono::nanoseconds();
  if (!pending.deadline || pending.finished_calls != finished_calls_) {
    pending.deadline = now + timeout_;
    pending.finished_calls = finished_calls_;
  } else {
    *pending.deadline += suspended - pending.time_suspended;
  }
  pending.time_suspended = suspended;
  return *pending.deadline;
}

void Rank::poll(Pending& pending) {
  if (pending.end && pending.end->done()) return wait_for_end(pending, pending.site);
  if (!pending.request) return;
  const std::chrono::nanoseconds deadline = poll_deadline(pending);
  const bool takes_time = tracer_ && simulated_;
  const auto start = takes_time ? primitive_->now() : std::chrono::nanoseconds();
  primitive_->poll(*pending.request, deadline);
  const std::chrono::nanoseconds end = primitive_->now();
  if (takes_time) tracer_->record_wait(*pending.request, start, end);
  if (pending.request->finished() || end >= deadline) wait_until(pending, end, deadline);
}

std::chrono::nanoseconds Rank::now() const {
  return !primitive_ && updating() ? closed_at_ : primitive().now();
}

void Rank::elapse(std::chrono::nanoseconds duration) {
  if (!primitive_ && updating()) return;
  const RankLock::Guard guard(lock_, {.function = "elapse"});
  if (!tracer_ || !simulated_) return primitive().elapse(duration);
  const std::chrono::nanoseconds start = primitive_->now();
  primitive_->elapse(duration);
  tracer_->record_interval(TraceEvent::Kind::Compute, "compute", start, primitive_->now());
  check_tracer_error();
}

// Polling is the only way to yield to the simulator without a call. So this polls a request that
// was never submitted.
void Rank::let_others_run() {
  const auto alone = std::make_shared<const std::vector<int>>(1, rank_);
  Request nothing({{.group = std::make_shared<const Group>(Group{.members = alone})}}, false);
  const std::chrono::nanoseconds deadline = primitive().now() + timeout_;
  primitive_->poll(nothing, deadline);
  nothing.complete();
  primitive_->wait(nothing, deadline);
  require_running();
}

}  // namespace rankwise::detail

// Implements SimulatedRank.

#include "scheduler/simulated_rank.hpp"

#include <fmt/format.h>

#include "rankwise/detail/diagnosis/call_errors.hpp"

namespace rankwise::sim {
namespace {

/// The result need not own the request, because the wait for that removes it from all polls.
SimulatedRank::Subject subject_of(const Request& request) {
  return {SimulatedRank::Subject(), &request};
}

}  // namespace

SimulatedRank::SimulatedRank(std::shared_ptr<World> world, int rank, Jitter jitter)
    : world_(std::move(world)), rank_(rank), state_(world_->rank_state(rank)), jitter_(jitter) {}

void SimulatedRank::submit(std::shared_ptr<Request> request) {
  if (detail::involves_others(*request)) reset_polling();
  if (!world_->in_callback()) apply_faults(*request);
  world_->submit(rank_, std::move(request), std::exchange(next_, nullptr));
}

void SimulatedRank::abort(std::exception_ptr cause) {
  state_.cause = std::move(cause);
  world_->park(rank_, ParkReason::Abort);
}

void SimulatedRank::wait(const Request& request, Time deadline) {
  stop_polling(request);
  if (!request.finished()) await(ParkReason::Wait, &request, nullptr, deadline);
}

void SimulatedRank::hold(RequestTiming& timing, Time deadline,
                         std::function<std::string()> held_back) {
  stop_polling(*timing.request);
  if (timing.request->finished()) return;
  state_.held_back = std::move(held_back);
  await(ParkReason::Hold, timing.request.get(), &timing, deadline);
  state_.held_back = nullptr;
}

void SimulatedRank::await_end(RequestTiming& timing, Time deadline) {
  stop_polling(*timing.request);
  if (!timing.end) await(ParkReason::Wait, timing.request.get(), &timing, deadline);
  advance_to(timing.end.value());
}

void SimulatedRank::await_kernels(std::function<bool()> done) {
  const Time start = state_.clock;
  state_.kernels_done = std::move(done);
  await(ParkReason::Kernels, nullptr, nullptr, kNever);
  state_.kernels_done = nullptr;
  if (state_.clock > start) reset_polling();
}

void SimulatedRank::advance_to(Time time) {
  if (time <= state_.clock || failure()) return;
  reset_polling();
  if (time >= state_.faults->crash_time()) return sleep_until(state_.faults->crash_time());
  state_.clock = time;
  sleep_while_stalled();
}

void SimulatedRank::poll(const Request& request, Time deadline) {
  if (!request.finished()) poll_for(subject_of(request), &request, deadline);
}

void SimulatedRank::poll_end(const std::shared_ptr<RequestTiming>& timing, Time deadline) {
  if (timing->end) return poll_time(timing, *timing->end);
  poll_for(subject_of(*timing->request), timing->request.get(), deadline);
}

void SimulatedRank::poll_time(Subject subject, Time time) {
  if (time <= state_.clock) return;
  if (!state_.alarm || *state_.alarm <= state_.clock || time < *state_.alarm) state_.alarm = time;
  poll_for(std::move(subject), nullptr, kNever);
}

// A test costs no virtual time. But a rank that tests the same thing twice, with nothing else in
// between, is in a polling loop. That loop would never end unless the clock moved, so the rank
// parks as idle.
void SimulatedRank::poll_for(Subject subject, const Request* request, Time deadline) {
  const bool repeated = polled_this_pass_.contains(subject);
  if (repeated) polled_this_pass_.clear();
  polled_this_pass_.insert(std::move(subject));
  if (request != nullptr) state_.polled.insert(request);
  if (state_.alarm && *state_.alarm <= state_.clock) state_.alarm.reset();
  if (state_.polls_before_parking > 0) {
    if (repeated) --state_.polls_before_parking;
  } else if (repeated) {
    await(ParkReason::Idle, request, nullptr, deadline);
  } else if (request != nullptr) {
    sleep_until(state_.clock);
  }
}

// A kernel between two polls counts as progress, but only kMaxIdlePolls times. After that, a loop
// that queues kernels until something is done counts as a polling loop too.
void SimulatedRank::note_kernel() {
  state_.mirrors.note_kernel();
  if (polled_this_pass_.empty() || kernels_between_polls_ >= detail::kMaxIdlePolls) return;
  ++kernels_between_polls_;
  polled_this_pass_.clear();
}

bool SimulatedRank::probe(int peer, std::uint64_t channel) {
  return world_->has_send({channel, peer, rank_});
}

void SimulatedRank::elapse(Time duration) {
  if (duration > kEndOfTime - state_.clock) {
    throw UsageError("elapse: the virtual clock ends at 100 years");
  }
  if (duration == Time::zero()) return;
  reset_polling();
  const Time end =
      failure() ? state_.clock + duration : compute_end(state_.clock, jittered(duration));
  if (failure() || end < state_.faults->crash_time()) {
    state_.clock = end;
    return;
  }
  // The rank crashes during this compute, or stalls for ever, so the caller must not go on.
  sleep_until(state_.faults->crash_time());
  std::rethrow_exception(failure());
}

void SimulatedRank::apply_faults(const Request& request) {
  for (const Operation& call : request.operations()) {
    if (!state_.faults->record_call(call, state_.clock)) continue;
    state_.cause = std::make_exception_ptr(
        crash_error(rank_, fmt::format("its call {}, {}", state_.faults->calls(),
                                       detail::describe(detail::signature_of(call)))));
    return world_->park(rank_, ParkReason::Crash);
  }
  sleep_while_stalled();
}

void SimulatedRank::stop_polling(const Request& request) {
  if (detail::involves_others(request)) reset_polling();
  polled_this_pass_.erase(subject_of(request));
  state_.polled.erase(&request);
}

void SimulatedRank::await(ParkReason reason, const Request* request, RequestTiming* timing,
                          Time deadline) {
  state_.awaited = request;
  state_.awaited_timing = timing;
  if (deadline != kNever) deadline += std::max(state_.held_until - state_.clock, Time::zero());
  state_.deadline = state_.faults->resume_time(std::max(deadline, state_.clock));
  world_->park(rank_, reason);
  sleep_while_stalled();
}

void SimulatedRank::sleep_while_stalled() {
  if (const Time resume = state_.faults->resume_time(state_.clock); resume > state_.clock)
    sleep_until(resume);
}

void SimulatedRank::sleep_until(Time time) {
  state_.deadline = time;
  world_->park(rank_, ParkReason::Sleep);
}

void SimulatedRank::reset_polling() {
  polled_this_pass_.clear();
  state_.polled.clear();
  state_.alarm.reset();
  state_.idle_polls = state_.polls_before_parking = kernels_between_polls_ = 0;
}

}  // namespace rankwise::sim

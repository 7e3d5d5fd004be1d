// One rank's side of the scheduler. A SimulatedRank runs on its rank's thread. It records the
// rank's calls and compute in the RankState, and parks in the World whenever it needs the
// scheduler.

#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>

#include "scheduler/world.hpp"

namespace rankwise::sim {

/// Every function that parks also returns when the world fails.
class SimulatedRank final : public CommunicationPrimitive {
 public:
  /// The request or the event that a poll asks about. Its address identifies it, and the pointer
  /// keeps that address from being reused.
  using Subject = std::shared_ptr<const void>;

  SimulatedRank(std::shared_ptr<World> world, int rank, Jitter jitter);

  void submit(std::shared_ptr<Request> request) override;
  void abort(std::exception_ptr cause) override;
  std::exception_ptr failure() const override { return world_->failure(); }
  void close() override { world_->park(rank_, ParkReason::Finish); }
  void wait(const Request& request, Time deadline) override;
  void poll(const Request& request, Time deadline) override;
  bool probe(int peer, std::uint64_t channel) override;
  Time now() const override { return state_.clock; }
  void elapse(Time duration) override;

  const std::shared_ptr<detail::TrainingChecks>& training_checks() const {
    return world_->training_checks();
  }

  bool preempted() const { return state_.faults->preempted(state_.clock); }

  // The rest serves the rank's virtual GPU.

  /// Gives the next submit() its timing. The decorators in between replace a request by a copy, so
  /// the timing cannot be looked up by the request.
  void time_next_request(std::shared_ptr<RequestTiming> timing) { next_ = std::move(timing); }
  void set_ready(RequestTiming& timing, Time time) { world_->set_ready(timing, time); }
  PeerRaceCheck& peer_race_check() { return world_->peer_race_check(); }

  /// Lets the scheduler end the GPU's kernels while has_gpu_calls() holds.
  void attach(RunningKernels& kernels) { state_.kernels = &kernels; }
  /// Returns whether a call that follows one of the GPU's streams has yet to end.
  bool has_gpu_calls() const { return state_.gpu_calls > 0; }
  /// Parks until the scheduler finds that `done` holds, and moves the clock to that time.
  void await_kernels(std::function<bool()> done);
  /// Parks until the scheduler has reached the rank's clock.
  void await_scheduler() { sleep_until(state_.clock); }

  /// Parks until the request's data has moved, without moving the clock. `held_back` may be empty.
  void hold(RequestTiming& timing, Time deadline, std::function<std::string()> held_back);
  /// Parks until the request has ended, and moves the clock to its end.
  void await_end(RequestTiming& timing, Time deadline);
  /// Moves the clock forward to `time`. If the rank crashes before that, the world fails.
  void advance_to(Time time);

  /// These two work as poll() does. The first polls for the end of a request, and the second for
  /// the `time` at which its `subject` ends.
  void poll_end(const std::shared_ptr<RequestTiming>& timing, Time deadline);
  void poll_time(Subject subject, Time time);
  /// Notes that the rank has queued a kernel, so that its next poll begins no polling loop.
  void note_kernel();

  const Faults& faults() const { return *state_.faults; }
  Work jittered(Work work) { return jitter_(work); }
  /// Returns when compute that begins at `start` ends, given the rank's faults and `slowdowns`.
  Time compute_end(Time start, Work work, std::vector<Slowdown> slowdowns = {}) const {
    return state_.faults->compute_end(start, work, std::move(slowdowns));
  }

 private:
  /// Starts the faults that are due at the request's calls. Parks if the rank crashes or stalls.
  void apply_faults(const Request& request);
  /// `request` is null if the `subject` of the poll is a time.
  void poll_for(Subject subject, const Request* request, Time deadline);
  /// Notes that the rank is about to block on the request.
  void stop_polling(const Request& request);
  /// Parks until the scheduler wakes the rank. A deadline that falls within a stall of this rank is
  /// moved to the end of the stall.
  void await(ParkReason reason, const Request* request, RequestTiming* timing, Time deadline);
  void sleep_while_stalled();
  void sleep_until(Time time);
  /// Notes that the rank did something other than poll, so it is not in a polling loop.
  void reset_polling();

  std::shared_ptr<World> world_;
  int rank_;
  RankState& state_;
  Jitter jitter_;
  std::shared_ptr<RequestTiming> next_;
  // What was tested in the current pass of a polling loop.
  std::set<Subject> polled_this_pass_;
  // How often a kernel has come between two polls, since the rank last did anything else.
  int kernels_between_polls_ = 0;
};

}  // namespace rankwise::sim

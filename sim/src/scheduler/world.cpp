// The core of the scheduler: how ranks park and wake, and how events are processed. The other
// functions of World are in flows.cpp, kernel_ends.cpp, signal_waits.cpp and hang_detection.cpp.

#include "scheduler/world.hpp"

#include <algorithm>
#include <numeric>

#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/operation/simulator.hpp"
#include "rankwise/detail/util/units.hpp"

namespace rankwise::sim {
namespace {

Cluster cluster_of(const Config::Sim& sim) {
  Cluster cluster = sim.cluster;
  cluster.ranks_per_node = detail::ranks_per_node(sim);
  return cluster;
}

/// A config with `elastic` may have faults of newcomers, which a world of run() never has.
WorldStart plain_start(const Config& config) {
  std::vector<int> ids(config.world_size.value_or(1));
  std::iota(ids.begin(), ids.end(), 0);
  std::vector<Fault> faults = config.sim.faults;
  std::erase_if(faults, [&](const Fault& fault) { return fault.rank >= std::ssize(ids); });
  return {Time::zero(), std::move(ids), FaultTable(faults)};
}

}  // namespace

World::World(const Config& config) : World(config, plain_start(config)) {}

World::World(const Config& config, WorldStart start)
    : config_(config.sim),
      seed_(config.seed),
      jitter_(config.sim.jitter, config.seed, /*stream=*/-1),
      played_(config),
      generation_timeout_(config.generation ? std::optional(config.timeout) : std::nullopt),
      ids_(std::move(start.ids)),
      faults_(std::move(start.faults)),
      running_(played_.count()),
      now_(start.time),
      training_checks_(std::make_shared<detail::TrainingChecks>(config)),
      traffic_(cluster_of(config.sim), played_, detail::has_virtual_gpus(config)),
      ready_(played_.list()) {
  for (const int rank : ready_) {
    rank_states_[rank].clock = now_;
    rank_states_[rank].faults = &faults_.of(ids_[rank]);
    const Time time = rank_states_[rank].faults->crash_time();
    if (time == kNever) continue;
    const detail::MembershipChange lost = crash_error(rank, detail::format_duration(time));
    events_.emplace(crash_key(rank), Failure{std::make_exception_ptr(lost), /*crash=*/true});
    ++pending_crashes_;
  }
  // A world of one rank needs no watchdog, because no other rank can wait for it.
  if (played_.count() == 1) return;
  watchdog_.emplace([this](const auto& sleep) {
    run_watchdog(
        sleep, config_.stuck_after, [this] { return read_progress(); },
        [this](std::chrono::nanoseconds waited) { report_stuck_ranks(waited); });
  });
}

void World::submit(int rank, std::shared_ptr<Request> request,
                   std::shared_ptr<RequestTiming> timing) {
  if (timing) timing->request = request;
  for (const Operation& call : request->operations()) training_checks_->count_call(rank, call);
  if (failure_) {
    if (timing) end_request(*timing, rank_states_[rank].clock, /*failed=*/true);
    return detail::complete_all(*request, failure_);
  }
  RankState& state = rank_states_[rank];
  if (timing && timing->follows_gpu) state.gpu_calls += request->operations().size();
  Submission submission{scheduling_ ? now_ : state.clock, std::move(request), std::move(timing)};
  if (!played_.all()) submission.of_absent = calls_of_absent(rank, submission);
  if (scheduling_) return add_calls(rank, submission);
  state.outbox.push_back(std::move(submission));
}

std::vector<PostedCall> World::calls_of_absent(int rank, const Submission& submission) {
  std::vector<PostedCall> calls;
  for (const Operation& call : submission.request->operations()) {
    if (call.kind != CallKind::Send && call.kind != CallKind::Recv) continue;
    const PostedCall posted{{submission.request, &call}, submission.time, submission.timing};
    std::ranges::move(rank_states_[rank].mirrors.add(posted, played_), std::back_inserter(calls));
  }
  return calls;
}

void World::park(int rank, ParkReason reason) {
  if (failure_ && reason != ParkReason::Finish) return;
  std::vector<int> woken;
  {
    const std::scoped_lock lock(mutex_);
    rank_states_[rank].running = false;
    rank_states_[rank].park_reason = reason;
    ++(reason == ParkReason::Sleep || reason == ParkReason::Idle ? progress_.polls
                                                                 : progress_.steps);
    if (reason == ParkReason::Finish) finished_.push_back(rank);
    if (--running_ == 0) woken = failure_ ? finished_ : schedule();
  }
  for (const int other : woken) rank_states_[other].wakeup.release();
  rank_states_[rank].wakeup.acquire();
}

std::vector<int> World::schedule() {
  scheduling_ = true;
  const std::vector<int> ran = std::exchange(ready_, {});
  for (const int rank : ran) collect_events(rank);
  try {
    check_writes_of(ran);
    training_checks_->run(/*finished=*/all_finished());
    try_signal_waits(waiting_on(SharedWindow::Signaller::HostKernels));
    while (ready_.empty()) {
      if (events_.size() == pending_crashes_) {
        handle_no_events_left();
      } else {
        process_next_instant();
      }
    }
  } catch (...) {
    const std::exception_ptr cause = std::current_exception();
    fail(generation_timeout_ ? end_generation(cause) : detail::loss_as_peer_error(cause));
  }
  scheduling_ = false;
  wakes_ += ready_.size();
  running_ = ready_.size();
  return ready_;
}

// A rank that failed may have written anything while it unwound, and its own error says more.
void World::check_writes_of(const std::vector<int>& ranks) {
  for (const int rank : ranks) {
    if (rank_states_[rank].park_reason == ParkReason::Abort) {
      peer_race_check_.stop();
    } else {
      owner_write_check_.rank_ran(rank);
    }
    peer_race_check_.rank_ran(rank);
  }
  peer_race_check_.free_dropped_windows();
}

void World::collect_events(int rank) {
  RankState& state = rank_states_[rank];
  for (const Submission& submission : state.outbox) add_calls(rank, submission);
  state.outbox.clear();
  schedule_kernel_end(rank);
  switch (state.park_reason) {
    case ParkReason::Idle:
      idle_.insert(rank);
      if (state.alarm) add_event(*state.alarm, rank, Alarm());
      deadlines_.emplace(state.deadline, rank);
      return;
    case ParkReason::Hold:
      traffic_.expect_late_calls();
      if (!state.awaited_timing->completes_early) add_event(state.clock, rank, BeginHold());
      [[fallthrough]];
    case ParkReason::Wait:
      deadlines_.emplace(state.deadline, rank);
      return;
    case ParkReason::Sleep:
      add_event(state.deadline, rank, Wake());
      return;
    case ParkReason::Abort:
    case ParkReason::Crash:
      add_event(state.clock, rank, Failure{state.cause, state.park_reason == ParkReason::Crash});
      return;
    case ParkReason::Finish:
      if (state.faults->crash_time() != kNever) --pending_crashes_;
      if (state.faults->crash_time() > state.clock) events_.erase(crash_key(rank));
      return;
    case ParkReason::Kernels:
    case ParkReason::None:
      return;
  }
}

World::EventKey World::add_event(Time time, int rank, Event event) {
  return events_.emplace(EventKey(time, rank, ++events_added_), std::move(event)).first->first;
}

void World::add_calls(int rank, const Submission& submission) {
  const auto& [time, request, timing, of_absent] = submission;
  for (const Operation& call : request->operations())
    add_event(time, rank, PostedCall{{request, &call}, time, timing});
  for (const PostedCall& posted : of_absent) add_event(time, rank, posted);
}

// The sequence number 0 puts the crash before everything else that the rank does at that time.
World::EventKey World::crash_key(int rank) const {
  return {rank_states_[rank].faults->crash_time(), rank, 0};
}

void World::process_next_instant() {
  const Time next = std::get<Time>(events_.begin()->first);
  if (next > now_) {
    if (!may_advance_to(next)) return;
    now_ = next;
    while (!idle_.empty()) {
      rank_states_[*idle_.begin()].idle_polls = 0;
      make_ready(*idle_.begin());
    }
  }
  now_ = next;
  while (!events_.empty() && std::get<Time>(events_.begin()->first) == now_) process_first_event();
  update_contention();
}

// If anything here throws, fail() must find every unfinished call. So each such call stays in the
// matcher, in the traffic, among the waits for signals, or among the events.
void World::process_first_event() {
  const int rank = std::get<int>(events_.begin()->first);
  Event event = std::move(events_.extract(events_.begin()).mapped());
  if (auto* posted = std::get_if<PostedCall>(&event)) {
    post(std::move(*posted));
  } else if (auto* const* flow = std::get_if<Flow*>(&event)) {
    end_phase(**flow);
  } else if (const auto* failure = std::get_if<Failure>(&event)) {
    if (failure->crash) report_crash(rank, now_);
    std::rethrow_exception(failure->cause);
  } else if (std::holds_alternative<BeginHold>(event)) {
    begin_hold(rank);
  } else if (std::holds_alternative<KernelEnd>(event)) {
    rank_states_[rank].kernels->end_kernels(now_);
    schedule_kernel_end(rank);
  } else if (std::holds_alternative<Wake>(event) || idle_.contains(rank)) {
    make_ready(rank);
  }
}

void World::make_ready(int rank) {
  RankState& state = rank_states_[rank];
  if (state.park_reason == ParkReason::None) return;
  deadlines_.erase({state.deadline, rank});
  idle_.erase(rank);
  state.running = state.park_reason != ParkReason::Finish;
  if (state.park_reason != ParkReason::Hold || failure_) state.clock = std::max(state.clock, now_);
  if (state.park_reason == ParkReason::Hold) state.held_until = std::max(state.held_until, now_);
  state.park_reason = ParkReason::None;
  ready_.push_back(rank);
}

void World::report_crash(int rank, Time time) {
  const detail::CallbackScope scope("on_crash");
  if (rank_states_[rank].faults->take_crash(time) && config_.on_crash) config_.on_crash(ids_[rank]);
}

std::exception_ptr World::end_generation(const std::exception_ptr& cause) {
  try {
    for (const int rank : played_.list())
      report_crash(rank, std::max(now_, rank_states_[rank].clock));
  } catch (...) {
    return std::current_exception();
  }
  return detail::timeout_as_loss(cause);
}

void World::fail(std::exception_ptr cause) {
  failure_ = std::move(cause);
  std::vector<PostedCall> calls = matcher_.calls();
  matcher_ = Matcher(played_);
  for (const auto& [rank, posted] : std::exchange(signal_waits_, {})) calls.push_back(posted);
  for (const auto& [key, event] : std::exchange(events_, {})) {
    if (const auto* posted = std::get_if<PostedCall>(&event)) calls.push_back(*posted);
  }
  for (const auto& [id, flow] : traffic_.flows())
    calls.insert(calls.end(), flow.match.begin(), flow.match.end());
  traffic_ = Traffic(Cluster(), played_, /*has_gpus=*/false);
  for (PostedCall& posted : calls) end_call(posted, failure_);
  for (const int rank : played_.list()) {
    if (RunningKernels* kernels = rank_states_[rank].kernels) kernels->end_kernels(kNever);
  }
  // Finished ranks stay parked until all have finished, so that no rank frees the world while
  // another still uses it.
  for (const int rank : played_.list()) {
    if (rank_states_[rank].park_reason != ParkReason::Finish || all_finished()) make_ready(rank);
  }
}

}  // namespace rankwise::sim

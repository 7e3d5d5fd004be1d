// The part of the scheduler that handles ranks that cannot go on. It declares deadlocks and
// timeouts, by passing a report of each rank to the analysis in hang_analysis.hpp. It also has the
// watchdog's callbacks, which name the ranks that never park.

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <ranges>

#include "rankwise/detail/diagnosis/call_errors.hpp"
#include "scheduler/world.hpp"

namespace rankwise::sim {
namespace {

/// Some ranks may be deadlocked while others keep the clock going, so the scheduler checks for a
/// deadlock periodically. A check costs about as much as waking every rank once. It is therefore
/// made only after this many wakes, plus 16 for each rank.
constexpr std::uint64_t kWakesBetweenChecks = 10'000;

bool is_part_of(const PostedCall& posted, const Request* request) {
  if (posted.call->internal.part_of == nullptr) return posted.request.get() == request;
  return std::ranges::any_of(request->operations(), [&](const Operation& call) {
    return &call == posted.call->internal.part_of;
  });
}

bool is_awaited(const PostedCall& posted, const RankState& state) {
  return (state.awaited != nullptr && is_part_of(posted, state.awaited)) ||
         (state.park_reason == ParkReason::Idle && state.polled.contains(posted.request.get()));
}

}  // namespace

void World::throw_deadlock(const DeadlockError& error) const {
  constexpr std::size_t kMostNotes = 4;
  std::map<std::string, std::vector<int>> held;
  for (const int rank : error.ranks()) {
    const RankState& state = rank_states_[rank];
    if (state.park_reason == ParkReason::Hold && state.held_back)
      held[state.held_back()].push_back(rank);
  }
  if (held.empty()) throw DeadlockError(error);
  std::string text = error.what();
  // The hint below replaces the last one, which is about the host's waits.
  text.resize(std::min(text.size(), text.rfind("\nhint: ")));
  for (const auto& [what, ranks] : held | std::views::take(kMostNotes))
    text += fmt::format("\nnote: on {}, {}", detail::name_ranks(ranks), what);
  text +=
      "\nhint: a stream's wait may block the host until the call's partners have made it, so "
      "this would hang on TCP and NCCL too; make the calls that they need before that wait";
  throw DeadlockError(text, error.ranks());
}

void World::throw_any_deadlock(ReportPurpose purpose) const {
  const detail::Reports all = reports(purpose);
  require_mirrors(all, played_);
  if (const std::optional<DeadlockError> error = detail::find_deadlock(all)) throw_deadlock(*error);
}

bool World::may_advance_to(Time next) {
  if (wakes_ - wakes_at_last_check_ > kWakesBetweenChecks + 16 * played_.list().size()) {
    wakes_at_last_check_ = wakes_;
    throw_any_deadlock(ReportPurpose::PeriodicCheck);
  }
  const Time deadline = deadlines_.empty() ? kNever : deadlines_.begin()->first;
  if (next <= deadline && next != kNever) return true;
  if (wake_pollers() || await_gpu_signals()) return false;
  time_out();
}

void World::handle_no_events_left() {
  if (all_finished()) {
    for (const int rank : finished_) make_ready(rank);
    return;
  }
  if (wake_pollers() || await_gpu_signals()) return;
  detail::Reports all = reports(ReportPurpose::NoEventsLeft);
  // Under with_collectives(), a rank may wait for a request that never reached the simulator. All
  // of that rank's calls then count as awaited.
  for (auto& [rank, report] : all) {
    if (std::ranges::any_of(report.calls, &detail::OpenCall::awaited)) continue;
    for (detail::OpenCall& open : report.calls) open.awaited = true;
  }
  require_mirrors(all, played_);
  throw_deadlock(detail::find_deadlock(all).value());
}

// Each wake lets a rank poll an eighth more often than it has so far. The ranks' counts thus stay
// within an eighth of each other, and a rank parks only about 70 times on its way to the limit.
bool World::wake_pollers() {
  for (const int rank : std::set(idle_)) {
    RankState& state = rank_states_[rank];
    if (state.idle_polls + 1 >= detail::kMaxIdlePolls) continue;
    state.polls_before_parking =
        std::min(state.idle_polls / 8, detail::kMaxIdlePolls - state.idle_polls - 2);
    state.idle_polls += 1 + state.polls_before_parking;
    make_ready(rank);
  }
  return !ready_.empty();
}

void World::time_out() {
  throw_any_deadlock(ReportPurpose::CheckBeforeTimeout);
  if (!deadlines_.empty() && deadlines_.begin()->first != kNever) {
    const auto [deadline, rank] = *deadlines_.begin();
    now_ = deadline;
    const TimeoutError error =
        detail::timeout_error(*rank_states_[rank].awaited, reports(ReportPurpose::Timeout));
    std::string note;
    for (const int blamed : error.ranks()) {
      if (note.empty()) note = faults_.timeout_note(ids_[blamed], now_);
    }
    throw TimeoutError(error.what() + note, error.ranks());
  }
  // No deadline is left, so every rank that has not finished is stalled for ever.
  detail::Reports stalled = reports(ReportPurpose::Timeout);
  std::erase_if(stalled, [](const auto& entry) { return entry.second.finished; });
  if (generation_timeout_) now_ += *generation_timeout_;
  throw detail::unfinished_error(stalled);
}

bool World::is_waiting(int rank, ReportPurpose purpose) const {
  const RankState& state = rank_states_[rank];
  if (purpose == ReportPurpose::Timeout &&
      (state.clock > now_ || state.faults->resume_time(now_) > now_))
    return false;
  if (state.park_reason != ParkReason::Idle || purpose == ReportPurpose::PeriodicCheck)
    return state.park_reason == ParkReason::Wait || state.park_reason == ParkReason::Hold;
  return purpose != ReportPurpose::CheckBeforeTimeout || state.polled.size() == 1;
}

detail::Reports World::reports(ReportPurpose purpose) const {
  detail::Reports reports;
  std::set<int> waiting;
  for (const int rank : played_.list()) {
    const RankState& state = rank_states_[rank];
    if (is_waiting(rank, purpose)) waiting.insert(rank);
    reports[rank] = {.finished = state.park_reason == ParkReason::Finish,
                     .polls = state.park_reason == ParkReason::Idle && waiting.contains(rank),
                     .last_call = state.last_call};
  }
  // A rank that has run ahead of the clock does not count as waiting, because some of its calls
  // have not reached the matcher yet.
  for (const auto& [key, event] : events_) {
    if (const auto* posted = std::get_if<PostedCall>(&event)) waiting.erase(posted->rank());
  }

  const auto add = [&](const PostedCall& posted) -> detail::OpenCall& {
    Operation call = *posted.call;
    // A part of a collective is matched as a plain transfer, so it is reported as one.
    call.internal.part_of = nullptr;
    const int rank = posted.rank();
    detail::OpenCall& open = reports[rank].calls.emplace_back(
        detail::open_call(call, waiting.contains(rank) && is_awaited(posted, rank_states_[rank])));
    open.members = matcher_.played_members(*call.group);
    open.blocking = posted.request->blocking();
    return open;
  };
  for (const PostedCall& posted : matcher_.calls()) add(posted);
  for (const auto& [rank, posted] : signal_waits_) {
    const auto signaller = SharedWindow::of(*posted.call).signaller(*posted.call);
    if (purpose != ReportPurpose::PeriodicCheck || signaller != SharedWindow::Signaller::GpuKernels)
      add(posted);
  }
  for (const auto& [id, flow] : traffic_.flows()) {
    // An elastic job drops the members that are blamed, so there only the worst fault counts.
    std::vector<int> blamed = faults_.blamed(ids_of(flow.match), ids_, now_,
                                             /*only_worst=*/generation_timeout_.has_value());
    for (int& rank : blamed) rank = static_cast<int>(std::ranges::find(ids_, rank) - ids_.begin());
    for (const PostedCall& member : flow.match) {
      if (member.origin == Origin::Program) add(member).held_by = blamed;
    }
  }
  return reports;
}

std::uint64_t World::read_progress() {
  const std::scoped_lock lock(mutex_);
  progress_.polling = std::exchange(progress_.polls, 0) > played_.list().size();
  return progress_.steps;
}

void World::report_stuck_ranks(std::chrono::nanoseconds waited) {
  const std::scoped_lock lock(mutex_);
  detail::Reports stuck;
  for (const int rank : played_.list()) {
    const RankState& state = rank_states_[rank];
    const bool polls =
        state.park_reason == ParkReason::Sleep || state.park_reason == ParkReason::Idle;
    if (state.running || (progress_.polling && polls)) {
      stuck[rank] = {.polls = progress_.polling, .last_call = state.last_call};
    }
  }
  if (!stuck.empty()) std::fputs(detail::stuck_notice(stuck, waited).c_str(), stderr);
}

}  // namespace rankwise::sim

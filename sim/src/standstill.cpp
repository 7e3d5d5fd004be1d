// What the scheduler does when ranks cannot go on: deadlocks, timeouts, and ranks that never park.

#include <algorithm>
#include <cstdio>

#include "world.hpp"

namespace rankwise::sim {
namespace {

constexpr int kMaxVainPolls = 10'000;

/// Some ranks may be in a deadlock while others keep the clock going. A search for it costs about
/// as much as waking every rank once, so it is made only after this many wakes, and 16 a rank.
constexpr std::uint64_t kWakesBetweenSearches = 10'000;

bool is_awaited(const Posted& posted, const Request& awaited) {
  if (posted.call->part_of == nullptr) return posted.request.get() == &awaited;
  return std::ranges::any_of(awaited.operations(),
                             [&](const Operation& call) { return &call == posted.call->part_of; });
}

void throw_any_deadlock(const detail::Reports& reports) {
  if (std::optional<DeadlockError> error = detail::find_deadlock(reports)) throw std::move(*error);
}

}  // namespace

// All events up to now are played. False if ranks were woken instead.
bool World::may_advance_to(Time next) {
  if (wakes_ - wakes_at_search_ > kWakesBetweenSearches + 16 * seats_.size()) {
    wakes_at_search_ = wakes_;
    throw_any_deadlock(reports(/*pollers_wait=*/false));
  }
  const Time deadline = deadlines_.empty() ? kNever : deadlines_.begin()->first;
  if (next <= deadline && next != kNever) return true;
  if (wake_pollers()) return false;
  time_out();
}

// No event is left.
void World::handle_standstill() {
  if (finished_.size() == seats_.size()) {
    for (const int rank : finished_) make_ready(rank);
    return;
  }
  if (wake_pollers()) return;
  detail::Reports all = reports(/*pollers_wait=*/true);
  // Under with_collectives(), a rank may await a request that never reached the simulator.
  for (auto& [rank, report] : all) {
    if (std::ranges::any_of(report.calls, &detail::OpenCall::awaited)) continue;
    for (detail::OpenCall& open : report.calls) open.awaited = true;
  }
  throw detail::find_deadlock(all).value();
}

// Before a deadlock or a timeout is declared, ranks that poll get the chance to give up and do
// something else.
bool World::wake_pollers() {
  for (const int rank : std::set(idle_)) {
    if (++seats_[rank].vain_polls < kMaxVainPolls) make_ready(rank);
  }
  return !ready_.empty();
}

void World::time_out() {
  throw_any_deadlock(reports(/*pollers_wait=*/false));
  if (!deadlines_.empty() && deadlines_.begin()->first != kNever) {
    const auto [deadline, rank] = *deadlines_.begin();
    now_ = deadline;
    throw detail::timeout_error(*seats_[rank].awaited, reports(/*pollers_wait=*/true));
  }
  // All who have not finished are frozen for ever.
  detail::Reports frozen = reports(/*pollers_wait=*/false);
  std::erase_if(frozen, [](const auto& entry) { return entry.second.finished; });
  throw detail::unfinished_error(frozen);
}

detail::Reports World::reports(bool pollers_wait) const {
  detail::Reports reports;
  for (int rank = 0; rank < std::ssize(seats_); ++rank) {
    const Seat& seat = seats_[rank];
    reports[rank] = {.finished = seat.pause == Pause::Finish, .last_call = seat.last_call};
  }
  const auto add = [&](const Posted& posted) -> detail::OpenCall& {
    const Seat& seat = seats_[posted.rank()];
    // A rank that still computes, or is frozen, waits for nobody as yet.
    const bool waits = (seat.pause == Pause::Wait || (pollers_wait && seat.pause == Pause::Idle)) &&
                       seat.clock <= now_ && seat.faults.thaw(now_) == now_;
    Operation call = *posted.call;
    call.part_of = nullptr;  // It meets as the transfer that it is.
    return reports[posted.rank()].calls.emplace_back(
        detail::open_call(call, waits && is_awaited(posted, *seat.awaited)));
  };
  for (const Posted& posted : matcher_.calls()) add(posted);
  for (const auto& [key, event] : events_) {
    const auto* passage = std::get_if<Passage>(&event);
    if (passage == nullptr) continue;
    std::vector<int> holders;
    for (const Posted& member : passage->meeting) {
      seats_[member.rank()].faults.add_holders(passage->meeting, now_, holders);
    }
    for (const Posted& member : passage->meeting) add(member).held_by = holders;
  }
  return reports;
}

void World::name_running_ranks(std::chrono::nanoseconds waited) {
  const std::scoped_lock lock(mutex_);
  detail::Reports running;
  for (int rank = 0; rank < std::ssize(seats_); ++rank) {
    if (seats_[rank].running) running[rank].last_call = seats_[rank].last_call;
  }
  if (running.empty()) return;
  std::fputs(detail::stuck_notice(running, waited).c_str(), stderr);
}

}  // namespace rankwise::sim

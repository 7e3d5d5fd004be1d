#include "world.hpp"

#include <algorithm>
#include <numeric>

namespace rankwise::sim {
namespace {

constexpr int kMaxVainPolls = 10'000;

}  // namespace

World::World(int size, Config::Cluster cluster)
    : cluster_(cluster), seats_(size), running_(size), matcher_(size), ready_(size) {
  std::iota(ready_.begin(), ready_.end(), 0);
}

void World::submit(int rank, std::shared_ptr<Request> request) {
  if (failure_) {
    for (std::size_t i = request->operations().size(); i > 0; --i) request->complete(failure_);
  } else if (scheduling_) {
    add_calls(now_, rank, request);
  } else {
    seats_[rank].outbox.emplace_back(seats_[rank].clock, std::move(request));
  }
}

void World::park(int rank, Pause why) {
  if (failure_) return;
  seats_[rank].pause = why;
  if (--running_ == 0) {
    // A copy: once the last of them is woken, another thread may be the scheduler.
    const std::vector<int> woken = schedule();
    running_ = woken.size();
    for (const int other : woken) seats_[other].turn.release();
  }
  seats_[rank].turn.acquire();
}

std::vector<int> World::schedule() {
  scheduling_ = true;
  for (const int rank : std::exchange(ready_, {})) admit(rank);
  try {
    while (ready_.empty()) {
      if (events_.empty()) {
        handle_standstill();
      } else {
        play_next_instant();
      }
    }
  } catch (...) {
    fail(std::current_exception());
  }
  scheduling_ = false;
  return ready_;
}

// Takes in what a rank did since it was woken.
void World::admit(int rank) {
  Seat& seat = seats_[rank];
  for (const auto& [time, request] : seat.outbox) add_calls(time, rank, request);
  seat.outbox.clear();
  if (seat.pause == Pause::Wait || seat.pause == Pause::Idle)
    deadlines_.emplace(seat.deadline, rank);
  if (seat.pause == Pause::Test) add_event(seat.clock, rank, Wake());
  if (seat.pause == Pause::Idle) idle_.insert(rank);
  if (seat.pause == Pause::Abort) add_event(seat.clock, rank, seat.cause);
  if (seat.pause == Pause::Finish) finished_.push_back(rank);
}

void World::add_event(Time time, int rank, Event event) {
  events_.emplace(EventKey(time, rank, events_added_++), std::move(event));
}

void World::add_calls(Time time, int rank, const std::shared_ptr<Request>& request) {
  for (const Operation& call : request->operations()) add_event(time, rank, Posted{request, &call});
}

void World::play_next_instant() {
  const Time next = std::get<Time>(events_.begin()->first);
  if (!deadlines_.empty() && deadlines_.begin()->first < next) {
    if (wake_pollers()) return;
    const auto [deadline, rank] = *deadlines_.begin();
    now_ = deadline;
    throw detail::timeout_error(*seats_[rank].awaited, matcher_.stalls());
  }
  if (next > now_) {
    now_ = next;
    while (!idle_.empty()) make_ready(*idle_.begin());
  }
  while (!events_.empty() && std::get<Time>(events_.begin()->first) == now_) {
    if (const auto* meeting = std::get_if<Meeting>(&events_.begin()->second)) move_data(*meeting);
    auto node = events_.extract(events_.begin());
    play(std::get<int>(node.key()), node.mapped());
  }
}

// Whatever throws here, every unfinished call is still in the matcher or among the events, where
// fail() finds it.
void World::play(int rank, Event& event) {
  if (auto* posted = std::get_if<Posted>(&event)) {
    const std::vector<Meeting> meetings = matcher_.post(std::move(*posted));
    for (const Meeting& meeting : meetings) {
      const auto seconds =
          std::min<std::chrono::duration<double>>(cost(meeting, cluster_), kEndOfTime);
      add_event(std::min(now_ + std::chrono::round<Time>(seconds), kEndOfTime),
                meeting.front().rank(), meeting);
    }
    for (const Meeting& meeting : meetings) check_agreement(meeting);
  } else if (auto* meeting = std::get_if<Meeting>(&event)) {
    for (const Posted& member : *meeting) complete(member);
  } else if (auto* cause = std::get_if<std::exception_ptr>(&event)) {
    std::rethrow_exception(*cause);
  } else {
    make_ready(rank);
  }
}

void World::complete(const Posted& posted) {
  posted.request->complete();
  const Seat& seat = seats_[posted.rank()];
  if (seat.pause == Pause::Wait && seat.awaited->finished()) make_ready(posted.rank());
}

// No event is left.
void World::handle_standstill() {
  if (finished_.size() == seats_.size()) {
    for (const int rank : finished_) make_ready(rank);
  } else if (!wake_pollers()) {
    throw detail::deadlock_error(matcher_.stalls(), finished_);
  }
}

// Before a deadlock or a timeout is declared, ranks that poll get the chance to give up and do
// something else.
bool World::wake_pollers() {
  for (const int rank : std::set(idle_)) {
    if (++seats_[rank].vain_polls < kMaxVainPolls) make_ready(rank);
  }
  return !ready_.empty();
}

void World::make_ready(int rank) {
  Seat& seat = seats_[rank];
  if (seat.pause == Pause::None) return;
  deadlines_.erase({seat.deadline, rank});
  idle_.erase(rank);
  seat.pause = Pause::None;
  seat.clock = std::max(seat.clock, now_);
  ready_.push_back(rank);
}

void World::fail(std::exception_ptr cause) {
  failure_ = std::move(cause);
  std::vector<Posted> calls = matcher_.drain();
  for (const auto& [key, event] : std::exchange(events_, {})) {
    if (const auto* posted = std::get_if<Posted>(&event)) calls.push_back(*posted);
    if (const auto* meeting = std::get_if<Meeting>(&event)) {
      calls.insert(calls.end(), meeting->begin(), meeting->end());
    }
  }
  for (const Posted& posted : calls) posted.request->complete(failure_);
  for (int rank = 0; rank < std::ssize(seats_); ++rank) make_ready(rank);
}

}  // namespace rankwise::sim

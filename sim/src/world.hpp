#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <tuple>
#include <variant>
#include <vector>

#include "matcher.hpp"
#include "rankwise/detail/stalls.hpp"
#include "seat.hpp"
#include "watchdog.hpp"

namespace rankwise::sim {

/// A discrete-event simulation with real threads for ranks.
///
/// Ranks run in parallel, each touching only its own Seat. The last one to park becomes the
/// scheduler, and has everything to itself: it plays events in (time, rank) order until some ranks
/// can go on, and wakes them. So no rank waits for a lock, and no outcome depends on the threads'
/// timing.
class World {
 public:
  explicit World(const Config& config);

  Seat& seat(int rank) { return seats_[rank]; }
  /// Set by the scheduler only. After it is, no rank parks again.
  const std::exception_ptr& failure() const { return failure_; }

  /// The caller is a request's callback, which the scheduler runs, and so cannot park.
  bool in_callback() const { return scheduling_; }
  /// From the rank's thread, or from such a callback.
  void submit(int rank, std::shared_ptr<Request> request);
  void park(int rank, Pause why);

 private:
  /// A meeting that has begun.
  struct Passage {
    Meeting meeting;
    Time start;
    Work work;
  };
  struct Wake {};
  struct Failure {
    std::exception_ptr cause;
    bool crash;
  };
  /// A call is issued, a meeting ends, a sleeping rank is due, or a rank fails.
  using Event = std::variant<Posted, Passage, Wake, Failure>;
  using EventKey = std::tuple<Time, int, std::uint64_t>;  // Time, rank, order of scheduling.

  // world.cpp
  std::vector<int> schedule();
  void admit(int rank);
  void add_event(Time time, int rank, Event event);
  void add_calls(Time time, int rank, const std::shared_ptr<Request>& request);
  EventKey crash_key(int rank) const;
  void play_next_instant();
  void play_first_event();
  void post(Posted posted);
  Time end_of(const Passage& passage) const;
  void complete(const Posted& posted);
  void make_ready(int rank);
  void fail(std::exception_ptr cause);

  // standstill.cpp
  bool may_advance_to(Time next);
  void handle_standstill();
  bool wake_pollers();
  [[noreturn]] void time_out();
  detail::Reports reports(bool pollers_wait) const;
  void name_running_ranks(std::chrono::nanoseconds waited);

  Config::Sim config_;
  Jitter jitter_;
  std::vector<Seat> seats_;
  std::atomic<std::size_t> running_;
  std::mutex mutex_;  // Between the scheduler and the watchdog.
  bool scheduling_ = false;
  std::exception_ptr failure_;

  Time now_{};
  std::map<EventKey, Event> events_;
  std::uint64_t events_added_ = 0;
  std::size_t crashes_ahead_ = 0;  // Among the events. Alone, they do not keep a world going.
  Matcher matcher_;
  std::vector<int> ready_;  // To be woken. Between two schedulings: those that were.
  std::set<std::pair<Time, int>> deadlines_;
  std::set<int> idle_;
  std::vector<int> finished_;
  std::uint64_t wakes_ = 0;
  std::uint64_t wakes_at_search_ = 0;  // At the last search for a deadlock.
  std::optional<Watchdog> watchdog_;   // Last, so that its thread ends first.
};

}  // namespace rankwise::sim

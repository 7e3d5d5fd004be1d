#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <set>
#include <tuple>
#include <variant>
#include <vector>

#include "matcher.hpp"
#include "semaphore.hpp"

namespace rankwise::sim {

using Time = std::chrono::nanoseconds;

/// The virtual clock stops here, well short of overflow.
constexpr Time kEndOfTime = std::chrono::years(100);

/// Why a rank's thread is parked.
enum class Pause {
  None,
  Wait,    ///< Until its request finishes.
  Test,    ///< Until the world has caught up with the rank's clock.
  Idle,    ///< It polls in vain: until the clock moves.
  Abort,   ///< Until the world has failed.
  Finish,  ///< Until all ranks have finished.
};

/// What one rank and the scheduler tell each other.
struct Seat {
  Time clock{};
  std::vector<std::pair<Time, std::shared_ptr<Request>>> outbox;
  Pause pause = Pause::None;
  const Request* awaited = nullptr;  ///< Wait, Idle
  Time deadline{};                   ///< Wait, Idle
  int vain_polls = 0;                ///< Idle: in a row, while the clock could not move.
  std::exception_ptr cause;          ///< Abort
  Semaphore turn;
};

/// A discrete-event simulation with real threads for ranks.
///
/// Ranks run in parallel, each touching only its own Seat. The last one to park becomes the
/// scheduler, and has everything to itself: it plays events in (time, rank) order until some ranks
/// can go on, and wakes them. So there is no lock, and no outcome depends on the threads' timing.
class World {
 public:
  World(int size, Config::Cluster cluster);

  Seat& seat(int rank) { return seats_[rank]; }
  /// Set by the scheduler only. After it is, no rank parks again.
  const std::exception_ptr& failure() const { return failure_; }

  /// From the rank's thread, or from a callback that the scheduler runs.
  void submit(int rank, std::shared_ptr<Request> request);
  void park(int rank, Pause why);

 private:
  struct Wake {};
  /// A call is issued, a meeting ends, a testing rank is due, or a rank fails.
  using Event = std::variant<Posted, Meeting, Wake, std::exception_ptr>;
  using EventKey = std::tuple<Time, int, std::uint64_t>;  // Time, rank, order of scheduling.

  std::vector<int> schedule();
  void admit(int rank);
  void add_event(Time time, int rank, Event event);
  void add_calls(Time time, int rank, const std::shared_ptr<Request>& request);
  void play_next_instant();
  void play(int rank, Event& event);
  void complete(const Posted& posted);
  void handle_standstill();
  bool wake_pollers();
  void make_ready(int rank);
  void fail(std::exception_ptr cause);

  Config::Cluster cluster_;
  std::vector<Seat> seats_;
  std::atomic<std::size_t> running_;
  bool scheduling_ = false;
  std::exception_ptr failure_;

  Time now_{};
  std::map<EventKey, Event> events_;
  std::uint64_t events_added_ = 0;
  Matcher matcher_;
  std::vector<int> ready_;  // To be woken. Between two schedulings: those that were.
  std::set<std::pair<Time, int>> deadlines_;
  std::set<int> idle_;
  std::vector<int> finished_;
};

}  // namespace rankwise::sim

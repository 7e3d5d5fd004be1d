// The simulator's scheduler, which owns the virtual clock and the state of all ranks. Only the
// simulated ranks use it. Its private functions run on the thread of the last rank to
// park, with the mutex held. The exceptions are the watchdog's two callbacks, which run on the
// watchdog's thread and take the mutex themselves.

#pragma once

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

#include "matching/matcher.hpp"
#include "network/traffic.hpp"
#include "rankwise/config.hpp"
#include "rankwise/detail/diagnosis/hang_analysis.hpp"
#include "rankwise/detail/operation/training_checks.hpp"
#include "scheduler/rank_state.hpp"
#include "scheduler/watchdog.hpp"
#include "symmetric/owner_write_check.hpp"
#include "symmetric/peer_race_check.hpp"
#include "symmetric/shared_window.hpp"

namespace rankwise::sim {

/// What a world takes over from the earlier generations of its job.
struct WorldStart {
  Time time;
  std::vector<int> ids;  ///< The member that each rank is.
  FaultTable faults;
};

/// A discrete-event simulation in which each played rank is a real thread.
///
/// Ranks run in parallel, and each touches only its own RankState. A rank parks (blocks) when it
/// needs the other ranks or the clock. The last rank to park becomes the scheduler, and has
/// exclusive access to everything. It processes events in order of time and then rank, until some
/// ranks can go on, and wakes those. So no result depends on the timing of the threads.
///
/// A rank that was parked in Hold goes on at its own, earlier time. The clock then goes back to the
/// events that it adds. Their calls get their right times, except that they do not share links with
/// the flows that have ended meanwhile, and do with those that have begun. A rank that polls for
/// one has moved on with the clock.
class World {
 public:
  explicit World(const Config& config);
  World(const Config& config, WorldStart start);

  /// Use these two only once all ranks have finished.
  Time now() const { return now_; }
  FaultTable& faults() { return faults_; }

  const detail::PlayedRanks& played() const { return played_; }
  RankState& rank_state(int rank) { return rank_states_[rank]; }
  PeerRaceCheck& peer_race_check() { return peer_race_check_; }
  const std::shared_ptr<detail::TrainingChecks>& training_checks() const {
    return training_checks_;
  }
  /// Returns the error that ended the world, or null. Only the scheduler sets it. Once it is set,
  /// ranks park only to finish.
  const std::exception_ptr& failure() const { return failure_; }

  /// Returns whether the caller is a request's completion callback. The scheduler runs such
  /// callbacks, so they must not park.
  bool in_callback() const { return scheduling_; }
  /// Returns whether a send of that series waits for its receive. A running rank may ask, because
  /// only the scheduler changes the answer.
  bool has_send(const detail::Series& series) const { return matcher_.has_send(series); }
  /// Submits a request of `rank`. Call it from the rank's thread or from a completion callback.
  void submit(int rank, std::shared_ptr<Request> request, std::shared_ptr<RequestTiming> timing);
  /// Sets RequestTiming::ready. Call it before the request is submitted, or from an `on_end`.
  void set_ready(RequestTiming& timing, Time time);
  /// Blocks the rank's thread until the scheduler wakes it. If all other ranks are parked already,
  /// this thread runs the scheduler first.
  void park(int rank, ParkReason reason);

 private:
  struct Wake {};
  struct Alarm {};
  struct BeginHold {};
  struct KernelEnd {};
  struct Failure {
    std::exception_ptr cause;
    bool crash;
  };
  /// A call is posted, a phase of a flow ends, a sleeping or an idle rank is due to wake, a rank
  /// begins to wait for its request's data, a kernel ends, or a rank fails.
  using Event = std::variant<PostedCall, Flow*, Wake, Alarm, BeginHold, KernelEnd, Failure>;
  /// Orders the events: by time, then by rank, then by the order in which they were added.
  using EventKey = std::tuple<Time, int, std::uint64_t>;

  /// Why the ranks' reports are collected. The purpose decides which ranks count as waiting.
  enum class ReportPurpose {
    PeriodicCheck,       ///< Only ranks that are blocked in a wait.
    CheckBeforeTimeout,  ///< Also ranks that are idle and poll a single request.
    NoEventsLeft,        ///< Also ranks that are idle and poll several requests.
    Timeout,             ///< The same, except ranks that still compute or are stalled.
  };

  /// The counters that the watchdog reads.
  struct Progress {
    std::uint64_t steps = 0;  ///< How often a rank has blocked or finished, or a call has ended.
    std::uint64_t polls = 0;  ///< The polls since the watchdog last read the counters.
    bool polling = false;     ///< Whether that reading found more polls than there are ranks.
  };

  // Defined in world.cpp.

  /// Processes events until some ranks can go on, and returns those ranks.
  std::vector<int> schedule();
  void check_writes_of(const std::vector<int>& ranks);
  /// Turns what a rank did since it was woken into events and deadlines.
  void collect_events(int rank);
  EventKey add_event(Time time, int rank, Event event);
  /// Returns the calls that absent ranks make when the rank submits that request.
  std::vector<PostedCall> calls_of_absent(int rank, const Submission& submission);
  void add_calls(int rank, const Submission& submission);
  bool all_finished() const { return std::ssize(finished_) == played_.count(); }
  EventKey crash_key(int rank) const;
  /// Advances the clock to the earliest event if it may, and processes all events at that time.
  void process_next_instant();
  void process_first_event();
  void make_ready(int rank);
  /// Calls on_crash, if the rank has crashed by `time` and that has not been reported.
  void report_crash(int rank, Time time);
  /// Returns the error with which a generation ends for `cause`, and reports all its crashes.
  std::exception_ptr end_generation(const std::exception_ptr& cause);
  /// Ends the world: completes every unfinished call with `cause`, and wakes the ranks.
  void fail(std::exception_ptr cause);

  // Defined in flows.cpp.

  /// Passes a call to the matcher, and starts and checks the matches that it completes.
  void post(PostedCall posted);
  std::vector<Slowdown> slowdowns_of(const Flow& flow) const;
  std::vector<int> ids_of(const Match& match) const;
  Time phase_end_time(const Flow& flow) const;
  void schedule_phase_end(Flow& flow);
  /// Moves the flow to its next phase. After the last, moves its data and completes its calls.
  void end_phase(Flow& flow);
  /// Reschedules the flows whose share of a link has changed.
  void update_contention();
  /// Does nothing if the flow's data has moved already.
  void move_data_of(Flow& flow);
  /// Moves the flow's data now, and completes those of its calls that complete early.
  void complete_early(Flow& flow);
  /// Makes the request for which the rank is held complete early.
  void begin_hold(int rank);
  /// Completes the call, unless it is complete, and wakes its rank if that waits for no more.
  void complete(PostedCall& posted, const std::exception_ptr& error = nullptr);
  /// Notes that the call's time is over, and completes it.
  void end_call(PostedCall& posted, const std::exception_ptr& error = nullptr);

  // Defined in kernel_ends.cpp.

  /// Renews the event that ends the rank's next kernel, and wakes the rank if its wait is over.
  void schedule_kernel_end(int rank);
  /// Tells the members' GPUs that the flow begins or ceases to move data.
  void report_transmission(const Flow& flow, bool begins);

  // Defined in signal_waits.cpp.

  /// Registers a wait for a signal. Throws if a rank waits for itself and the signal cannot come.
  void post_wait(PostedCall posted);
  /// Completes the rank's wait if its signal has arrived, and returns whether it did.
  bool try_signal_wait(int rank);
  /// Tries the waits of all `ranks`, and returns whether any of them completed.
  bool try_signal_waits(const std::vector<int>& ranks);
  std::vector<int> waiting_on(SharedWindow::Signaller signaller) const;
  bool await_gpu_signals();
  /// Repeats `attempt` until it succeeds, for at most `stuck_after` of wall-clock time.
  bool keep_trying(const std::function<bool()>& attempt) const;

  // Defined in hang_detection.cpp.

  /// Called when all events up to now are processed. Returns true if no deadline comes before
  /// `next`. Otherwise, wakes ranks that may still go on and returns false, or throws a deadlock or
  /// a timeout.
  bool may_advance_to(Time next);
  /// Called when no event can run. Wakes the ranks if all have finished, or those that may still go
  /// on. Otherwise, throws a DeadlockError.
  void handle_no_events_left();
  /// Wakes the idle ranks that have not reached kMaxIdlePolls, and returns whether any rank is
  /// ready. This lets them stop polling and do something else before a hang is declared.
  bool wake_pollers();
  [[noreturn]] void time_out();
  /// Throws the error, with what each of the ranks that it blames cannot do while it is held.
  [[noreturn]] void throw_deadlock(const DeadlockError& error) const;
  void throw_any_deadlock(ReportPurpose purpose) const;
  detail::Reports reports(ReportPurpose purpose) const;
  bool is_waiting(int rank, ReportPurpose purpose) const;
  /// This function and the next are the watchdog's callbacks.
  std::uint64_t read_progress();
  void report_stuck_ranks(std::chrono::nanoseconds waited);

  Config::Sim config_;
  std::uint64_t seed_;
  Jitter jitter_;
  detail::PlayedRanks played_;
  // The config's timeout. It is empty outside run_elastic().
  std::optional<Time> generation_timeout_;
  std::vector<int> ids_;
  FaultTable faults_;
  PerRank<RankState> rank_states_{played_};
  // Held to park, to schedule, and by the watchdog. An atomic count would be enough for the ranks.
  // But if the library is built without ThreadSanitizer, a program that is built with it would not
  // see the atomic, and would report false races.
  std::mutex mutex_;
  std::size_t running_;  // The number of ranks that are not parked.
  bool scheduling_ = false;
  std::exception_ptr failure_;

  Time now_;
  std::map<EventKey, Event> events_;
  std::uint64_t events_added_ = 0;
  // How many of the events are timed crashes. If no other event is left, the clock does not advance
  // to them.
  std::size_t pending_crashes_ = 0;
  Matcher matcher_{played_};
  std::map<int, PostedCall> signal_waits_;  // By the waiting rank.
  OwnerWriteCheck owner_write_check_{played_.world_size()};
  PeerRaceCheck peer_race_check_{played_};
  std::shared_ptr<detail::TrainingChecks> training_checks_;
  Traffic traffic_;
  // The event that ends the current phase of each flow. Queued flows have none.
  std::map<const Flow*, EventKey> phase_ends_;
  PerRank<std::optional<EventKey>> kernel_ends_{played_};
  // The ranks to wake. Between two runs of the scheduler, the ranks that were woken last.
  std::vector<int> ready_;
  // The deadline and the rank of each Wait, Hold or Idle.
  std::set<std::pair<Time, int>> deadlines_;
  std::set<int> idle_;
  std::vector<int> finished_;
  std::uint64_t wakes_ = 0;
  std::uint64_t wakes_at_last_check_ = 0;  // `wakes_` at the last periodic check for a deadlock.
  Progress progress_;
  // Declared last, so that its thread ends before the other members are destroyed.
  std::optional<detail::StoppableThread> watchdog_;
};

}  // namespace rankwise::sim

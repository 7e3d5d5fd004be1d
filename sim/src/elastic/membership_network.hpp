// Runs the membership protocol among the processes of a simulated elastic job, as a discrete-event
// simulation with seeded latencies. It has no thread and no lock. Only ElasticJob uses it.
//
// A world runs on a scheduler of its own. This simulation stands still meanwhile, and catches up
// when the world has ended, or when its rank 0 asks for newcomers. That is exact, because the
// protocol cannot end a world. For the same reason, the messages that a member sends from within a
// world do not count for Fault::at_message.

#pragma once

#include <cstdint>
#include <deque>
#include <exception>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "elastic/generation_check.hpp"
#include "rankwise/detail/membership/membership.hpp"
#include "scheduler/faults.hpp"

namespace rankwise::sim {

/// Processes are numbered as the clients of make_members() are. Each makes its first report by
/// itself: a founder at time 0, and a newcomer when a restart starts it.
class MembershipNetwork {
 public:
  explicit MembershipNetwork(const Config& job);

  int process_count() const { return static_cast<int>(processes_.size()); }
  static int process_of(const detail::Peer& peer) { return std::stoi(peer.address); }
  Time now() const { return now_; }
  FaultTable& faults() { return faults_; }

  /// The process hands in the report at `time`, or as soon after that as it can.
  void report(int process, detail::Report report, Time time);
  /// Ends the process, although it has had no final decision.
  void exit(int process);
  /// Processes events until the result of one of the next four functions may have changed. No world
  /// may be running.
  void run();

  /// Returns the answer to the process's latest report, once there is one.
  const std::optional<detail::Decision>& decision(int process) const;
  /// Returns a MembershipChange if the process will never be in the world of its latest decision.
  std::exception_ptr start_error(int process) const;
  /// If all members of a generation are ready for its world, starts that and returns its view.
  std::optional<detail::View> start_world();
  /// Returns the ids of the members that have crashed outside a world since the last call.
  std::vector<int> take_crashes() { return std::exchange(crashes_, {}); }

  /// Catches up to `time` of the running world, and asks the process's protocol.
  bool has_newcomers(int process, Time time);
  /// Notes that the running world has ended at `time`, and takes its members' faults back.
  void end_world(Time time, FaultTable& faults);

 private:
  enum class Phase {
    Unused,      ///< It is a newcomer that no restart has asked for.
    Due,         ///< It has yet to start.
    Working,     ///< Its program is in a world, or has yet to report the end of one.
    Deciding,    ///< It waits for the answer to its report.
    Connecting,  ///< It waits for the other members of its generation.
    Aborted,     ///< It has given up that wait.
    Ended,
  };
  struct Process {
    Phase phase = Phase::Unused;
    int id = detail::kNewcomer;
    std::optional<detail::Membership> protocol;
    std::optional<detail::Decision> decision;
    std::exception_ptr start_error;
    bool has_tick = false;
    Time clock{};       // The time that its protocol has seen last.
    Time clock_read{};  // The simulation's time at that moment.
  };

  struct Crash {};
  struct Tick {};
  struct Arrival {
    int sender;
    detail::MembershipMessage message;
  };
  struct Refusal {
    int dead;
  };
  struct FounderDeath {
    int id;
  };
  struct StartTimeout {
    int generation;
  };
  struct Event {
    int process;
    std::variant<Crash, detail::Report, Tick, Arrival, Refusal, FounderDeath, StartTimeout> what;
  };
  /// Orders the events: by time, then crashes and reports first and the rest at random, and then by
  /// the order in which they were added.
  using EventKey = std::tuple<Time, std::uint64_t, std::uint64_t>;

  void add(Time time, Event event);
  void process_first_event();
  void pass_to_protocol(Event& event);
  /// Acts on what the process's protocol has concluded from the latest event.
  void follow_protocol(int process);
  void take_decision(int process, const detail::Decision& decision);
  void abort_start(int process, const std::vector<int>& lost, const std::string& reason);
  void time_out_start(int process, int generation);
  bool is_connecting(const detail::Peer& member, int generation) const;
  Time tick_period() const;
  /// Returns what the process's clock shows now. Like a RunningClock, it stands still while
  /// the process is frozen.
  Time read_clock(Process& process);

  void send(int sender, const std::string& address, const detail::MembershipMessage& message);
  /// Adds the event after a latency, unless the network between the two processes is cut.
  void transmit(int sender, Event event);
  Time draw_latency();
  /// Returns the process that holds the rendezvous's port. A free port is taken first, if any
  /// process can take it.
  std::optional<int> rendezvous();

  void watch_crash(int process);
  bool has_crashed(const Process& process);
  /// Returns the first moment from now on at which the process is not frozen.
  Time resume_time(const Process& process);
  bool can_act(const Process& process);
  void crash(int process);
  void end(int process, detail::Decision decision);

  Time timeout_;
  Time patience_{};
  FaultTable faults_;
  std::mt19937_64 random_;
  std::deque<Process> processes_;
  GenerationCheck generations_;
  std::optional<int> rendezvous_;

  Time now_{};
  std::map<EventKey, Event> events_;
  std::uint64_t events_added_ = 0;
  // Whether a process has ended or a world has started. Until then, messages at time 0 are instant.
  bool past_start_ = false;
  bool has_result_ = false;  // Whether run() must return, because a thread may have its answer.
  Time last_progress_{};     // The time of the latest report, decision or end of a process.
  std::vector<int> crashes_;
};

}  // namespace rankwise::sim

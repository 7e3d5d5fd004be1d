// The data of the membership protocol, by which the processes of an elastic job agree on their next
// generation. The protocol itself is in membership.hpp.

#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace rankwise::detail {

/// The id of a process that has none yet.
constexpr int kNewcomer = -1;

/// One process of the job.
struct Peer {
  /// Tells the transport where the process is. No other process ever has the same text.
  std::string address;
  /// The member's id. A founder, which is a process of the job's start, begins with its rank.
  int id = kNewcomer;

  bool operator==(const Peer&) const = default;
};

/// The members of one generation. The view before the first generation has the number -1, and lists
/// the founders.
struct View {
  int number = -1;
  std::vector<Peer> members;  ///< By rank.
  int next_id = 0;            ///< The lowest id that was never used.
  /// How many calls of commit() of the generation before count. All survivors have entered those.
  std::int64_t commits = 0;

  bool operator==(const View&) const = default;
};

/// Says that a member's program has left its world, and why.
struct Report {
  enum class Kind {
    Start,     ///< The process has had no world yet.
    Change,    ///< A rank was lost, or newcomers wait.
    Finished,  ///< All ranks have finished.
    Failed,    ///< The world has ended with an error that ends the job.
  };

  Kind kind = Kind::Start;
  /// The ids of the members that the world's error blames. It is empty for a join.
  std::vector<int> blamed;
  /// How many calls of commit() the member has entered in that world.
  std::int64_t commits = 0;
  /// The message of the world's error.
  std::string error;
  /// With Finished, the message of the Preempted that has ended the world. Otherwise it is ignored.
  std::string preemption;
};

/// What a process does after its report.
struct Decision {
  enum class Kind {
    Next,      ///< It is a member of `view`.
    Finished,  ///< The job has ended well.
    Failed,    ///< The job has ended with an error, or this process cannot reach enough members.
    Dropped,   ///< The job goes on without it.
  };

  Kind kind = Kind::Next;
  View view;
  /// Explains Failed and Dropped.
  std::string reason;
  /// Whether the failure is that the processes' configs differ.
  bool bad_config = false;
  /// With Finished, says who was preempted, if the job has only saved its state.
  std::string preemption;
};

struct MembershipMessage {
  enum class Kind {
    Hello,    ///< A founder or a newcomer asks to take part.
    Prepare,  ///< The leader of `round` asks for a Status.
    Status,   ///< A member promises to accept nothing of an earlier round.
    Accept,   ///< The leader proposes `view`.
    Decided,  ///< `view` is a generation.
    Ping,     ///< It only shows whether the receiver's process still exists.
    End,      ///< The job has ended, as `end` says.
  };

  Kind kind = Kind::Ping;
  Peer from;
  int number = -1;  ///< The number of the sender's view.
  std::int64_t round = 0;
  /// In a Status or a founder's Hello, the sender's report, if it has made one.
  std::optional<Report> report;
  /// In those two, the proposal that the sender accepted last, and the round in which it did. In a
  /// Prepare among the founders, `view` lists those that can take the leader's place.
  std::optional<View> view;
  std::int64_t accepted_round = -1;
  /// In a Hello, the settings that all processes must share.
  std::string settings;
  /// In a Status or a Hello, how long the sender has waited.
  std::chrono::nanoseconds waited{};
  std::optional<Decision> end;
};

}  // namespace rankwise::detail

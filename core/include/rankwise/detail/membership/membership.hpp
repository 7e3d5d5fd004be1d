// Declares Membership, one process's part in the protocol that decides the generations of an
// elastic job. It has no thread, socket or clock. The TCP backend runs it over sockets, and the
// simulator runs the same code over a network that it can delay and cut. It is not thread-safe.

#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "rankwise/config.hpp"
#include "rankwise/detail/membership/messages.hpp"

namespace rankwise::detail {

/// The address of the job's rendezvous. The transport delivers what is sent to it to the one
/// process that holds the rendezvous's port, which may be the sender.
inline const std::string kRendezvous;

/// The members of a generation choose the next one by single-decree Paxos. A quorum is more than
/// half of them, or exactly half with their rank 0. Any two quorums share a member, so a generation
/// has at most one successor, whatever is lost, late or cut. Times only decide who is waited for.
///
/// The transport may lose, delay and reorder messages. Each function may call `send`, which must
/// not call back into this object. Times are on any one steady clock of the process.
class Membership {
 public:
  using Time = std::chrono::nanoseconds;
  using Send = std::function<void(const std::string& address, const MembershipMessage&)>;

  /// `self` has the id kNewcomer unless the process is a founder. The config gives the number of
  /// founders, the limits of the size, the timeouts and the settings that are compared.
  Membership(const Config& config, Peer self, Send send);
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;
  ~Membership();

  /// Hands in the program's report. The first is Start, and one follows each Decision::Kind::Next.
  void report(Report report, Time now);
  /// Returns the answer to the latest report, once there is one. Any kind but Next is final: the
  /// object then ignores all messages, and the process may end.
  std::optional<Decision> decision() const;
  /// Says that the world of the latest decision has connected. Until then, its rank 0 and the other
  /// members ping each other, so that a death ends the wait for that.
  void world_started();

  void receive(const MembershipMessage& message, Time now);
  /// Says that nothing listens at that address any more, so that its process is dead.
  void refused(const std::string& address, Time now);
  /// Says that the launcher has seen a founder die, whose address may be unknown.
  void founder_died(int id, Time now);
  /// Repeats what may have been lost, and acts on the time limits. Call it periodically while
  /// needs_ticks() holds. The period must be well below patience().
  void tick(Time now);
  bool needs_ticks() const;
  /// Returns the shortest time for which a silent process is waited for.
  Time patience() const;

  /// Returns the ids of the members that are known to be dead, if the generation of the latest
  /// decision cannot start any more. The list may be empty. Otherwise it returns nothing.
  std::optional<std::vector<int>> why_generation_ended() const;
  /// Returns whether a newcomer has lately asked this process to join, and has room.
  bool has_newcomers(Time now) const;
  /// Returns whether this process is a founder or a member, and so may hold the rendezvous's port.
  bool takes_part() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace rankwise::detail

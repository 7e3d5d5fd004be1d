// Fault injection: crashes, stalls, slow compute, slow or cut links, partitions and flipped bits.
// A rank's thread uses its own Faults while the rank runs, and the scheduler uses the whole table
// while all ranks are parked. Faults name members by their ids. Outside run_elastic(), a member's
// id is its rank.

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "matching/match.hpp"
#include "network/virtual_time.hpp"
#include "rankwise/detail/membership/generation.hpp"
#include "rankwise/fault.hpp"

namespace rankwise::sim {

/// Returns the error for a crashed rank, which is a PeerError as it would be over TCP. `moment`
/// completes the phrase "a fault crashed it at".
detail::MembershipChange crash_error(int rank, std::string_view moment);

/// The faults that the config sets for one member, and the time at which each began.
class Faults {
 public:
  void add(const Fault& fault);

  /// Counts a call of the rank, and begins the faults that are due at it. Returns true if the rank
  /// crashes instead of making the call.
  bool record_call(const Operation& call, Time now);
  /// Returns whether a fault may begin at one of the next `count` calls.
  bool may_begin_within(std::size_t count) const;
  std::int64_t calls() const { return calls_; }
  /// Counts a message of the membership protocol, and begins the faults that are due at it.
  void record_message(Time now);
  std::int64_t messages() const { return messages_; }

  /// Returns the time of the earliest crash whose time is known, or kNever.
  Time crash_time() const;
  /// Returns whether the member has crashed by `time`, but only the first time that it has.
  bool take_crash(Time time);
  /// Returns when newcomers start in place of the member, which has crashed.
  std::vector<Time> restart_times() const;
  /// Returns whether a fault of the kind Preempt has begun by `time`.
  bool preempted(Time time) const;
  std::vector<Slowdown> stalls() const;
  /// Returns the first moment, from `time` on, at which the rank is not stalled.
  Time resume_time(Time time) const;
  /// Returns when compute that begins at `start` ends, given the rank's stalls and slowdowns, and
  /// any further `slowdowns`.
  Time compute_end(Time start, Work work, std::vector<Slowdown> slowdowns) const;

  /// Flips the bits that are due in the rank's call `own`, after the match has moved its data.
  void corrupt(const Operation& own, const Match& match);
  /// Leaves the bits that were due in calls of a failed world to the next world.
  void forget_calls();

 private:
  friend class FaultTable;

  struct ScheduledFault {
    Fault fault;
    std::optional<Time> begin;                   // Empty until its call or its message is reached.
    const Operation* call_to_corrupt = nullptr;  // Only for FlipBit.

    std::optional<Slowdown> slowdown() const;
    bool in_effect(Time time) const;
    bool crashes() const;
    bool is_on_side(int id) const;
    bool slows(std::span<const int> ids) const;
  };

  std::vector<ScheduledFault> scheduled_;
  std::int64_t calls_ = 0;
  std::int64_t messages_ = 0;
  bool crash_taken_ = false;
};

/// The faults of all members. `ids` always lists the members that take part in a match, or the
/// sender and the receiver of a message.
class FaultTable {
 public:
  explicit FaultTable(std::span<const Fault> faults);

  /// Adds an entry if the member has none. The reference stays valid.
  Faults& of(int id) { return members_[id]; }

  std::vector<Slowdown> slowdowns(std::span<const int> ids) const;
  /// Returns whether a cut link or a partition lies between those members at `time`.
  bool cuts(std::span<const int> ids, Time time) const;
  /// Returns the members to blame if faults slow that match at `time`. For a partition, those are
  /// the ones on the smaller side of `world`, or on the side without its first member. With
  /// `only_worst`, a fault does not count while one with a larger factor applies.
  std::vector<int> blamed(std::span<const int> ids, std::span<const int> world, Time time,
                          bool only_worst) const;
  /// Returns a line for a timeout's message if a fault delays the member at `time`, or else "".
  std::string timeout_note(int id, Time time) const;

 private:
  using ScheduledFault = Faults::ScheduledFault;

  std::vector<const ScheduledFault*> all() const;

  std::map<int, Faults> members_;
  std::set<int> named_;  // The members that have faults.
};

}  // namespace rankwise::sim

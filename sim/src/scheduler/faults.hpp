// Fault injection for one simulated rank: crashes, stalls, slow compute, slow or cut links, and
// flipped bits. Each RankState holds one Faults. The rank's thread uses it while the rank runs, and
// the scheduler uses it while the rank is parked.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "matching/match.hpp"
#include "network/virtual_time.hpp"
#include "rankwise/fault.hpp"

namespace rankwise::sim {

/// Returns the error for a crashed rank, which is a PeerError as it would be over TCP. `moment`
/// completes the phrase "a fault crashed it at".
PeerError crash_error(int rank, std::string_view moment);

/// The faults that the config sets for one rank, and the time at which each began.
class Faults {
 public:
  void add(const Fault& fault);

  /// Counts a call of the rank, and begins the faults that are due at it. Returns true if the rank
  /// crashes instead of making the call.
  bool record_call(const Operation& call, Time now);
  /// Returns whether a fault may begin at one of the next `count` calls.
  bool may_begin_within(std::size_t count) const;
  std::int64_t calls() const { return calls_; }

  /// Returns the time of the earliest crash that is set for a time, or kNever.
  Time crash_time() const;
  /// Returns whether a fault of the kind Preempt has begun by `time`.
  bool preempted(Time time) const;
  /// Returns the first moment, from `time` on, at which the rank is not stalled.
  Time resume_time(Time time) const;
  /// Returns when compute that begins at `start` ends, given the rank's stalls and slowdowns, and
  /// any further `slowdowns`.
  Time compute_end(Time start, Work work, std::vector<Slowdown> slowdowns) const;

  /// Appends the slowdowns that this rank's faults cause in a match among `participants`.
  void add_slowdowns(std::span<const int> participants, std::vector<Slowdown>& slowdowns) const;
  /// Appends the ranks to blame if one of this rank's faults slows that match at `time`.
  void add_blamed_ranks(std::span<const int> participants, Time time,
                        std::vector<int>& ranks) const;
  /// Returns a line for a timeout's message if a fault delays the rank at `time`, or else "".
  std::string timeout_note(Time time) const;
  /// Flips the bits that are due in the rank's call `own`, after the match has moved its data.
  void corrupt(const Operation& own, const Match& match);

 private:
  struct ScheduledFault {
    Fault fault;
    std::optional<Time> begin;                   // Empty until the fault's `at_call` is reached.
    const Operation* call_to_corrupt = nullptr;  // Only for FlipBit.

    std::optional<Slowdown> slowdown() const;
    bool in_effect(Time time) const;
    bool slows(std::span<const int> participants) const;
  };

  std::vector<ScheduledFault> scheduled_;
  std::int64_t calls_ = 0;
};

}  // namespace rankwise::sim

// A match is a set of calls that belong together, such as a send and its receive. This file
// declares the type and the functions that check and execute a match. Only the scheduler calls
// them, while all ranks are parked.

#pragma once

#include <functional>
#include <vector>

#include "checks/race_guard.hpp"
#include "rankwise/detail/operation/posted.hpp"
#include "scheduler/request_timing.hpp"

namespace rankwise::sim {

/// Who has made a call. The last two are an absent rank's end of a transfer, as in mirrors.hpp.
enum class Origin { Program, Ring, Exchange };

/// One call of a submitted request.
struct PostedCall : detail::PostedCall {
  /// The time of the rank's host when it made the call. In the first call of a matched collective,
  /// the matcher replaces it by the time at which the last member arrived.
  Time made{};
  /// It may be null if the host stays blocked until the call has ended.
  std::shared_ptr<RequestTiming> timing;
  bool completed = false;
  Origin origin = Origin::Program;

  bool completes_early() const { return timing && timing->completes_early; }
};

/// Either a send followed by its receive, or one collective call from each played member of a
/// group, in the group's order. A put, a get or a signal forms a match by itself.
using Match = std::vector<PostedCall>;

/// Returns whether the match is a collective of which some members are not played.
inline bool has_absent_members(const Match& match) {
  const Operation& first = *match.front().call;
  return !first.is_transfer() && std::ssize(match) < first.group->size();
}

/// Returns the call of a collective's member with that rank in the group, or null if it is absent.
const Operation* call_of(const Match& match, int member);

/// Returns the world ranks that the match involves: the sender and then the receiver, or all
/// members of the group.
std::vector<int> participants_of(const Match& match);

/// Throws a MismatchError unless the calls agree on their arguments.
void check_agreement(const Match& match);

/// Throws a UsageError if a collective that has absent members cannot do without them.
void check_absent_members(const Match& match);

/// Throws a RaceError if one member writes memory that another member uses. `originals` leads from
/// the race guard's copies back to the tensors that the ranks passed.
void check_no_shared_memory(const Match& match,
                            const std::function<const OriginalRequests&(int rank)>& originals);

/// Executes the match by writing every call's output. `seed` selects the poison of the symmetric
/// memory that an Allocate creates.
void move_data(const Match& match, std::uint64_t seed);
/// Does that for a collective that has absent members, and whose tensors all have data.
void move_data_with_absent(const Match& match);

}  // namespace rankwise::sim

// Combines the snapshots of several ranks' flight recorders, for the analysis of a hang and to find
// a mismatch. These are pure functions, which any thread may call.

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include "rankwise/detail/diagnosis/hang_analysis.hpp"

namespace rankwise::detail {

/// The lowest and the highest id of some groups.
using GroupIdRange = std::pair<std::uint64_t, std::uint64_t>;

/// The contents of one rank's flight recorder at one moment.
struct RankSnapshot {
  RankReport report;
  /// The number of the rank's latest call in each series. Each group that the recorder knows has an
  /// entry for its collectives, even if that is 0.
  std::map<Series, std::uint64_t> made;
  /// If there are too many series, `made` leaves out those from the first to the second, inclusive.
  std::optional<std::pair<Series, Series>> omitted;
  /// The range of the groups that the rank dropped so long ago that the recorder has forgotten
  /// them.
  std::optional<GroupIdRange> forgotten;
  /// Whether the rank has finished because its process is exiting.
  bool exited = false;
};

/// The key is the world rank.
using RankSnapshots = std::map<int, RankSnapshot>;

/// Turns snapshots into reports, and marks a call as under way if its partners have made theirs.
///
/// The snapshots may have been taken at different moments. That is safe: a call that waits for a
/// call not yet made keeps waiting until it is made, so a cycle of such waits is still a deadlock.
Reports reconcile(const RankSnapshots& snapshots);

/// A collective that its members have called with different arguments.
struct CollectiveMismatch {
  MismatchError error;
  /// Whether every member has made the call.
  bool all_members;
};

/// Returns the first open collective on which the snapshots disagree, if there is one.
std::optional<CollectiveMismatch> find_mismatch(const RankSnapshots& snapshots);

}  // namespace rankwise::detail

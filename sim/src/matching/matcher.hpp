// The matcher holds the calls that wait for their partners, and groups them into matches. The World
// owns it, and only the scheduler touches it.

#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <utility>
#include <vector>

#include "matching/match.hpp"
#include "matching/member_cache.hpp"
#include "matching/per_rank.hpp"
#include "rankwise/detail/operation/channels.hpp"

namespace rankwise::sim {

/// Pairs calls with their partners under the strictest rules that any backend may apply. A send
/// does not proceed without its receive. A rank's collectives are matched in the order in which it
/// issued them, across all of its groups.
class Matcher {
 public:
  /// `played` must outlive the matcher.
  explicit Matcher(const detail::PlayedRanks& played)
      : played_(&played), collectives_(played), last_met_(played) {}

  /// Adds a call, and returns the matches that it completes.
  std::vector<Match> post(PostedCall posted);

  /// Returns the unmatched calls. Each rank's collectives are in the order in which it issued them.
  std::vector<PostedCall> calls() const;
  /// Returns whether a send of this series waits for its receive.
  bool has_send(const detail::Series& series) const;
  /// Returns the world ranks of the group's played members, in its order.
  const std::shared_ptr<const std::vector<int>>& played_members(const Group& group) const;

 private:
  using GroupKey = std::pair<std::uint64_t, int>;  // The group's id and its first played member.

  std::vector<Match> post_transfer(PostedCall posted);
  /// Counts the oldest unmatched collective of `rank` as arrived at its group. Returns the matches
  /// that this completes.
  std::vector<Match> arrive(int rank);

  const detail::PlayedRanks* played_;
  mutable MemberCache<std::shared_ptr<const std::vector<int>>> played_members_;
  // The unmatched transfers. Each list holds either only sends or only receives.
  std::map<detail::Series, std::list<PostedCall>> transfers_;
  // The unmatched collectives of each rank. Only the first of each list counts as arrived.
  PerRank<std::list<PostedCall>> collectives_;
  // For each rank, the time by which all members had arrived at all of its matched collectives.
  PerRank<Time> last_met_;
  // How many members have arrived at each group's next collective.
  std::map<GroupKey, int> arrivals_;
};

}  // namespace rankwise::sim

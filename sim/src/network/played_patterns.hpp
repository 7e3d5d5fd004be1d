// Works out the patterns of calls in a world that has absent ranks. The Traffic owns it.

#pragma once

#include <array>
#include <map>
#include <span>
#include <tuple>

#include "matching/match.hpp"
#include "matching/member_cache.hpp"
#include "rankwise/detail/config/played_ranks.hpp"
#include "rankwise/detail/cost.hpp"

namespace rankwise::sim {

/// A pattern gives the time of the whole group, but its `uses` list only the links of the played
/// members. The absent ranks on a NIC or an uplink make the same calls as the played ones there,
/// each in its own group, so the uses include their bytes too.
class PlayedPatterns {
 public:
  /// `played` must outlive this object.
  PlayedPatterns(const detail::PlayedRanks& played, Cluster cluster)
      : played_(&played), cluster_(std::move(cluster)) {}

  /// `call` describes the match. Only a group's first call of a kind, and an uneven alltoall,
  /// gather or scatter, take a time that grows with the group.
  Pattern pattern_of(const Match& match, CallSpec call);

 private:
  /// The hop that sets the pace of a ring, which is the first across the highest tier.
  struct SlowestHop {
    std::array<int, 2> ranks;
    /// For each of the sender's links, the share of the members there whose hops cross it.
    ByTier crossing;
  };
  struct Known {
    /// The key is the call's kind, its root, and the range of sizes that it falls in. Within one
    /// such range, the loads are proportional to the size.
    std::map<std::tuple<CallKind, int, int>, Pattern> patterns;
    std::map<int, SlowestHop> hops;  // By the distance from a sender to its receiver.
  };

  /// Returns the call's pattern, in which `loaded` are the ranks whose bytes have been counted.
  Pattern on_played_links(const Match& match, const CallSpec& call,
                          std::span<const int> loaded) const;
  Pattern ring_pattern(const Match& match, CallSpec call);
  SlowestHop slowest_hop(const Group& group, int distance) const;
  /// Returns the number of ranks that share `rank`'s link of that tier, divided by the number of
  /// played ranks among them.
  double ranks_per_played(int rank, Tier tier) const;

  const detail::PlayedRanks* played_;
  Cluster cluster_;
  MemberCache<Known> known_;
};

}  // namespace rankwise::sim

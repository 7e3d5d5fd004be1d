// Looks up ranks of the world among a group's members. GradientSync uses it to relate the groups of
// the model's calls, and of other steps, to its own.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "rankwise/detail/group/internal_group.hpp"

namespace rankwise::train {

/// A lookup takes logarithmic time. The index is built at the first one, as most runs make none.
class MemberSet {
 public:
  explicit MemberSet(ProcessGroup group) : group_(std::move(group)) {}

  /// Returns the rank in the group of a rank of the world, or nothing if that is not a member.
  std::optional<int> find(int global_rank) const {
    if (index_.empty()) {
      for (const int rank : detail::global_ranks(group_))
        index_.emplace_back(rank, static_cast<int>(index_.size()));
      std::ranges::sort(index_);
    }
    const auto found = std::ranges::lower_bound(index_, std::pair(global_rank, 0));
    if (found == index_.end() || found->first != global_rank) return std::nullopt;
    return found->second;
  }

  bool contains(std::span<const int> global_ranks) const {
    return std::ranges::all_of(global_ranks, [&](int rank) { return find(rank).has_value(); });
  }

  /// Returns whether this group has all members of `other`, and more.
  bool exceeds(const MemberSet& other) const {
    return group_.size() > other.group_.size() && contains(detail::global_ranks(other.group_));
  }

 private:
  ProcessGroup group_;
  mutable std::vector<std::pair<int, int>> index_;  // Each member's world rank and group rank.
};

}  // namespace rankwise::train

// Keeps the collectives of sharding in one order with those of the model. A member that skips a
// unit must still make the unit's calls, and must do so on the same side of the model's next
// collective as the members that use the unit. It cannot know by itself where they use it. So from
// the model's first collective in a pass, the members of that collective vote before each unit and
// each further collective. A vote is one small allreduce on the host, so queued steps do without.
//
// After add_experts(), the experts' units lie among the calls of the dense part as well. All
// members of the experts' group then vote throughout each pass, also before those calls.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <limits>
#include <optional>
#include <vector>

#include "rankwise/detail/group/host_only.hpp"
#include "rankwise/detail/group/internal_group.hpp"

namespace rankwise::train {

/// Accesses to units are numbered in the order in which a step makes them.
class AccessVote {
 public:
  /// Returns whether exactly these world ranks vote now.
  bool is_among(const std::vector<int>& members) const {
    return group_ && detail::global_ranks(*group_) == members;
  }

  /// Starts the voting among these world ranks, without a call.
  void start(const ProcessGroup& any, const std::vector<int>& members) {
    group_ = detail::host_only(detail::internal_group(any, "unit order", members, "unit order"));
  }

  /// Returns the highest `position` among the members, who must all call it right after start().
  /// It uses transfers through rank 0, because a collective would wait behind the collectives of
  /// units that only some members have started.
  std::uint64_t furthest(std::uint64_t position, const CallSite& site) const {
    const ProcessGroup& group = group_.value();
    const Tensor message = Tensor::full({}, position).named("last unit");
    const std::span received = message.values<std::uint64_t>();
    if (group.rank() > 0) {
      group.send(message, 0, site);
      group.recv(message, 0, site);
      return received.front();
    }
    for (int member = 1; member < group.size(); ++member) {
      group.recv(message, member, site);
      position = std::max(position, received.front());
    }
    received.front() = position;
    for (int member = 1; member < group.size(); ++member) group.send(message, member, site);
    return position;
  }

  /// These two return the earliest access that any member wants. They return nothing if no member
  /// wants one, or if the voting has ended. A member that is within a unit's callback cannot skip
  /// to another unit, so the voting ends if another member asks for that.
  std::optional<std::size_t> before_access(std::size_t access, const CallSite& site) {
    return access_in(vote({access, true, true}, site));
  }
  std::optional<std::size_t> before_collective(bool can_skip, const CallSite& site) {
    return access_in(vote({kCollective, can_skip, true}, site));
  }
  /// Does the same before calls of the dense part. An idle member makes those, but none of the
  /// model's collectives, so it first lets the others make theirs.
  std::optional<std::size_t> before_dense_calls(bool can_skip, const CallSite& site) {
    std::uint64_t earliest = kCollective;
    while (earliest == kCollective) earliest = vote({kNone, can_skip, true}, site);
    return access_in(earliest);
  }

  /// Ends the voting, if there is one. The other members learn that in their next vote.
  void stop(const CallSite& site) { vote({kNone, true, false}, site); }
  /// Ends the voting without a call, where all members do so.
  void abandon() noexcept { group_.reset(); }

 private:
  static constexpr std::uint64_t kNone = std::numeric_limits<std::uint64_t>::max();
  static constexpr std::uint64_t kCollective = kNone - 1;

  static std::optional<std::size_t> access_in(std::uint64_t wanted) {
    return wanted < kCollective ? std::optional<std::size_t>(wanted) : std::nullopt;
  }

  /// A ballot holds what the member wants, whether it can skip, and whether it goes on voting. The
  /// result is the minimum of each. Returns what is wanted first, or kNone if the voting has ended.
  std::uint64_t vote(std::array<std::uint64_t, 3> ballot, const CallSite& site) {
    if (!group_) return kNone;
    group_->allreduce(Tensor::wrap(std::span(ballot)).named("next unit"), ReduceOp::Min, site);
    const auto [earliest, can_skip, goes_on] = ballot;
    if (goes_on == 0 || (access_in(earliest) && can_skip == 0)) group_.reset();
    return group_ ? earliest : kNone;
  }

  std::optional<ProcessGroup> group_;
};

}  // namespace rankwise::train

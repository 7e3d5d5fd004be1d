#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "calls.hpp"
#include "rankwise/detail/rank.hpp"
#include "rankwise/operation.hpp"

namespace rankwise::detail {

/// A group's transfers and its collectives never share a channel, nor do two groups.
inline std::uint64_t transfer_channel(const Group& group) { return 2 * group.id; }
inline std::uint64_t collective_channel(const Group& group) { return 2 * group.id + 1; }

/// One rank's place in one group: the state that copies of a ProcessGroup share. It numbers the
/// group's calls on their way to the Rank.
class Member {
 public:
  Member(std::shared_ptr<Rank> rank, Group group)
      : rank_(std::move(rank)), group_(std::make_shared<const Group>(std::move(group))) {}

  const std::shared_ptr<Rank>& rank() const { return rank_; }
  const std::shared_ptr<const Group>& group() const { return group_; }

  /// How many it has made.
  std::uint64_t collectives() const { return calls_; }

  calls::Caller at(CallSite site) const { return {group_, std::move(site)}; }

  void call(Operation&& operation) { rank_->call(numbered(alone(std::move(operation)))); }
  CommHandle start(Operation&& operation) { return start(alone(std::move(operation))); }
  CommHandle start(std::vector<Operation> batch) {
    return rank_->start(numbered(std::move(batch)));
  }

 private:
  void require_served_devices(const Operation& operation) const;
  static std::vector<Operation> alone(Operation&& operation);
  std::vector<Operation> numbered(std::vector<Operation> batch);

  std::shared_ptr<Rank> rank_;
  std::shared_ptr<const Group> group_;
  std::uint64_t calls_ = 0;
  std::map<std::pair<CallKind, int>, std::uint64_t> transfers_;  // By direction and peer.
};

}  // namespace rankwise::detail

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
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

  /// The same member, with another way to make its calls.
  std::shared_ptr<Member> after(const Event& event) const;
  std::shared_ptr<Member> host_only() const;

  /// How many it has made.
  std::uint64_t collectives() const { return counts_->collectives; }

  calls::Caller at(CallSite site) const { return {group_, std::move(site)}; }

  void call(Operation&& operation);
  CommHandle start(Operation&& operation) { return start(alone(std::move(operation))); }
  CommHandle start(std::vector<Operation> batch);

 private:
  struct Counts {
    std::uint64_t collectives = 0;
    std::map<std::pair<CallKind, int>, std::uint64_t> transfers;  // By direction and peer.
  };

  static std::vector<Operation> alone(Operation&& operation);
  void require_served_device(const Operation& operation) const;
  /// Checks the batch, and gives a stream to make current for it: the host's changes nothing.
  Stream prepare(const std::vector<Operation>& batch) const;
  std::vector<Operation> numbered(std::vector<Operation> batch);

  std::shared_ptr<Rank> rank_;
  std::shared_ptr<const Group> group_;
  std::shared_ptr<Counts> counts_ = std::make_shared<Counts>();
  std::optional<Event> after_;
  bool host_only_ = false;
};

}  // namespace rankwise::detail

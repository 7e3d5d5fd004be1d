#include "member.hpp"

namespace rankwise::detail {

void Member::require_usable(const Operation& operation) const {
  rank_->require_usable(operation.in.device());
  rank_->require_usable(operation.out.device());
}

std::vector<Operation> Member::alone(Operation operation) {
  std::vector<Operation> batch;
  batch.push_back(std::move(operation));
  return batch;
}

std::vector<Operation> Member::numbered(std::vector<Operation> batch) {
  // A refused batch takes no number, which keeps the group usable.
  std::uint64_t collectives = 0;
  for (const Operation& operation : batch) {
    require_usable(operation);
    if (!operation.is_transfer()) ++collectives;
  }
  for (Operation& operation : batch) {
    if (operation.is_transfer()) {
      operation.channel = transfer_channel(*group_);
    } else {
      operation.number = ++calls_;
      operation.batch_size = collectives;
    }
  }
  return batch;
}

}  // namespace rankwise::detail

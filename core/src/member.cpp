#include "member.hpp"

namespace rankwise::detail {

void Member::require_served_devices(const Operation& operation) const {
  for (const Device device : {operation.in.device(), operation.out.device()}) {
    if (device.kind == Device::Kind::Cuda) {
      calls::refuse(operation, "this build of Rankwise takes no tensors on " + to_string(device));
    }
    if (device == Device::meta() && !rank_->simulated()) {
      calls::refuse(operation, "meta tensors have no data, so only the simulator takes them");
    }
  }
}

std::vector<Operation> Member::alone(Operation&& operation) {
  std::vector<Operation> batch;
  batch.push_back(std::move(operation));
  return batch;
}

std::vector<Operation> Member::numbered(std::vector<Operation> batch) {
  // A refused batch takes no number, which keeps the group usable.
  if (batch.size() > 1) calls::require_independent(batch);
  std::uint64_t collectives = 0;
  for (const Operation& operation : batch) {
    require_served_devices(operation);
    if (!operation.is_transfer()) ++collectives;
  }
  for (Operation& operation : batch) {
    if (operation.is_transfer()) {
      operation.channel = transfer_channel(*group_);
      operation.number = ++transfers_[{operation.kind, operation.peer}];
    } else {
      operation.number = ++calls_;
      operation.batch_size = collectives;
    }
  }
  return batch;
}

}  // namespace rankwise::detail

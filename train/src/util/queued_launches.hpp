// Launches the calls of a queued step as soon as they are made, so that no message between ranks
// lies on the way to a launch. Any code in train/ may use it, on the rank's thread.
#pragma once

#include <cstdint>
#include <memory>

#include "rankwise/detail/scope_exit.hpp"
#include "rankwise/process_group.hpp"

namespace rankwise::train {

/// Returns whether the host goes on when a stream of `device` waits for one of the group's calls,
/// as it does on NCCL and on a virtual GPU.
bool host_runs_ahead(const ProcessGroup& group, const Device& device);

/// While it lives, it says whether the rank's innermost step is queued.
///
/// On NCCL a launch may block, so a program whose ranks make these calls in different orders can
/// hang there. A virtual GPU finds that in every step. A simulated rank without one waits for each
/// such call in an object's `first` queued step, so its later steps keep their predicted times.
class StepScope {
 public:
  enum class Launch : std::uint8_t { Later, Now, NowAndWait };

  StepScope(const ProcessGroup& group, bool queued, bool first);

 private:
  std::shared_ptr<Launch> launch_;
  detail::ScopedValue<Launch> value_;
};

/// Returns `call`. Within a queued step it first launches it, which may block until the partners
/// have made it.
CommHandle launch_if_queued(const ProcessGroup& group, CommHandle call, const CallSite& site);

/// All members call this before they exchange tensors of `device` in batches. Within a queued step
/// on NCCL, the first call gives the group a communicator, without which a large world cannot
/// launch a batch at once.
void prepare_batches_if_queued(const ProcessGroup& group, const Device& device,
                               const CallSite& site);

}  // namespace rankwise::train

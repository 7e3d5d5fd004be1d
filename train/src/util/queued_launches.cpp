// Implements queued_launches.hpp, with values that are attached to the rank.

#include "util/queued_launches.hpp"

#include <fmt/format.h>

#include "rankwise/detail/driver.hpp"
#include "rankwise/detail/group/attachments.hpp"
#include "rankwise/detail/group/gpu_calls.hpp"
#include "rankwise/detail/group/internal_group.hpp"

namespace rankwise::train {
namespace {

std::shared_ptr<StepScope::Launch> launch_of_rank(const ProcessGroup& group) {
  return detail::attachments_of(group).get<StepScope::Launch>("step launch",
                                                              StepScope::Launch::Later);
}

}  // namespace

bool host_runs_ahead(const ProcessGroup& group, const Device& device) {
  return detail::is_virtual(device) || (detail::is_gpu(device) && detail::runs_on_gpu(group));
}

StepScope::StepScope(const ProcessGroup& group, bool queued, bool first)
    : launch_(launch_of_rank(group)), value_(*launch_, queued ? *launch_ : Launch::Later) {
  if (!queued || *launch_ == Launch::NowAndWait) return;
  const bool waits =
      first && detail::is_simulated(group) && !host_runs_ahead(group, group.device());
  *launch_ = waits ? Launch::NowAndWait : Launch::Now;
}

CommHandle launch_if_queued(const ProcessGroup& group, CommHandle call, const CallSite& site) {
  const StepScope::Launch launch = *launch_of_rank(group);
  if (launch == StepScope::Launch::Now) detail::launch_now(call);
  if (launch == StepScope::Launch::NowAndWait) call.wait(site);
  return call;
}

void prepare_batches_if_queued(const ProcessGroup& group, const Device& device,
                               const CallSite& site) {
  if (*launch_of_rank(group) != StepScope::Launch::Now || !detail::runs_on_gpu(group)) return;
  const std::string key = fmt::format("batches of group {}", detail::id_of(group));
  bool& prepared = *detail::attachments_of(group).get<bool>(key);
  if (std::exchange(prepared, true)) return;
  group.ibroadcast(Tensor::zeros({0}, DType::UInt8, device, site), 0, site)
      .wait(Stream::current(device), site);
}

}  // namespace rankwise::train

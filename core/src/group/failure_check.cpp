// Implements FailureCheck. It takes no RankLock, because another thread of the rank may be in a
// call.

#include "rankwise/detail/group/failure_check.hpp"

#include "rankwise/detail/driver.hpp"
#include "rankwise/detail/group/elastic_member.hpp"
#include "rankwise/detail/group/process_identity.hpp"
#include "rankwise/detail/group/rank.hpp"
#include "rankwise/detail/operation/gpu_backend.hpp"

namespace rankwise::detail {

FailureCheck::FailureCheck() : rank_of_maker_(rank_of_this_thread()) {}

bool FailureCheck::queue(const Tensor& failed) const {
  std::shared_ptr<Rank> rank = rank_of_this_thread().lock();
  if (!rank) rank = rank_of_maker_.lock();
  if (!rank || rank->ended() || rank->placement().gpu != failed.device()) return false;
  // A commit has checked the calls before it, and its update must take effect on all survivors.
  // Any graph of an elastic job may be launched by an update.
  const ElasticMember* member = rank->helper_state().elastic_member;
  if (member != nullptr && (member->updating || is_capturing(Stream::current(failed.device()))))
    return false;
  GpuBackend* backend = rank->primitive().gpu_backend();
  if (backend == nullptr) return false;
  rank->require_running();
  backend->queue_failure_check(Stream::current(failed.device()), failed);
  return true;
}

}  // namespace rankwise::detail

// This header has what a program needs within run_elastic(), which goes on after ranks are lost.
// docs/elastic.md shows its use. The functions also work within run(), so one program serves both.

#pragma once

#include <functional>
#include <source_location>
#include <vector>

#include "rankwise/process_group.hpp"

namespace rankwise {

/// One of the worlds of an elastic job.
struct Generation {
  /// It is 0 for the first world, and rises with each later one. A number is skipped if its world
  /// has lost a member before it could start.
  int number = 0;
  /// The member that each rank is. A member keeps its id for life. The id is its rank at the start
  /// of the job, or for a newcomer a number that was never used.
  std::vector<int> members;
};

/// Collective on the whole world: runs `update` either on all members that survive or on none. It
/// first waits for the current stream of the rank's device and for the calls that streams have
/// waited for, so `update` reads only valid results. Wait for all other calls before it.
///
/// If a rank is lost meanwhile, it throws the PeerError, with or without having run `update`. If
/// any rank has run it, even one that is then lost, all survivors do. `update` must make no
/// communication call, because the world may have ended. Outside run_elastic(), this function only
/// runs `update`. Throws a UsageError if the group does not have all ranks.
void commit(const ProcessGroup& world, const std::function<void()>& update,
            CallSite site = std::source_location::current());

/// Collective on the whole world: marks a point at which newcomers may join. If one waits and
/// Config::Elastic::max_size leaves room, all members throw a PeerError, which starts a larger
/// generation. Outside run_elastic(), it does nothing.
void admit_newcomers(const ProcessGroup& world, CallSite site = std::source_location::current());

}  // namespace rankwise

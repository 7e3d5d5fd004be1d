// Lets a rank that is a process finish by exit(0), as it does by returning from its function. Ranks
// that are threads cannot do that; see exit_watch.hpp.

#pragma once

#include <memory>

#include "rankwise/detail/group/rank.hpp"

namespace rankwise::detail {

/// Makes an exit with status 0 call Rank::close_at_exit(), which waits for the other ranks. If that
/// returns an error, the process prints it and its status becomes 1. An exit with another status
/// closes nothing, so the other ranks report this one as lost.
void close_at_exit(const std::shared_ptr<Rank>& rank);

/// For a rank that is alone in its process and is not closed at an exit. An exit with status 0 on
/// the calling thread runs the rank's finishers. Their errors are printed, and make the status 1.
void finish_at_exit(const std::shared_ptr<Rank>& rank);

/// For a caller that is about to close the rank and cannot throw. If a finisher then has an error,
/// a later exit with status 0 gets the status 1.
void fail_exit_after_finisher_error(Rank& rank);

}  // namespace rankwise::detail

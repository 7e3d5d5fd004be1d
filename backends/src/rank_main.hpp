// Runs a program's function as one rank, from its first group to its close. run() and run_elastic()
// share it.

#pragma once

#include <exception>
#include <functional>

#include "rankwise/detail/group/rank.hpp"
#include "rankwise/run.hpp"

namespace rankwise::detail {

struct RankResult {
  std::exception_ptr cause;   ///< The world's first error.
  std::exception_ptr thrown;  ///< What the rank's function threw.
  /// Whether `thrown` has ended the world, or was thrown in a forked child of the rank.
  bool is_own = false;
  /// It is set if save_if_preempted() has closed the rank, even if the function has caught the
  /// Preempted. That is no failure.
  std::exception_ptr preempted;

  const std::exception_ptr& error() const { return is_own ? thrown : cause; }
};

/// Makes the rank's GPU this thread's current device, so that the program's own CUDA calls use it.
void set_thread_device(const Rank& rank);

/// Runs `rank_main` on the calling thread, and closes the rank. `on_error` runs as soon as the rank
/// knows of an error, which may be long before the other ranks have finished.
RankResult run_rank_main(Rank& rank, const RankMain& rank_main,
                         const std::function<void()>& on_error);

/// Rethrows a rank's exception unchanged. An exception of the user's own does not say which rank
/// threw it, so that is printed first.
[[noreturn]] void rethrow_from_thread(const std::exception_ptr& thrown, int rank);

/// While it lives, rethrow_from_thread() prints nothing on this thread. It is for a caller that
/// names the rank in a report of its own.
class QuietRethrowScope {
 public:
  QuietRethrowScope();
  QuietRethrowScope(const QuietRethrowScope&) = delete;
  QuietRethrowScope& operator=(const QuietRethrowScope&) = delete;
  ~QuietRethrowScope();
};

}  // namespace rankwise::detail

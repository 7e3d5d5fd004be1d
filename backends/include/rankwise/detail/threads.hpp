// Runs several ranks as threads of one process, and explains a failure in terms of the system's
// thread limits. Only this layer and its tests use it.
#pragma once

#include <functional>
#include <span>
#include <string>

namespace rankwise::detail {

struct ThreadLimit {
  long threads;
  std::string setting;  ///< The name of the setting that imposes the limit.
};

/// Returns the lowest of the system's limits on this process's threads. Threads that already exist
/// count against it too.
ThreadLimit thread_limit();

/// Throws a BackendError, without starting any thread, if that limit rules out one thread per rank.
void require_threads(int ranks);

/// Calls `run_rank(i)` for each `ranks[i]`, and waits for them all. A single rank runs on the
/// calling thread. Otherwise each gets a thread that is named after it, for debuggers. No rank
/// starts until all threads exist, so that none waits for a rank that will never run.
void run_on_threads(std::span<const int> ranks, const std::function<void(int)>& run_rank);

}  // namespace rankwise::detail

// Implements threads.hpp. It reads the thread limits from /proc, from the control group and
// from getrlimit().

#include "rankwise/detail/threads.hpp"

#include <fmt/format.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <climits>
#include <fstream>
#include <future>
#include <thread>
#include <vector>

#include "exit_watch.hpp"
#include "rankwise/detail/group/process_identity.hpp"
#include "rankwise/errors.hpp"

namespace rankwise::detail {
namespace {

/// With this many ranks or fewer, reading the limits would cost more than trying to
/// start the threads.
constexpr int kFewRanks = 256;

long read_limit(const char* file) {
  long number = 0;
  return std::ifstream(file) >> number ? number : LONG_MAX;
}

}  // namespace

ThreadLimit thread_limit() {
  ThreadLimit lowest{LONG_MAX, "none"};
  const auto consider = [&](long threads, const char* setting) {
    if (threads < lowest.threads) lowest = {threads, setting};
  };
  consider(read_limit("/proc/sys/kernel/threads-max"), "sysctl kernel.threads-max");
  consider(read_limit("/proc/sys/kernel/pid_max"), "sysctl kernel.pid_max");
  consider(read_limit("/sys/fs/cgroup/pids.max"), "the control group's pids.max");
  if (rlimit limit{};
      getuid() != 0 && getrlimit(RLIMIT_NPROC, &limit) == 0 && limit.rlim_cur < LONG_MAX) {
    consider(static_cast<long>(limit.rlim_cur), "ulimit -u");
  }
  // Each thread needs two mappings: its stack and a guard page.
  consider(read_limit("/proc/sys/vm/max_map_count") / 2, "sysctl vm.max_map_count");
  return lowest;
}

void require_threads(int ranks) {
  if (ranks <= kFewRanks) return;
  if (const ThreadLimit limit = thread_limit(); ranks >= limit.threads) {
    throw BackendError(
        fmt::format("{} ranks need a thread each, but this machine allows fewer than {}; raise {}, "
                    "or lower \"world_size\"",
                    ranks, limit.threads, limit.setting));
  }
}

void run_on_threads(std::span<const int> ranks, const std::function<void(int)>& run_rank) {
  if (ranks.size() == 1) return run_rank(0);
  const ProcessIdentity several_ranks(std::nullopt);
  std::promise<bool> start_signal;
  const std::shared_future<bool> all_started = start_signal.get_future();
  std::vector<std::jthread> threads;
  threads.reserve(ranks.size());
  try {
    for (int i = 0; i < std::ssize(ranks); ++i) {
      threads.emplace_back([&run_rank, i, rank = ranks[i], all_started] {
        if (!all_started.get()) return;
        pthread_setname_np(pthread_self(), fmt::format("rank {}", rank).c_str());
        const ExitWatch exit_watch(rank);
        run_rank(i);
      });
    }
  } catch (const std::exception& error) {
    start_signal.set_value(false);
    const std::size_t started = threads.size();
    threads.clear();  // This frees memory, which formatting the message may need.
    throw BackendError(fmt::format(
        "{} ranks need a thread each, but the system allowed only {} ({}); look at ulimit -u, "
        "ulimit -v and {}, or lower \"world_size\"",
        ranks.size(), started, error.what(), thread_limit().setting));
  }
  start_signal.set_value(true);
}

}  // namespace rankwise::detail

// Implements close_at_exit.hpp. It keeps a list of the process's ranks for a handler of on_exit(),
// which unlike atexit() learns the status.

#include "close_at_exit.hpp"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "rankwise/detail/diagnosis/call_errors.hpp"
#include "rankwise/detail/never_destroyed.hpp"
#include "rankwise/detail/util/process_exit.hpp"

namespace rankwise::detail {
namespace {

struct RanksToClose {
  /// The process that last added a rank. A child that is forked from it has nothing to close.
  std::atomic<pid_t> process = 0;
  std::mutex mutex;
  std::vector<std::weak_ptr<Rank>> ranks;
  /// The ranks of finish_at_exit(), each with its thread.
  std::vector<std::pair<std::weak_ptr<Rank>, std::thread::id>> lone_ranks;
  std::atomic<bool> finisher_failed = false;
};

RanksToClose& ranks_to_close() { return never_destroyed<RanksToClose>(); }

/// Finishes the background work of a rank that exit() does not close.
void finish_unclosed(const std::shared_ptr<Rank>& rank, RanksToClose& list) {
  if (!rank || rank->ended()) return;
  for (const std::exception_ptr& error : rank->run_finishers()) {
    std::fprintf(stderr, "rankwise: %s\n", text_of(error).c_str());
    list.finisher_failed = true;
  }
}

[[noreturn]] void exit_with_failure() {
  std::fflush(nullptr);
  std::_Exit(EXIT_FAILURE);
}

// The ranks close side by side, because each may wait for another of this process.
void close_ranks_on_exit(int status, void* /*unused*/) {
  RanksToClose& list = ranks_to_close();
  if ((status & 0xff) != 0 || list.process != getpid()) return;
  process_is_exiting = true;
  const std::scoped_lock lock(list.mutex);
  std::vector<std::future<std::exception_ptr>> outcomes;
  for (const std::weak_ptr<Rank>& known : list.ranks) {
    std::shared_ptr<Rank> rank = known.lock();
    if (!rank) continue;
    std::fflush(stdout);  // A launcher may end this process while it waits.
    outcomes.push_back(std::async([&list, rank = std::move(rank)] {
      const std::exception_ptr cause = rank->close_at_exit();
      finish_unclosed(rank, list);
      return cause;
    }));
  }
  for (std::future<std::exception_ptr>& outcome : outcomes) {
    if (const std::exception_ptr cause = outcome.get()) {
      std::fprintf(stderr, "rankwise: %s\n", text_of(cause).c_str());
      exit_with_failure();
    }
  }
  for (const auto& [known, thread] : list.lone_ranks) {
    if (thread == std::this_thread::get_id()) finish_unclosed(known.lock(), list);
  }
  if (list.finisher_failed) exit_with_failure();
}

// Exit handlers run in reverse order. This one is registered before any of the program's, which may
// therefore still make calls, or close a Process themselves.
[[gnu::constructor(101)]] void register_closing_handler() { on_exit(close_ranks_on_exit, nullptr); }

}  // namespace

void close_at_exit(const std::shared_ptr<Rank>& rank) {
  RanksToClose& list = ranks_to_close();
  const std::scoped_lock lock(list.mutex);
  list.process = getpid();
  std::erase_if(list.ranks, [](const std::weak_ptr<Rank>& known) { return known.expired(); });
  list.ranks.push_back(rank);
}

void finish_at_exit(const std::shared_ptr<Rank>& rank) {
  RanksToClose& list = ranks_to_close();
  const std::scoped_lock lock(list.mutex);
  list.process = getpid();
  std::erase_if(list.lone_ranks, [](const auto& known) { return known.first.expired(); });
  list.lone_ranks.emplace_back(rank, std::this_thread::get_id());
}

void fail_exit_after_finisher_error(Rank& rank) {
  for (auto& finisher : rank.helper_state().finishers) {
    finisher = [finish = std::move(finisher)] {
      std::vector<std::exception_ptr> errors = finish();
      if (!errors.empty()) ranks_to_close().finisher_failed = true;
      return errors;
    };
  }
}

}  // namespace rankwise::detail

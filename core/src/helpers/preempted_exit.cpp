// Implements preempted_exit.hpp with a handler of std::terminate().

#include "helpers/preempted_exit.hpp"

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <set>

#include "rankwise/detail/never_destroyed.hpp"
#include "rankwise/preemption.hpp"

namespace rankwise::detail {
namespace {

struct ExitState {
  std::mutex mutex;
  std::condition_variable changed;
  std::multiset<std::thread::id> unsaved;
  bool exiting = false;
  std::atomic<int> exceptions = 0;
  std::atomic<std::terminate_handler> previous = nullptr;
};

ExitState& exit_state() { return never_destroyed<ExitState>(); }

bool terminates_for_preemption() {
  const std::exception_ptr cause = std::current_exception();
  // Before version 14, GCC may not set the current exception when one leaves a noexcept function.
  if (!cause) return std::uncaught_exceptions() == 1 && exit_state().exceptions > 0;
  try {
    std::rethrow_exception(cause);
  } catch (const Preempted&) {
    return true;
  } catch (...) {
    return false;
  }
}

[[noreturn]] void exit_if_preempted() {
  ExitState& state = exit_state();
  if (!terminates_for_preemption()) {
    if (const std::terminate_handler previous = state.previous) previous();
    std::abort();
  }
  std::unique_lock lock(state.mutex);
  // Only one thread may call exit(). Any other one waits here for the end of the process.
  state.changed.wait(lock, [&] {
    return !state.exiting &&
           state.unsaved.size() == state.unsaved.count(std::this_thread::get_id());
  });
  state.exiting = true;
  lock.unlock();
  std::exit(kPreemptedStatus);
}

}  // namespace

UnsavedRank::UnsavedRank() {
  const std::scoped_lock lock(exit_state().mutex);
  exit_state().unsaved.insert(thread_);
}

UnsavedRank::~UnsavedRank() {
  ExitState& state = exit_state();
  const std::scoped_lock lock(state.mutex);
  state.unsaved.erase(state.unsaved.find(thread_));
  state.changed.notify_all();
}

PreemptedExit::PreemptedExit() {
  static std::once_flag installed;
  std::call_once(installed, [] { exit_state().previous = std::set_terminate(exit_if_preempted); });
  ++exit_state().exceptions;
}

PreemptedExit::~PreemptedExit() { --exit_state().exceptions; }

}  // namespace rankwise::detail

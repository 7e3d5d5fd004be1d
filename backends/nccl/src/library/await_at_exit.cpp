// This file implements await_at_exit(). Exit handlers run in the reverse order of their
// registration, so ours runs before those of CUDA and NCCL.

#include "library/await_at_exit.hpp"

#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <memory>
#include <utility>

namespace rankwise::nccl {
namespace {

constexpr std::chrono::seconds kAbortExitLimit{5};

struct PendingAborts {
  std::vector<std::future<void>> aborts;
  pid_t process = getpid();  ///< A forked child inherits the handler, but not the aborts' threads.
};

void await_pending_aborts(int /*status*/, void* argument) {
  const std::unique_ptr<PendingAborts> pending(static_cast<PendingAborts*>(argument));
  if (pending->process != getpid()) return;
  // The handlers of all worlds share one deadline.
  static const auto deadline = std::chrono::steady_clock::now() + kAbortExitLimit;
  for (const std::future<void>& abort : pending->aborts) abort.wait_until(deadline);
}

}  // namespace

void await_at_exit(std::vector<std::future<void>> aborts) {
  std::erase_if(aborts, [](const std::future<void>& abort) {
    return abort.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
  if (!aborts.empty()) on_exit(await_pending_aborts, new PendingAborts{std::move(aborts)});
}

}  // namespace rankwise::nccl

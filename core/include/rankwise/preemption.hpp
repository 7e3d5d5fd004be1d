// This header lets a job save its state and end when a scheduler asks it to, by a signal. Most
// programs call train::Checkpoints::save_if_preempted() instead. docs/preemption.md shows both.

#pragma once

#include <functional>
#include <initializer_list>
#include <memory>
#include <source_location>
#include <string>
#include <utility>

#include "rankwise/process_group.hpp"

namespace rankwise {

/// The exit status of a process that was preempted and has saved its state. It is EX_TEMPFAIL of
/// <sysexits.h>, which asks the caller to try again later.
constexpr int kPreemptedStatus = 75;

/// Says that a preempted job has saved its state, and that its world has ended well. run() and
/// run_elastic() throw it too, even if the rank's function has caught it. If nothing catches it
/// there, the process exits with kPreemptedStatus.
///
/// It is no std::exception, so that a program's handlers of errors do not take it for one.
class Preempted {
 public:
  /// This constructor is no part of the interface.
  Preempted(std::string message, std::shared_ptr<void> handlers)
      : message_(std::move(message)), handlers_(std::move(handlers)) {}

  /// Says which rank was asked to end, and how.
  const char* what() const noexcept { return message_.c_str(); }

 private:
  std::string message_;
  // The signals stay handled while this lives, so that a repeated one does not change the status.
  std::shared_ptr<void> handlers_;
};

/// Collective on the whole world: if any rank has been asked to end, all ranks run `save`, close
/// the world as the end of their function would, and throw Preempted. Otherwise it only costs one
/// small allreduce on the host, which waits for no GPU. `save` may make calls. If it throws, so
/// does this function, and the request stays. Throws a UsageError if the group lacks some ranks.
///
/// From the first call until the world ends, SIGTERM asks the process to end. So do SIGUSR1 and
/// SIGUSR2, unless the program has a handler for them. A handler that the program had for SIGTERM
/// still runs, and an ignored signal stays ignored. The simulator's fault Preempt asks too.
void save_if_preempted(const ProcessGroup& world, const std::function<void()>& save,
                       CallSite site = std::source_location::current());

/// Handles the signals of save_if_preempted(), and also `more_signals`, from now until the process
/// ends. Call it at the start of main(), and a signal before the first step waits for that step. A
/// handler that the program had for one of `more_signals` still runs. Throws a UsageError for a
/// signal that cannot be handled, or that reports a fault of the program, such as SIGSEGV.
void watch_for_preemption(std::initializer_list<int> more_signals = {});

}  // namespace rankwise

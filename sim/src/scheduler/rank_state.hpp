// The state through which one simulated rank and the scheduler communicate. The rank's thread owns
// it while the rank runs, and the scheduler owns it while all ranks are parked. The fields that the
// watchdog reads are also guarded by the World's mutex.

#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checks/race_guard.hpp"
#include "matching/mirrors.hpp"
#include "network/virtual_time.hpp"
#include "rankwise/detail/operation/signature.hpp"
#include "scheduler/faults.hpp"
#include "scheduler/running_kernels.hpp"
#include "scheduler/semaphore.hpp"

namespace rankwise::sim {

/// Why a rank's thread is parked.
enum class ParkReason {
  None,
  Wait,     ///< It waits until its request ends.
  Hold,     ///< It waits until its request's data has moved, and its clock stays where it is.
  Kernels,  ///< It waits for kernels whose ends depend on its unfinished calls.
  Sleep,    ///< It sleeps until the world's clock reaches its deadline.
  Idle,     ///< It is in a polling loop that gets nowhere until the clock moves.
  Abort,    ///< It has aborted, and waits until the world has failed.
  Crash,    ///< A fault has crashed it, and it waits until the world has failed.
  Finish,   ///< It has finished, and waits until all other ranks have.
};

/// A request that a rank has submitted, at its own time.
struct Submission {
  Time time;
  std::shared_ptr<Request> request;
  std::shared_ptr<RequestTiming> timing;  ///< It may be null, as in a PostedCall.
  std::vector<PostedCall> of_absent;      ///< The calls that absent ranks make with it.
};

struct RankState {
  /// The rank's own virtual time. Declared compute moves it ahead of the world's clock.
  Time clock{};
  /// The world's time when the rank was last woken from a Hold. Its deadlines count from there, if
  /// that is later than its clock.
  Time held_until{};
  /// The requests that the rank has submitted since it was last woken.
  std::vector<Submission> outbox;
  ParkReason park_reason = ParkReason::None;
  /// Set for Wait and Hold, and for Idle unless the rank polls only an event.
  const Request* awaited = nullptr;
  /// The timing of that request. It is set for Hold, and may be for Wait.
  RequestTiming* awaited_timing = nullptr;
  Time deadline{};  ///< Set for Wait, Hold, Sleep and Idle.
  /// For Hold, it may say what the rank cannot do until then.
  std::function<std::string()> held_back;
  /// For Kernels, it says whether the rank can go on.
  std::function<bool()> kernels_done;
  /// For Idle, the earliest time at which something that the rank polls is known to end.
  std::optional<Time> alarm;
  /// The requests that the rank has tested since it last did anything else.
  std::set<const Request*> polled;
  /// How many polls in a row the rank has made while the clock could not move.
  int idle_polls = 0;
  /// How many of those polls were counted in advance. The rank may make them without parking.
  int polls_before_parking = 0;
  std::exception_ptr cause;  ///< Set for Abort and Crash.
  /// It is null unless the calls of the rank's GPU slow its kernels.
  RunningKernels* kernels = nullptr;
  /// How many calls that follow a stream of that GPU have not ended.
  std::size_t gpu_calls = 0;
  Faults* faults = nullptr;  ///< Its entry in the world's table. It is null for an absent rank.
  Mirrors mirrors;
  OriginalRequests originals;
  Semaphore wakeup;  ///< The rank's thread sleeps on it while it is parked.

  // The World's mutex guards these two and `park_reason`, because the watchdog reads them while the
  // rank runs.
  bool running = true;
  std::optional<detail::Signature> last_call;
};

}  // namespace rankwise::sim

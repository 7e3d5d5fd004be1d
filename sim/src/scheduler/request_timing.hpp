// The times of one request, for a rank that may let its host run ahead of that request. The rank's
// thread owns it while the rank runs, and the scheduler owns it while all ranks are parked.

#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "gpu/vector_clock.hpp"
#include "network/virtual_time.hpp"
#include "rankwise/primitive.hpp"

namespace rankwise::sim {

struct RequestTiming : std::enable_shared_from_this<RequestTiming> {
  /// The request as the scheduler got it.
  std::shared_ptr<Request> request;
  /// Its calls start no earlier. It is empty until the work that they follow has a known end.
  std::optional<Time> ready = Time::zero();
  /// Whether each call is complete, with its data moved, as soon as it has been matched. Its time
  /// then runs on by itself. Otherwise both happen at the end of that time.
  bool completes_early = false;
  /// Whether it follows a stream of the rank's GPU, and so counts as that GPU's work.
  bool follows_gpu = false;

  /// When the last call ended or failed. It is empty until the scheduler's clock has got there.
  std::optional<Time> end;
  bool failed = false;
  /// The scheduler calls it when it has set `end`.
  std::function<void()> on_end;

  // Only the scheduler uses the rest.
  std::size_t ended_calls = 0;
  Time latest_end{};
  std::vector<std::uint64_t> flows;  ///< The ids of the flows that its calls have joined.
  /// For PeerRaceCheck: the GPU work that precedes this request, and that which precedes its
  /// partners' calls.
  WorldClock sent;
  WorldClock received;
};

inline void end_request(RequestTiming& timing, Time time, bool failed) {
  timing.end = time;
  timing.failed = failed;
  if (timing.on_end) std::exchange(timing.on_end, nullptr)();
}

}  // namespace rankwise::sim

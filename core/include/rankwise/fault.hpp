// This header declares Fault, a failure or a slowdown that the simulator injects on purpose. Tests
// list faults in Config::Sim, and the other backends ignore them.

#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <vector>

namespace rankwise {

/// One fault for the simulator to inject. Its ranks count in the world. It begins at `at_call` or
/// at `at_time`, or at the start of the run if neither is set. Under run_elastic(), it names
/// members by their ids, counts calls and time over all generations, and fires once.
struct Fault {
  /// What goes wrong.
  enum class Kind {
    Crash,     ///< The rank is lost, and all calls fail with a PeerError that names it.
    Stall,     ///< The rank freezes, and so do its calls in flight.
    SlowRank,  ///< The rank's elapse() takes `factor` times as long.
    SlowLink,  ///< Calls that involve both the rank and `peer` take `factor` times as long.
    CutLink,   ///< Calls that involve both the rank and `peer` make no progress.
    FlipBit,   ///< In the rank's next call that moves data, one bit arrives wrong.
    /// The rank crashes. Under run_elastic(), a newcomer then starts in its place after `duration`.
    Restart,
    Partition,  ///< Nothing passes between the rank's `side` of the network and the other ranks.
    Preempt,    ///< The rank is asked to save a checkpoint and end, as by SIGTERM.
  };

  Kind kind = Kind::Crash;
  /// The rank that the fault affects.
  int rank = 0;
  /// The fault begins when the rank makes this call. Calls count from 1, over all the
  /// rank's groups.
  std::optional<std::int64_t> at_call;
  /// The fault begins at this virtual time.
  std::optional<std::chrono::nanoseconds> at_time;
  /// How long the fault lasts. If it is empty, the fault never ends. Crash, FlipBit and Preempt
  /// take none. A Restart without one starts its newcomer at once.
  std::optional<std::chrono::nanoseconds> duration;
  /// The other end of a SlowLink or a CutLink. If it is empty, all the rank's links are affected.
  std::optional<int> peer;
  /// The slowdown, which is at least 1. SlowRank and SlowLink require it.
  std::optional<double> factor;
  /// The bit that FlipBit inverts, counted from the first bit of the output, modulo the number of
  /// its bits. If it is empty, it is 0.
  std::optional<std::int64_t> bit;
  /// The other ranks on the rank's side of a Partition.
  std::vector<int> side;
  /// In place of `at_call` and `at_time`, the fault begins when the member is about to send this
  /// message of the protocol that decides the generations of run_elastic(). Messages count from 1,
  /// over the member's life. This reaches the moments of the start and of a recovery.
  std::optional<std::int64_t> at_message;

  bool operator==(const Fault&) const = default;
};

}  // namespace rankwise

#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

namespace rankwise {

/// Something that goes wrong on purpose, on the simulator. Ranks count in the world.
struct Fault {
  enum class Kind {
    Crash,     ///< The rank is lost: a PeerError that names it.
    Stall,     ///< The rank freezes, and with it its calls in flight.
    SlowRank,  ///< Its declared compute takes `factor` times as long.
    SlowLink,  ///< So do the calls that have both the rank and `peer` among their members.
    CutLink,   ///< Those calls make no progress.
    FlipBit,   ///< In the next call that moves data, one bit arrives wrong.
  };

  Kind kind = Kind::Crash;
  int rank = 0;  ///< Whom it strikes.
  /// It begins as the rank makes this call, counted from 1 over all its groups; or at this virtual
  /// time; or, with neither, at the start.
  std::optional<std::int64_t> at_call;
  std::optional<std::chrono::nanoseconds> at_time;
  /// Not for Crash and FlipBit. Empty: for ever.
  std::optional<std::chrono::nanoseconds> duration;
  /// SlowLink and CutLink. Empty: all other ranks.
  std::optional<int> peer;
  /// SlowRank and SlowLink need it. At least 1.
  std::optional<double> factor;
  /// FlipBit: counted from the output's first, and modulo their number. Empty: 0.
  std::optional<std::int64_t> bit;

  bool operator==(const Fault&) const = default;
};

}  // namespace rankwise

#pragma once

// Pure functions from calls to the errors that describe them, so that all backends use one wording.
// Ranks in these messages count in the world.

#include <span>
#include <string>
#include <vector>

#include "rankwise/detail/signature.hpp"
#include "rankwise/errors.hpp"
#include "rankwise/primitive.hpp"

namespace rankwise::detail {

/// "rank 3", or "ranks 0-2, 5".
std::string format_ranks(std::vector<int> ranks);

/// "allreduce #12 (sum) at train.cpp:88"
std::string describe(const Request& request);

/// For calls that met, and do not all agree. Blames those outside the largest party.
MismatchError mismatch_error(std::span<const Signature> calls);

/// For a rank that wrote into a buffer of `call`, or that made a `later` call on its memory.
RaceError overwrite_error(const Operation& call);
RaceError overlap_error(const Operation& call, const Operation& later);

/// Calls that cannot finish until `awaited` ranks join them.
struct Stall {
  std::vector<Signature> calls;
  std::vector<int> awaited;
};

/// `finished` are the ranks whose function has returned. Both errors blame the awaited ranks.
DeadlockError deadlock_error(std::span<const Stall> stalls, std::span<const int> finished);
TimeoutError timeout_error(const Request& overdue, std::span<const Stall> stalls);

}  // namespace rankwise::detail

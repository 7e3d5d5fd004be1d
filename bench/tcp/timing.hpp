// Times the calls of several libraries against each other, for the TCP benchmark. All ranks must
// call these functions together, and all get the same results.

#pragma once

#include "library.hpp"

namespace bench_tcp {

enum class Timing {
  /// As the OSU benchmarks time a collective: each call alone, with the library's own barrier
  /// between the calls and outside the timing. A run's time is the mean over its calls and ranks.
  Alone,
  /// A run's calls follow each other directly. Its time is that of the slowest rank, for one call.
  BackToBack
};

/// One library's algorithms for an op, and its barrier.
struct Candidate {
  std::vector<Call> algorithms;
  Call barrier;
};

struct Result {
  /// The median over the runs of the time of one call.
  double seconds = 0;
  /// The median over the runs of this candidate's time divided by the first candidate's.
  double ratio = 0;
};

/// Picks the fastest algorithm of each candidate in a short trial. Those then take turns, each with
/// a run of about 3 ms or of one call, for 0.3 s and at least 5 runs each. It returns a result for
/// each candidate. Every candidate must have an algorithm.
std::vector<Result> time_in_turns(std::span<const Candidate> candidates, Timing timing);

}  // namespace bench_tcp

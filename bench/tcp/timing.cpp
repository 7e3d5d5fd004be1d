// Implements timing.hpp. The ranks combine their times through MPI, outside all timing.

#include "timing.hpp"

#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "../median.hpp"

namespace bench_tcp {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kSecondsPerRun = 0.003;
constexpr double kSecondsPerTrial = 0.03;
constexpr double kSecondsInAll = 0.3;
constexpr std::size_t kMinRuns = 5;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

double across_ranks(double value, MPI_Op op) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, op, MPI_COMM_WORLD);
  return value;
}

/// Returns the time that the clock shows for an empty interval. It is a large share of the shortest
/// calls, and would draw their ratios towards 1 if it were not subtracted.
double clock_overhead() {
  std::vector<double> times(101);
  for (double& time : times) time = seconds_since(Clock::now());
  return median(times);
}

/// Makes runs of one algorithm, and keeps their times.
class Runner {
 public:
  Runner(Call call, Call barrier, Timing timing)
      : call_(std::move(call)), barrier_(std::move(barrier)), timing_(timing) {}

  /// Makes one run, and returns how long it took with its barriers. The next run's number of calls
  /// follows from that.
  double run() {
    const Clock::time_point begin = Clock::now();
    // The first barrier takes the library's threads out of their sleep, so ranks leave it unevenly.
    barrier_();
    barrier_();
    const Clock::time_point start = Clock::now();
    times_.push_back(timing_ == Timing::Alone ? time_alone() : time_back_to_back());
    const double each = across_ranks(seconds_since(start), MPI_MAX) / count_;
    count_ = static_cast<int>(std::clamp(kSecondsPerRun / each, 1.0, 100.0 * count_));
    return across_ranks(seconds_since(begin), MPI_MAX);
  }

  /// Makes runs for a short while, which also finds their number of calls. It returns the shortest
  /// time, and keeps none.
  double trial() {
    double spent = 0;
    while (times_.size() < kMinRuns && spent < kSecondsPerTrial) spent += run();
    return std::ranges::min(std::exchange(times_, {}));
  }

  const std::vector<double>& times() const { return times_; }

 private:
  double time_alone() const {
    double sum = 0;
    for (int i = 0; i < count_; ++i) {
      const Clock::time_point start = Clock::now();
      call_();
      sum += seconds_since(start);
      barrier_();
    }
    return across_ranks(sum / count_ - clock_overhead(), MPI_SUM) / across_ranks(1, MPI_SUM);
  }

  double time_back_to_back() const {
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < count_; ++i) call_();
    return across_ranks(seconds_since(start) / count_, MPI_MAX);
  }

  Call call_;
  Call barrier_;
  Timing timing_;
  int count_ = 1;  // The number of calls in the next run.
  std::vector<double> times_;
};

Runner fastest_of(const Candidate& candidate, Timing timing) {
  std::vector<Runner> runners;
  std::vector<double> times;
  times.reserve(candidate.algorithms.size());
  for (const Call& call : candidate.algorithms)
    times.push_back(runners.emplace_back(call, candidate.barrier, timing).trial());
  return runners.at(std::ranges::min_element(times) - times.begin());
}

}  // namespace

std::vector<Result> time_in_turns(std::span<const Candidate> candidates, Timing timing) {
  std::vector<Runner> runners;
  runners.reserve(candidates.size());
  for (const Candidate& candidate : candidates) runners.push_back(fastest_of(candidate, timing));
  double spent = 0;
  while (runners.front().times().size() < kMinRuns || spent < kSecondsInAll) {
    for (Runner& runner : runners) spent += runner.run();
  }
  std::vector<Result> results;
  for (const Runner& runner : runners) {
    std::vector<double> ratios(runner.times().size());
    std::ranges::transform(runner.times(), runners.front().times(), ratios.begin(), std::divides());
    results.push_back({median(runner.times()), median(ratios)});
  }
  return results;
}

}  // namespace bench_tcp

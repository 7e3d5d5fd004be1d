// Sets up the fit of a cluster as a least-squares problem, and minimizes it from many starting
// points. Their random offsets have a fixed seed, so the same input gives the same cluster.

#include "calibrate/network/fit.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <random>
#include <tuple>

#include "calibrate/least_squares.hpp"
#include "rankwise/detail/cost.hpp"

namespace rankwise::cli {
namespace {

using detail::TuningParameter;

/// How strongly each kind of constant is kept near its starting value. Changing a constant by a
/// factor of e costs as much as this relative error in one row. The hardware's constants have the
/// lower weights, so that they absorb the error that all algorithms have in common.
constexpr double kTuningPriorWeight = 0.2;
constexpr double kLatencyPriorWeight = 0.1;
constexpr double kBandwidthPriorWeight = 0.002;

/// The cost model takes the cheapest of several algorithms, which gives the loss many local minima.
/// The search therefore starts from up to this many points.
constexpr std::size_t kMaxStarts = 150;
/// With many rows there are fewer starts, so that a fit takes only seconds.
constexpr std::size_t kMaxRowsTimesStarts = 100'000;

/// Returns the traffic pattern of the row's call for a size of one byte. A ring step is modelled by
/// its slowest transfer. That is the one from the last rank to rank 0, which crosses nodes if any
/// transfer does.
sim::Pattern unit_pattern(const Measurement& row, Cluster cluster) {
  cluster.ranks_per_node = row.ranks_per_node.value_or(cluster.ranks_per_node);
  std::vector<int> members(row.ranks);
  std::iota(members.begin(), members.end(), 0);
  if (row.kind == CallKind::Send) members = {row.ranks - 1, 0};
  sim::Pattern pattern = sim::pattern_of({row.kind, members, 1}, cluster);
  pattern.uses = {};
  return pattern;
}

std::vector<sim::Pattern> patterns_of(std::span<const Measurement> rows, const Cluster& cluster) {
  std::map<std::tuple<CallKind, int, std::optional<int>>, sim::Pattern> units;
  std::vector<sim::Pattern> patterns;
  for (const Measurement& row : rows) {
    const std::tuple key(row.kind, row.ranks, row.ranks_per_node);
    if (!units.contains(key)) units[key] = unit_pattern(row, cluster);
    sim::Pattern& pattern = patterns.emplace_back(units[key]);
    pattern.bytes = row.bytes;
    for (double& bytes : pattern.busiest) bytes *= row.bytes;
  }
  return patterns;
}

/// Maps a cluster's constants to the solver's variables, which are their logarithms.
class FitVariables {
 public:
  FitVariables(const Cluster& like, bool within_nodes, bool keep_bandwidths)
      : cluster(like), tuning(detail::tuning_of(like)) {
    cluster.tuning.clear();
    for (const TuningParameter& parameter : detail::tuning_parameters()) {
      if (parameter.algorithms == like.algorithms &&
          (within_nodes || parameter.scope == TuningParameter::Scope::Network))
        add(parameter.value_in(tuning), 1e-4, parameter.max, kTuningPriorWeight);
    }
    if (within_nodes) add(link_latency_, 1, 3.6e12, kLatencyPriorWeight);
    add(nic_latency_, 1, 3.6e12, kLatencyPriorWeight);
    if (keep_bandwidths) return;
    add(cluster.link.bandwidth, 1, 1e18, kBandwidthPriorWeight);
    add(cluster.nic.bandwidth, 1, 1e18, kBandwidthPriorWeight);
  }

  void assign(const Vector& x, bool rounded = false) {
    for (std::size_t i = 0; i < x.size(); ++i)
      *values_[i] = rounded ? three_digits(std::exp(x[i])) : std::exp(x[i]);
    cluster.link.latency = std::chrono::nanoseconds(std::llround(link_latency_));
    cluster.nic.latency = std::chrono::nanoseconds(std::llround(nic_latency_));
  }

  Cluster cluster;
  detail::Tuning tuning;
  LeastSquaresProblem problem;

 private:
  void add(double& value, double lower_bound, double upper_bound, double prior_weight) {
    values_.push_back(&value);
    problem.prior.push_back(std::log(std::clamp(value, lower_bound, upper_bound)));
    problem.prior_weight.push_back(prior_weight);
    problem.lower_bound.push_back(std::log(lower_bound));
    problem.upper_bound.push_back(std::log(upper_bound));
  }

  double link_latency_ = static_cast<double>(cluster.link.latency.count());
  double nic_latency_ = static_cast<double>(cluster.nic.latency.count());
  std::vector<double*> values_;
};

}  // namespace

std::vector<double> predict(const Cluster& cluster, std::span<const Measurement> rows) {
  const detail::Tuning tuning = detail::tuning_of(cluster);
  std::vector<double> seconds;
  for (const sim::Pattern& pattern : patterns_of(rows, cluster))
    seconds.push_back(sim::estimate(pattern, cluster, tuning).total());
  return seconds;
}

Cluster fit(const Cluster& like, std::span<const Measurement> rows, bool keep_bandwidths) {
  if (rows.empty()) return like;
  const std::vector<sim::Pattern> patterns = patterns_of(rows, like);
  FitVariables variables(like, std::ranges::count(patterns, 1, &sim::Pattern::nodes) > 0,
                         keep_bandwidths);
  bool use_relative_error = false;
  LeastSquaresProblem& problem = variables.problem;
  problem.errors = [&](const Vector& x) {
    variables.assign(x);
    Vector errors(rows.size());
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const double ratio =
          std::max(sim::estimate(patterns[i], variables.cluster, variables.tuning).total(), 1e-12) /
          rows[i].seconds;
      errors[i] = use_relative_error ? ratio - 1 : std::log(ratio);
    }
    return errors;
  };

  // The first pass minimizes the logarithm of predicted over measured time. The relative error is
  // nearly flat where a prediction is far too low, so it would give the solver no direction there.
  const Vector rough = minimize(problem, problem.prior);
  use_relative_error = true;
  Vector best = minimize(problem, rough);
  std::minstd_rand random(1);
  for (std::size_t start = 1; start < std::min(kMaxStarts, kMaxRowsTimesStarts / rows.size());
       ++start) {
    Vector x = start % 2 == 0 ? best : rough;
    for (std::size_t i = 0; i < x.size(); ++i) {
      const double shift = static_cast<double>(random()) / std::minstd_rand::max() - 0.5;
      x[i] = std::clamp(x[i] + shift, problem.lower_bound[i], problem.upper_bound[i]);
    }
    x = minimize(problem, x);
    if (problem.loss(x) < problem.loss(best)) best = x;
  }

  variables.assign(best, /*rounded=*/true);
  for (const TuningParameter& parameter : detail::tuning_parameters()) {
    if (parameter.algorithms == like.algorithms)
      variables.cluster.tuning[std::string(parameter.name)] = parameter.value_in(variables.tuning);
  }
  return variables.cluster;
}

}  // namespace rankwise::cli

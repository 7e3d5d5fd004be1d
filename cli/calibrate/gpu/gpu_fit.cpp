// Implements gpu_fit.hpp. The variables are the logarithms of the constants, and the errors are
// those of the times, so both count relatively.

#include "calibrate/gpu/gpu_fit.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "calibrate/least_squares.hpp"

namespace rankwise::cli {
namespace {

using detail::GpuTuning;
using detail::GpuTuningParameter;
using Timings = std::vector<OperatorTiming>;

/// A timing is evidence for a constant if it follows at least this share of a change of it.
constexpr double kLeastSensitivity = 0.08;
/// The pull towards the values that the fit starts from, which decides where the timings do not.
constexpr double kGpuPriorWeight = 0.5;

Vector predicted_with(const Cluster& cluster, const GpuTuning& tuning, const Timings& timings) {
  GpuTuning burst = tuning;
  burst.sustained_efficiency = 1;
  GpuTuning kernels = burst;
  kernels.gap = 0;
  const std::array<sim::KernelModel, 3> by_method{
      {{cluster, kernels}, {cluster, burst}, {cluster, tuning}}};
  Vector predicted;
  predicted.reserve(timings.size());
  for (const OperatorTiming& timing : timings) {
    const sim::KernelModel& model = by_method.at(static_cast<std::size_t>(timing.method));
    double seconds = 1e-12;  // It keeps the logarithm finite on an ideal GPU.
    for (const auto& [kernel, count] : timing.kernels) seconds += count * model.seconds(kernel);
    predicted.push_back(seconds);
  }
  return predicted;
}

Vector weighted_errors(Vector predicted, const Timings& timings) {
  for (std::size_t i = 0; i < timings.size(); ++i)
    predicted[i] = timings[i].weight * std::log(predicted[i] / timings[i].seconds);
  return predicted;
}

Timings with_weight(Timings timings) {
  std::erase_if(timings, [](const OperatorTiming& timing) { return timing.weight == 0; });
  return timings;
}

bool is_short(const OperatorTiming& timing) { return timing.seconds < kShortestForRates; }

Timings long_ones(Timings timings) {
  std::erase_if(timings, is_short);
  return timings;
}

/// Returns whether the constant's cost grows with the size of a kernel.
bool is_rate(std::string_view name) {
  return name.ends_with("efficiency") || name == "strided_element" || name == "tile_overhead" ||
         name == "attention_score";
}

bool has_evidence(const GpuTuningParameter& parameter, const Cluster& cluster,
                  const Timings& timings, const Vector& predicted) {
  // These two show only in the difference between two methods of measuring.
  const auto all_use = [&](TimingMethod method, bool used) {
    return std::ranges::all_of(timings,
                               [&](const auto& t) { return (t.method == method) == used; });
  };
  if (parameter.name == "gap" && all_use(TimingMethod::Kernels, false)) return false;
  if (parameter.name == "sustained_efficiency" && all_use(TimingMethod::Training, true))
    return false;
  constexpr double kChange = 0.1;
  GpuTuning changed = detail::gpu_tuning_of(cluster);
  changed.*parameter.member *= std::exp(-kChange);
  const Vector after = predicted_with(cluster, changed, timings);
  for (std::size_t i = 0; i < timings.size(); ++i) {
    // A timing of little weight cannot move a constant against the prior.
    const double weight = std::min(1.0, timings[i].weight * 10);
    if (weight * std::abs(std::log(after[i] / predicted[i])) > kLeastSensitivity * kChange)
      return true;
  }
  return false;
}

/// Fits the constants that have evidence and are not `kept`, and returns their names.
std::set<std::string> fit_constants(Cluster& cluster, const Timings& used,
                                    const std::set<std::string>& kept) {
  const GpuTuning start = detail::gpu_tuning_of(cluster);
  const Vector predicted = predict_operators(cluster, used);
  std::vector<GpuTuningParameter> free;
  LeastSquaresProblem problem;
  for (const GpuTuningParameter& parameter : detail::gpu_tuning_parameters()) {
    if (kept.contains(std::string(parameter.name)) ||
        !has_evidence(parameter, cluster, used, predicted))
      continue;
    free.push_back(parameter);
    problem.prior.push_back(std::log(start.*parameter.member));
    problem.prior_weight.push_back(kGpuPriorWeight);
    problem.lower_bound.push_back(std::log(1e-6));
    problem.upper_bound.push_back(std::log(parameter.max));
  }
  if (free.empty()) return {};
  problem.errors = [&](const Vector& x) {
    GpuTuning tuning = start;
    for (std::size_t i = 0; i < free.size(); ++i) tuning.*free[i].member = std::exp(x[i]);
    return weighted_errors(predicted_with(cluster, tuning, used), used);
  };
  const Vector best = minimize(problem, problem.prior);
  std::set<std::string> fitted;
  for (std::size_t i = 0; i < free.size(); ++i) {
    const std::string& name = *fitted.emplace(free[i].name).first;
    cluster.gpu.tuning[name] = three_digits(std::exp(best[i]));
  }
  return fitted;
}

}  // namespace

std::vector<double> predict_operators(const Cluster& cluster, const Timings& timings) {
  return predicted_with(cluster, detail::gpu_tuning_of(cluster), timings);
}

bool fit_gpu_peaks(Cluster& cluster, const Timings& timings) {
  const Timings used = long_ones(with_weight(timings));
  if (used.empty()) return false;
  // The variables scale the bandwidth, the rates of 16 bits, and the other rates.
  const auto scaled = [&](const Vector& x) {
    Cluster result = cluster;
    result.gpu.bandwidth *= std::exp(x[0]);
    for (auto& [dtype, rate] : result.gpu.flops) rate *= std::exp(x[dtype.ends_with("16") ? 1 : 2]);
    return result;
  };
  const LeastSquaresProblem problem{
      [&](const Vector& x) { return weighted_errors(predict_operators(scaled(x), used), used); },
      Vector(3, 0), Vector(3, 0.01), Vector(3, -5), Vector(3, 3)};
  cluster = scaled(minimize(problem, problem.prior));
  cluster.gpu.bandwidth = three_digits(cluster.gpu.bandwidth);
  for (auto& [dtype, rate] : cluster.gpu.flops) rate = three_digits(rate);
  return true;
}

GpuTuningFit fit_gpu_tuning(Cluster& cluster, const Timings& timings,
                            const std::set<std::string>& kept) {
  const Timings used = with_weight(timings);
  const Timings long_timings = long_ones(used);
  const Vector predicted = predict_operators(cluster, used);
  const Vector predicted_long = predict_operators(cluster, long_timings);
  GpuTuningFit result;
  std::set<std::string> kept_and_too_short = kept;
  std::set<std::string> kept_and_rates = kept;
  for (const GpuTuningParameter& parameter : detail::gpu_tuning_parameters()) {
    if (!is_rate(parameter.name) || !kept_and_rates.emplace(parameter.name).second) continue;
    if (has_evidence(parameter, cluster, long_timings, predicted_long)) continue;
    kept_and_too_short.emplace(parameter.name);
    if (has_evidence(parameter, cluster, used, predicted)) result.too_short.emplace(parameter.name);
  }
  // A trace's many short kernels could outweigh its long ones, so they fit only the other
  // constants.
  Timings for_rates = used;
  std::erase_if(for_rates, [](const auto& timing) { return timing.is_traced && is_short(timing); });
  result.fitted = fit_constants(cluster, for_rates, kept_and_too_short);
  if (for_rates.size() < used.size())
    result.fitted.merge(fit_constants(cluster, used, kept_and_rates));
  return result;
}

}  // namespace rankwise::cli

// Implements find_drift(). Weights that differ right after a step prove nothing, because the
// program may go on to average or broadcast them. So a difference counts only once the weights are
// used.

#include "drift/diagnosis.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "rankwise/detail/text.hpp"

namespace rankwise::train {
namespace {

enum class DriftCause { NeverReduced, Changed, Scaled, Options, State, Skipped, Written };

/// The step after which two ranks' weights first differed. One of the two ranks may lack it.
struct Drift {
  DriftCause cause;
  std::array<const ParameterStep*, 2> steps;
};

/// Returns the factor that turns the sample `a` into `b`, if there is one.
std::optional<double> factor_between(const GradientSample& a, const GradientSample& b) {
  if (a.size < 2 || a.size != b.size) return std::nullopt;
  const double factor = b.elements[0].value / a.elements[0].value;
  const bool fits = std::ranges::equal(a.elements, b.elements, [&](const auto& x, const auto& y) {
    return x.index == y.index && std::abs(x.value * factor - y.value) <= 1e-5 * std::abs(y.value);
  });
  return fits ? std::optional(factor) : std::nullopt;
}

bool is_scaled(const ParameterStep& a, const ParameterStep& b) {
  return std::abs(factor_between(a.sample, b.sample).value_or(1) - 1) > 1e-5;
}

/// Returns whether the samples differ by no more than the error of 16-bit arithmetic.
bool differ_by_rounding(const GradientSample& a, const GradientSample& b) {
  return std::ranges::equal(a.elements, b.elements, [](const auto& x, const auto& y) {
    return x.index == y.index && std::abs(x.value - y.value) <= 1e-2 * std::abs(y.value);
  });
}

/// Returns false for a gradient such as that of an absolute value, which ranks share by chance.
bool has_several_magnitudes(const GradientSample& sample) {
  return std::ranges::any_of(std::span(sample.elements).first(sample.size), [&](const auto& other) {
    return std::abs(other.value) != std::abs(sample.elements[0].value);
  });
}

/// Explains two steps that began with equal weights, and ended with different ones.
Drift explain_steps(const ParameterStep& a, const ParameterStep& b) {
  using enum DriftCause;
  if (a.gradient == b.gradient)
    return {a.call->options == b.call->options ? State : Options, {&a, &b}};
  if (a.is_local || b.is_local) return {NeverReduced, {&a, &b}};
  return {is_scaled(a, b) ? Scaled : Changed, {&a, &b}};
}

/// Finds the step that only one rank took, if their last steps were in different intervals.
std::optional<Drift> find_skipped_step(const StepInterval& x, const StepInterval& y) {
  if (x.index > y.index && x.step) return Drift{DriftCause::Skipped, {x.step.get(), nullptr}};
  if (y.index > x.index && y.step) return Drift{DriftCause::Skipped, {nullptr, y.step.get()}};
  return std::nullopt;
}

/// Explains the steps of the current interval, which began with equal weights. A mistake at a
/// learning rate of 0 changes only the optimizer's state, and shows in the weights a step later.
Drift explain_current(const ReplicaHistory& a, const ReplicaHistory& b) {
  const Drift drift = explain_steps(*a.current.step, *b.current.step);
  if (drift.cause != DriftCause::State) return drift;
  const StepInterval& x = a.earlier;
  const StepInterval& y = b.earlier;
  if (const std::optional<Drift> skipped = find_skipped_step(x, y)) return *skipped;
  const bool gradients_differed = x.step && y.step && x.step->gradient != y.step->gradient;
  return gradients_differed ? explain_steps(*x.step, *y.step) : drift;
}

/// Explains why the weights differed already before the steps of the current interval.
Drift explain_earlier(const ReplicaHistory& a, const ReplicaHistory& b) {
  const StepInterval& x = a.earlier;
  const StepInterval& y = b.earlier;
  if (const std::optional<Drift> skipped = find_skipped_step(x, y)) return *skipped;
  if (x.weights != y.weights) {
    if (x.step && y.step && x.step->before == y.step->before && x.step->after != y.step->after)
      return explain_steps(*x.step, *y.step);
    if (x.local_step || y.local_step)
      return {DriftCause::NeverReduced, {x.local_step.get(), y.local_step.get()}};
  }
  return {DriftCause::Written, {a.current.step.get(), b.current.step.get()}};
}

/// Finds replicas that were stepped apart, although their gradient was not reduced even once.
std::optional<Drift> find_bypassed_reduction(const ReplicaHistory& a, const ReplicaHistory& b) {
  const ParameterStep* x = a.current.local_step.get();
  const ParameterStep* y = b.current.local_step.get();
  if (!a.is_final || a.current.index > 0 || x == nullptr || y == nullptr) return std::nullopt;
  if (x->before != y->before || x->after == y->after) return std::nullopt;
  return explain_steps(*x, *y);
}

std::optional<Drift> find_declared_drift(const ReplicaHistory& a, const ReplicaHistory& b) {
  if (a.weights == b.weights) return std::nullopt;
  if (a.current.local_step || b.current.local_step) return find_bypassed_reduction(a, b);
  const ParameterStep* x = a.current.step.get();
  const ParameterStep* y = b.current.step.get();
  // Under local SGD, even the first step after a reduction may be a local one.
  const bool may_be_local = a.has_local_steps || b.has_local_steps;
  if (x != nullptr && y != nullptr) {
    if (x->after == y->after || (may_be_local && x->gradient != y->gradient)) return std::nullopt;
    return x->before == y->before ? explain_current(a, b) : explain_earlier(a, b);
  }
  // If the weights of a rank without a step have changed, it has an optimizer of its own.
  // At the end of the world, only the interval before can show that.
  const ReplicaHistory& idle = x == nullptr ? a : b;
  const bool steps_unseen = idle.changed_without_step || idle.current.weights != idle.weights;
  if (x == y || may_be_local || steps_unseen) return std::nullopt;
  return Drift{DriftCause::Skipped, {x, y}};
}

/// Returns whether the last step but one of `late` is the last step of `other`.
bool is_one_step_late(const ReplicaHistory& late, const ReplicaHistory& other) {
  const ParameterStep& own = *late.earlier.step;
  const ParameterStep& next = *other.current.step;
  return own.gradient == next.gradient && own.gradient != other.earlier.step->gradient &&
         own.call->calls.all == next.call->calls.all;
}

/// Ranks that apply one gradient to different weights must have reduced it, so they are replicas.
std::optional<Drift> find_inferred_drift(const ReplicaHistory& a, const ReplicaHistory& b) {
  const ParameterStep& x = *a.earlier.step;
  const ParameterStep& y = *b.earlier.step;
  const ParameterStep& next = *a.current.step;
  if (x.before != y.before || next.before == b.current.step->before) return std::nullopt;
  if (x.unscaled && x.unscaled == y.unscaled && is_scaled(x, y))
    return Drift{DriftCause::Scaled, {&x, &y}};
  if (is_one_step_late(a, b)) return Drift{DriftCause::Skipped, {nullptr, &y}};
  if (is_one_step_late(b, a)) return Drift{DriftCause::Skipped, {&x, nullptr}};
  if (next.gradient != b.current.step->gradient || next.sample.size == 0) return std::nullopt;
  const bool may_be_intended = x.is_local || y.is_local || differ_by_rounding(x.sample, y.sample) ||
                               !has_several_magnitudes(next.sample);
  if (x.gradient != y.gradient && may_be_intended) return std::nullopt;
  return explain_earlier(a, b);
}

/// Returns the options or the element of the gradient in which `own` differs from `other`.
std::string difference_text(const ParameterStep& own, const ParameterStep& other) {
  std::vector<std::string> parts;
  const auto differing = std::ranges::mismatch(own.sample.elements, other.sample.elements).in1;
  if (own.gradient != other.gradient && differing < own.sample.elements.begin() + own.sample.size)
    parts.push_back(fmt::format("gradient[{}] {:.7g}", differing->index, differing->value));
  for (const OptimizerOption& option : own.call->options) {
    if (std::ranges::count(other.call->options, option) == 0)
      parts.push_back(fmt::format("{} {}", option.name, option.value));
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string step_rows(const Drift& drift, const std::array<int, 2>& ranks) {
  std::array<std::string, 2> cells;
  for (std::size_t i = 0; i < 2; ++i) {
    const ParameterStep* step = drift.steps[i];
    if (step == nullptr) continue;
    cells[i] = fmt::format("{} #{}", step->call->function, step->call->number);
    const ParameterStep* other = drift.steps[1 - i];
    if (const std::string text = other != nullptr ? difference_text(*step, *other) : "";
        !text.empty()) {
      cells[i] += "  " + text;
    }
  }
  std::string rows;
  for (std::size_t i = 0; i < 2; ++i) {
    rows += fmt::format("  rank {:<{}}  ", ranks[i], std::to_string(ranks[1]).size());
    rows += drift.steps[i] == nullptr
                ? "no step\n"
                : fmt::format("{:<{}}  {}\n", cells[i], std::max(cells[0].size(), cells[1].size()),
                              detail::location_of(drift.steps[i]->call->site));
  }
  return rows;
}

std::string cause_and_hint(const Drift& drift, const std::array<int, 2>& ranks) {
  const auto [x, y] = drift.steps;
  switch (drift.cause) {
    case DriftCause::NeverReduced:
      return "the step used a gradient that was never reduced\n"
             "hint: call compute_gradients before each step, and give the optimizer "
             "replicas.parameters(); after local steps, average the weights";
    case DriftCause::Changed:
      return "the gradients differ, so they were changed after their reduction, or reduced over "
             "another group\n"
             "hint: add a rank's own terms before the reduction, and reduce over all replicas";
    case DriftCause::Scaled:
      return fmt::format(
          "the gradients were scaled by different factors: that of rank {} is {:.6g} times that of "
          "rank {}\n"
          "hint: clip and unscale by one factor on all ranks, as a GradientGuard does if its group "
          "holds the whole model",
          ranks[1], factor_between(x->sample, y->sample).value(), ranks[0]);
    case DriftCause::Options:
      return x->call->options[0] == y->call->options[0]
                 ? "the optimizers' options differ\nhint: give all ranks the same options"
                 : "the learning rates differ\n"
                   "hint: set the rate on all ranks, and from values that they share, such as a "
                   "loss that has been reduced";
    case DriftCause::State:
      return "the optimizers' states differ, since the weights, gradients and options were equal\n"
             "hint: load or reset the optimizer's state on all ranks, and take the same steps on "
             "all, also at a learning rate of 0";
    case DriftCause::Skipped:
      return fmt::format(
          "rank {} skipped the step\n"
          "hint: decide on all ranks together whether to step, as GradientGuard::admit does",
          ranks[x == nullptr ? 0 : 1]);
    case DriftCause::Written:
      break;
  }
  return "the weights were written outside the optimizer, and differed already before this step\n"
         "hint: load or change the weights in the same way on all ranks, or broadcast them "
         "afterwards";
}

/// Returns the shell pattern that matches only `name`.
std::string pattern_for(const std::string& name) {
  std::string pattern;
  for (const char letter : name) {
    const bool special = letter == '*' || letter == '?' || letter == '[';
    pattern += special ? fmt::format("[{}]", letter) : std::string(1, letter);
  }
  return pattern;
}

}  // namespace

std::optional<DriftFinding> find_drift(const ReplicaHistory& a, const ReplicaHistory& b) {
  const std::optional<Drift> drift =
      a.declared ? find_declared_drift(a, b) : find_inferred_drift(a, b);
  if (!drift) return std::nullopt;
  DriftFinding finding;
  std::int64_t number = 0;
  for (const ParameterStep* step : drift->steps) {
    if (step == nullptr) continue;
    finding.lines.push_back(detail::location_of(step->call->site));
    number = std::max(number, step->call->number);
  }
  const std::array ranks{a.rank, b.rank};
  finding.text = fmt::format(
      "replicas drift apart: {} differs between ranks {} and {} after step {}\n{}cause: {}\n"
      "to switch this check off, add {} or {} to the config's sim.ignore",
      detail::quote(a.name), a.rank, b.rank, number, step_rows(*drift, ranks),
      cause_and_hint(*drift, ranks), detail::quote(kDriftCheck),
      detail::quote(fmt::format("{}:{}", kDriftCheck, pattern_for(a.name))));
  return finding;
}

}  // namespace rankwise::train

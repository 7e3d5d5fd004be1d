// The small jobs (see rankwise/detail/kernel.hpp) that make a step's decisions where the parameters
// are. Each leaves a function of updates.hpp in memory, which the kernels after it apply to the
// elements. The host runs the same code. It is also compiled by nvcc, through kernels.cu.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>

#include "optimizers/powers.hpp"
#include "optimizers/updates.hpp"
#include "rankwise/detail/kernel.hpp"
#include "rankwise/detail/pack.hpp"

namespace rankwise::train {

/// A learning rate, and how often the program had set one by then.
struct LearningRate {
  double value = 0;
  std::int64_t version = 0;
};

/// Stores a learning rate for the steps that were captured before it was set.
struct SetRateJob {
  LearningRate rate;
  LearningRate* stored;
  std::int64_t count = 1;

  RANKWISE_ELEMENT void run(std::int64_t first, std::int64_t /*stride*/) const {
    if (first == 0) *stored = rate;
  }
};

/// A rule gives the update of one parameter's next step.
struct SgdRule {
  using Update = SgdUpdate;

  double momentum;
  double weight_decay;

  RANKWISE_ELEMENT Update update(double rate, std::int64_t /*t*/) const {
    return {rate, momentum, weight_decay};
  }
};

struct AdamWRule {
  using Update = AdamWUpdate;

  detail::BiasCorrection first;
  detail::BiasCorrection second;
  double epsilon;
  double weight_decay;

  RANKWISE_ELEMENT Update update(double rate, std::int64_t t) const {
    return {.beta1 = first.base,
            .beta2 = second.base,
            .epsilon = epsilon,
            .kept = 1 - rate * weight_decay,
            .step_size = rate / first.at(t),
            .root_correction = std::sqrt(second.at(t))};
  }
};

/// Decides for each of `count` parameters whether it is stepped, counts its step, and stores its
/// update.
template <class Rule>
struct BeginStepJob {
  struct Item {
    std::int64_t index;
    const std::int64_t* uses;  ///< Unless it is null, 0 means that the parameter was not used.
  };

  Rule rule;
  LearningRate rate;
  // Each of the next three may be null.
  const LearningRate* later_rate;
  const std::uint32_t* failed;
  const std::uint8_t* condition;
  // These two have an element for each index.
  std::int64_t* steps;
  typename Rule::Update* updates;
  // So have these two, which are null unless a gradient has 16 bits. The first holds the factors
  // that a GradientGuard has left, and each of those serves one step.
  double* next_factors;
  double* factors;
  std::array<Item, detail::kMaxListBytes / sizeof(Item)> items;
  std::int64_t count;

  RANKWISE_ELEMENT void run(std::int64_t first, std::int64_t stride) const {
    const bool allowed =
        (failed == nullptr || *failed == 0) && (condition == nullptr || *condition != 0);
    const bool outdated = later_rate != nullptr && later_rate->version > rate.version;
    const double value = outdated ? later_rate->value : rate.value;
    RANKWISE_NO_UNROLL
    for (std::int64_t i = first; i < count; i += stride) {
      const auto [index, uses] = items[i];
      if (factors != nullptr) {
        factors[index] = next_factors[index];
        next_factors[index] = 1;
      }
      if (allowed && (uses == nullptr || *uses != 0)) {
        updates[index] = rule.update(value, ++steps[index]);
      } else {
        updates[index].skipped = true;
      }
    }
  }
};

/// What GradientGuard keeps on its device.
struct GuardValues {
  double loss_scale = 1;
  std::int64_t good_steps = 0;
  double scaled_norm = 0;  ///< The norm of the gradients as they are given.
  double norm = 0;
  Scale scale{1};
  bool admitted = false;
};

/// Derives the guard's other values from `scaled_norm`.
struct AdmitJob {
  GuardValues* values;
  double max_norm;
  std::int64_t growth_interval;  ///< It is 0 if the loss is not scaled.
  std::int64_t count = 1;

  RANKWISE_ELEMENT void run(std::int64_t first, std::int64_t /*stride*/) const {
    if (first != 0) return;
    constexpr double kLargest = std::numeric_limits<double>::max();
    auto& [loss_scale, good_steps, scaled_norm, norm, scale, admitted] = *values;
    norm = scaled_norm / loss_scale;
    admitted = std::fabs(norm) <= kLargest;
    if (!admitted) {
      scale = {1};
      loss_scale = loss_scale / 2 > 1 ? loss_scale / 2 : 1;
      good_steps = 0;
      return;
    }
    const double clipping = max_norm / norm;
    scale = {(clipping < 1 ? clipping : 1) / loss_scale};
    if (growth_interval > 0 && ++good_steps >= growth_interval) {
      if (2 * loss_scale <= kLargest) loss_scale *= 2;
      good_steps = 0;
    }
  }
};

}  // namespace rankwise::train

#include "rankwise/train/optimizers.hpp"

#include <fmt/format.h>

#include <cmath>
#include <limits>

#include "elementwise.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "trainable.hpp"
#include "updates.hpp"

namespace rankwise::train {
namespace {

double checked(std::string_view name, double value,
               double limit = std::numeric_limits<double>::infinity()) {
  if (std::isnan(value) || value < 0 || value >= limit) {
    throw UsageError(fmt::format("{} is {}, but must be in [0, {})", name, value, limit));
  }
  return value;
}

Parameters steppable(const Parameters& parameters) {
  Parameters result = trainable(parameters);
  for (const auto& [name, value, gradient] : result) {
    if (detail::accumulator_of(value.dtype()) != value.dtype()) {
      throw UsageError(fmt::format("parameter {} is {}; optimizers step float32 and float64 only",
                                   detail::quote(name), to_string(value.dtype())));
    }
  }
  return result;
}

std::vector<Tensor> zeros_like(const Parameters& parameters) {
  std::vector<Tensor> tensors;
  for (const Parameter& parameter : parameters) {
    const Tensor& value = parameter.value;
    tensors.push_back(Tensor::zeros(value.shape(), value.dtype(), value.device()));
  }
  return tensors;
}

}  // namespace

Sgd::Sgd(const Parameters& parameters, SgdOptions options)
    : parameters_(steppable(parameters)), options_(options) {
  set_learning_rate(options.learning_rate);
  checked("weight_decay", options.weight_decay);
  if (checked("momentum", options.momentum, 1) > 0) velocities_ = zeros_like(parameters_);
}

void Sgd::set_learning_rate(double rate) {
  options_.learning_rate = checked("learning_rate", rate);
}

void Sgd::step() {
  const SgdUpdate update{options_.learning_rate, options_.momentum, options_.weight_decay};
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    if (velocities_.empty()) {
      for_each_element(update, parameters_[i].value, parameters_[i].gradient);
    } else {
      for_each_element(update, parameters_[i].value, parameters_[i].gradient, velocities_[i]);
    }
  }
}

AdamW::AdamW(const Parameters& parameters, AdamWOptions options)
    : parameters_(steppable(parameters)),
      options_(options),
      means_(zeros_like(parameters_)),
      squares_(zeros_like(parameters_)) {
  set_learning_rate(options.learning_rate);
  checked("beta1", options.beta1, 1);
  checked("beta2", options.beta2, 1);
  checked("epsilon", options.epsilon);
  checked("weight_decay", options.weight_decay);
}

void AdamW::set_learning_rate(double rate) {
  options_.learning_rate = checked("learning_rate", rate);
}

void AdamW::step() {
  const auto t = static_cast<double>(++steps_);
  const AdamWUpdate update{.beta1 = options_.beta1,
                           .beta2 = options_.beta2,
                           .epsilon = options_.epsilon,
                           .kept = 1 - options_.learning_rate * options_.weight_decay,
                           .step_size = options_.learning_rate / (1 - std::pow(options_.beta1, t)),
                           .root_correction = std::sqrt(1 - std::pow(options_.beta2, t))};
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    for_each_element(update, parameters_[i].value, parameters_[i].gradient, means_[i], squares_[i]);
  }
}

}  // namespace rankwise::train

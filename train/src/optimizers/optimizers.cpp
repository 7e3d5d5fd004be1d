// Implements Sgd and AdamW. A step has the Stepper store each parameter's update, and then applies
// those to all parameters together.

#include "rankwise/train/optimizers.hpp"

#include <fmt/format.h>

#include <cmath>
#include <limits>

#include "optimizers/master_step.hpp"
#include "optimizers/powers.hpp"
#include "optimizers/stepper.hpp"
#include "optimizers/updates.hpp"
#include "parameters/trainable.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"
#include "util/elementwise.hpp"

namespace rankwise::train {
namespace {

/// Returns `value`. Throws a UsageError unless it lies in [0, limit).
double checked(std::string_view name, double value,
               double limit = std::numeric_limits<double>::infinity()) {
  if (std::isnan(value) || value < 0 || value >= limit) {
    throw UsageError(fmt::format("{} is {}, but must be in [0, {})", name, value, limit));
  }
  return value;
}

/// Returns the name of an optimizer's entry in a State. These names are part of the
/// checkpoint format.
std::string stored_name(std::string_view optimizer, const Parameter& parameter,
                        std::string_view what) {
  return fmt::format("{}/{}/{}", optimizer, parameter.name, what);
}

/// Allocates zeros for each parameter, which errors show under their stored names.
std::vector<Tensor> zeros_for(const Parameters& parameters, std::string_view optimizer,
                              std::string_view what, const CallSite& site) {
  std::vector<Tensor> tensors;
  tensors.reserve(parameters.size());
  for (const Parameter& parameter : parameters) {
    const std::string name = stored_name(optimizer, parameter, what);
    tensors.push_back(detail::zeros_like(parameter.value, site)
                          .named(detail::shorten(name, Tensor::kMaxNameBytes / 2)));
  }
  return tensors;
}

template <class Update>
std::vector<StepWatch::Planned> planned_updates(
    const detail::Stepper& stepper, const std::vector<detail::Stepper::Planned>& plans) {
  std::vector<StepWatch::Planned> planned;
  for (const auto& [updates, indices] : plans) {
    for (const std::size_t i : indices) {
      planned.push_back({i, &static_cast<const Update*>(updates.data())[i].skipped,
                         static_cast<const double*>(stepper.gradient_factor(i).data())});
    }
  }
  return planned;
}

std::vector<OptimizerOption> listed(const SgdOptions& options) {
  return {{"momentum", options.momentum}, {"weight_decay", options.weight_decay}};
}

std::vector<OptimizerOption> listed(const AdamWOptions& options) {
  return {{"beta1", options.beta1},
          {"beta2", options.beta2},
          {"epsilon", options.epsilon},
          {"weight_decay", options.weight_decay}};
}

/// Steps the parameters, with their gradients and the optimizer's own tensors.
template <class Rule, class... Kept>
void step_with(detail::Stepper& stepper,
               const std::vector<detail::Stepper::DeviceRule<Rule>>& rules, const Tensor* condition,
               std::string_view what, const CallSite& site, const Kept&... kept) {
  using Update = typename Rule::Update;
  const Parameters& parameters = stepper.parameters();
  const auto plans = stepper.begin_step(rules, condition, what, site);
  StepWatch& watch = stepper.watch();
  const bool watched = watch.is_active();
  if (watched)
    watch.before_updates(planned_updates<Update>(stepper, plans), what, stepper.captured_on(),
                         site);
  for (const auto& [updates, indices] : plans) {
    Elementwise<Update, 2 + sizeof...(Kept)> all({}, what, updates, site);
    MasterStep<Update, sizeof...(Kept)> masters(what, updates, site);
    for (const std::size_t i : indices) {
      const Update* update = static_cast<const Update*>(updates.data()) + i;
      const Parameter& parameter = parameters[i];
      has_working_value(parameter)
          ? masters.add(update, parameter, stepper.gradient_factor(i), kept[i]...)
          : all.add(update, parameter.value, parameter.gradient, kept[i]...);
    }
    all.finish();
    masters.finish();
  }
  if (watched) watch.after_updates(what, stepper.captured_on(), site);
}

}  // namespace

Sgd::Sgd(const Parameters& parameters, SgdOptions options, const CallSite& site)
    : stepper_(
          std::make_shared<detail::Stepper>(parameters, sizeof(SgdUpdate), listed(options), site)),
      options_(options) {
  set_learning_rate(options.learning_rate, site);
  checked("weight_decay", options.weight_decay);
  if (checked("momentum", options.momentum, 1) > 0)
    velocities_ = zeros_for(stepper_->parameters(), "sgd", "velocity", site);
}

void Sgd::set_learning_rate(double rate, const CallSite& site) {
  stepper_->set_learning_rate(checked("learning_rate", rate), site);
}

void Sgd::step(CallSite site) { queue_step(nullptr, "Sgd::step", site); }

void Sgd::step_if(const Tensor& condition, CallSite site) {
  queue_step(&condition, "Sgd::step_if", site);
}

void Sgd::queue_step(const Tensor* condition, std::string_view what, const CallSite& site) {
  const std::vector<detail::Stepper::DeviceRule<SgdRule>> rules(
      stepper_->devices().size(), {SgdRule{options_.momentum, options_.weight_decay}});
  velocities_.empty() ? step_with(*stepper_, rules, condition, what, site)
                      : step_with(*stepper_, rules, condition, what, site, velocities_);
}

State Sgd::state() const {
  const Parameters& parameters = stepper_->parameters();
  State state;
  for (std::size_t i = 0; i < velocities_.size(); ++i)
    state.add(stored_name("sgd", parameters[i], "velocity"), velocities_[i], parameters[i].part);
  return detail::as_optimizer_state(std::move(state));
}

AdamW::AdamW(const Parameters& parameters, AdamWOptions options, const CallSite& site)
    : stepper_(std::make_shared<detail::Stepper>(parameters, sizeof(AdamWUpdate), listed(options),
                                                 site)),
      options_(options),
      means_(zeros_for(stepper_->parameters(), "adamw", "mean", site)),
      squares_(zeros_for(stepper_->parameters(), "adamw", "square", site)) {
  set_learning_rate(options.learning_rate, site);
  checked("beta1", options.beta1, 1);
  checked("beta2", options.beta2, 1);
  checked("epsilon", options.epsilon);
  checked("weight_decay", options.weight_decay);
  for (const Device& device : stepper_->devices()) {
    powers_.push_back(std::make_shared<detail::PowerTable>(options.beta1, device, site));
    powers_.push_back(std::make_shared<detail::PowerTable>(options.beta2, device, site));
  }
}

void AdamW::set_learning_rate(double rate, const CallSite& site) {
  stepper_->set_learning_rate(checked("learning_rate", rate), site);
}

void AdamW::step(CallSite site) { queue_step(nullptr, "AdamW::step", site); }

void AdamW::step_if(const Tensor& condition, CallSite site) {
  queue_step(&condition, "AdamW::step_if", site);
}

void AdamW::queue_step(const Tensor* condition, std::string_view what, const CallSite& site) {
  std::vector<detail::Stepper::DeviceRule<AdamWRule>> rules;
  for (std::size_t i = 0; i < powers_.size(); i += 2) {
    const detail::PowerTable& first = *powers_[i];
    const detail::PowerTable& second = *powers_[i + 1];
    rules.push_back(
        {{first.correction(), second.correction(), options_.epsilon, options_.weight_decay},
         {first.table(), second.table()}});
  }
  step_with(*stepper_, rules, condition, what, site, means_, squares_);
}

State AdamW::state() const {
  State state;
  for (std::size_t i = 0; i < means_.size(); ++i) {
    const Parameter& parameter = stepper_->parameters()[i];
    // An empty parameter is left out, because under sharding no rank would count its steps.
    if (parameter.value.numel() == 0) continue;
    state.add(stored_name("adamw", parameter, "mean"), means_[i], parameter.part);
    state.add(stored_name("adamw", parameter, "square"), squares_[i], parameter.part);
    state.add(stored_name("adamw", parameter, "steps"), stepper_->steps(i));
  }
  return detail::as_optimizer_state(std::move(state));
}

}  // namespace rankwise::train

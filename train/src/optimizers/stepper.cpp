// Implements Stepper. A step passes its learning rate to the kernel by value. A captured step also
// reads a rate from the GPU's memory, and takes that one if it was set later.

#include "optimizers/stepper.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "parameters/parts.hpp"
#include "parameters/trainable.hpp"
#include "rankwise/detail/group/internal_group.hpp"
#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/memory.hpp"
#include "util/capture.hpp"
#include "util/read_back.hpp"

namespace rankwise::detail {
namespace {

void check_condition(const Tensor& condition, std::string_view what, const CallSite& site) {
  if (condition.dtype() != DType::Bool || condition.numel() != 1 ||
      condition.device() == Device::meta()) {
    throw UsageError(fmt::format("{} at {}: the condition must be one bool with a value, not {}",
                                 what, location_of(site), to_string(condition)));
  }
  check_local_read(condition, what, site);
}

template <class T>
T* address_unless_empty(const Tensor& tensor) {
  return tensor.numel() == 0 ? nullptr : static_cast<T*>(tensor.data());
}

}  // namespace

Stepper::Stepper(const train::Parameters& parameters, std::size_t update_bytes,
                 std::vector<train::OptimizerOption> options, const CallSite& site)
    : parameters_(train::steppable(parameters)), watch_(parameters_, std::move(options)) {
  const std::size_t rows = parameters_.size();
  for (const train::Parameter& parameter : parameters_) {
    const bool on_gpu = is_gpu(parameter.value.device());
    const Device device = on_gpu ? parameter.value.device() : Device::cpu();
    const auto found = std::ranges::find(memories_, device, &DeviceMemory::device);
    memory_of_.push_back(found - memories_.begin());
    if (found != memories_.end()) continue;
    memories_.push_back({device, Tensor::zeros({}, DType::UInt32, device, site),
                         Tensor::zeros({sizeof(train::LearningRate)}, DType::UInt8, device, site),
                         Tensor::zeros({rows}, DType::Int64, device, site),
                         Tensor::zeros({rows, update_bytes}, DType::UInt8, device, site)});
  }
  for (std::size_t i = 0; i < rows; ++i) {
    if (is_scaled_by_optimizer(parameters_[i].gradient)) offer_factor(i, site);
  }
}

void Stepper::offer_factor(std::size_t index, const CallSite& site) {
  DeviceMemory& memory = memories_[memory_of_[index]];
  if (memory.factors.numel() == 0) {
    memory.next_factors = Tensor::full({parameters_.size()}, 1.0).to(memory.device, site);
    memory.factors = Tensor::zeros({parameters_.size()}, DType::Float64, memory.device, site);
  }
  const train::Parameter& parameter = parameters_[index];
  offered_factors_.push_back(std::make_shared<GradientFactor>(
      GradientFactor{.gradient = train::without_padding(parameter.gradient, parameter.part),
                     .factor = train::scalar_at(memory.next_factors, index)}));
  statuses_->add_factor(offered_factors_.back());
}

std::vector<Device> Stepper::devices() const {
  std::vector<Device> all(memories_.size());
  std::ranges::transform(memories_, all.begin(), &DeviceMemory::device);
  return all;
}

Tensor Stepper::steps(std::size_t index) const {
  return train::scalar_at(memories_[memory_of_[index]].steps, index);
}

Tensor Stepper::gradient_factor(std::size_t index) const {
  if (!is_scaled_by_optimizer(parameters_[index].gradient)) return {};
  return train::scalar_at(memories_[memory_of_[index]].factors, index);
}

void Stepper::set_learning_rate(double rate, const CallSite& site) {
  if (std::ranges::any_of(memories_, train::is_capturing, &DeviceMemory::device)) {
    throw UsageError(
        "set_learning_rate cannot be captured into a CUDA graph, because every launch would set "
        "the same rate\nhint: call it between the graph's launches");
  }
  const train::LearningRate next{rate, rate_.version + 1};
  if (!graphs_.expired()) release_after_graphs(memories_.front().device);
  if (!graphs_.expired()) {
    const DeviceMemory& memory = memories_.front();
    if (!Driver::state_of(Stream::current(memory.device))) {
      throw UsageError(
          "set_learning_rate must be ordered with the launches of the CUDA graph that holds this "
          "optimizer's step, but the default stream is current\nhint: call it within a StreamScope "
          "of the stream on which you launch the graph");
    }
    queue_job(
        train::SetRateJob{next, static_cast<train::LearningRate*>(memory.later_rate.data())},
        memory.device, [&] { return Kernel{"set_learning_rate", {}, {memory.later_rate}}; }, site);
  }
  rate_ = next;
  watch_.set_learning_rate(rate);
}

std::vector<std::size_t> Stepper::parameters_to_step(std::string_view what,
                                                     const CallSite& site) const {
  std::vector<std::size_t> indices;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const train::Parameter& parameter = parameters_[i];
    if (statuses_->is_used(parameter, what, site)) {
      check_local_read(parameter.gradient, what, site);
      check_local_write(parameter.value, what, site);
      check_local_write(parameter.working_value, what, site);
      indices.push_back(i);
    }
    statuses_->require_final(parameter.gradient, what, site);
  }
  return indices;
}

bool Stepper::note_capture(std::string_view what, const CallSite& site) {
  if (std::ranges::none_of(memories_, train::is_capturing, &DeviceMemory::device)) return false;
  if (memories_.size() > 1) {
    throw UsageError(fmt::format(
        "{} at {}: it cannot be captured into a CUDA graph, because its parameters are "
        "on both {} and {}",
        what, location_of(site), to_string(memories_[0].device), to_string(memories_[1].device)));
  }
  std::shared_ptr<void> held = graphs_.lock();
  if (!held) graphs_ = held = std::make_shared<DeviceMemory>(memories_.front());
  keep_with_graph(Stream::current(memories_.front().device), held);
  return true;
}

Tensor Stepper::queue_failure_flag() const {
  for (const DeviceMemory& memory : memories_) {
    if (is_gpu(memory.device) && failure_check_.queue(memory.failed)) return memory.failed;
  }
  return {};
}

template <class Rule>
void Stepper::queue_decisions(const DeviceMemory& memory, const DeviceRule<Rule>& rule,
                              const Flags& flags, const Planned& plan, std::string_view what,
                              const CallSite& site) const {
  const Tensor later_rate = train::is_capturing(memory.device) ? memory.later_rate : Tensor();
  train::BeginStepJob<Rule> job{
      .rule = rule.rule,
      .rate = rate_,
      .later_rate = address_unless_empty<train::LearningRate>(later_rate),
      .failed = address_unless_empty<std::uint32_t>(flags.failed),
      .condition = address_unless_empty<std::uint8_t>(flags.condition),
      .steps = static_cast<std::int64_t*>(memory.steps.data()),
      .updates = static_cast<typename Rule::Update*>(memory.updates.data()),
      .next_factors = address_unless_empty<double>(memory.next_factors),
      .factors = address_unless_empty<double>(memory.factors)};
  const auto declare = [&] {
    Kernel kernel{fmt::format("begin {}", what),
                  {flags.condition, flags.failed, later_rate, rule.tables[0], rule.tables[1]},
                  {memory.steps, memory.updates, memory.next_factors, memory.factors}};
    for (const auto& item : std::span(job.items).first(job.count))
      kernel.reads.push_back(statuses_->use_count(parameters_[item.index].gradient));
    return kernel;
  };
  for (const std::size_t i : plan.indices) {
    const Tensor uses = statuses_->use_count(parameters_[i].gradient);
    job.items[job.count++] = {static_cast<std::int64_t>(i),
                              address_unless_empty<std::int64_t>(uses)};
    if (job.count < std::ssize(job.items) && i != plan.indices.back()) continue;
    queue_job(job, memory.device, declare, site);
    job.count = 0;
  }
}

template <class Rule>
std::vector<Stepper::Planned> Stepper::begin_step(const std::vector<DeviceRule<Rule>>& rules,
                                                  const Tensor* condition, std::string_view what,
                                                  const CallSite& site) {
  const std::vector<std::size_t> indices = parameters_to_step(what, site);
  if (condition != nullptr) check_condition(*condition, what, site);
  captured_ = note_capture(what, site);
  if (condition != nullptr && condition->device() == Device::cpu()) {
    if (captured_) {
      throw UsageError(fmt::format("{} at {}: a CUDA graph cannot read a condition on the host",
                                   what, location_of(site)));
    }
    if (*static_cast<const std::uint8_t*>(condition->data()) == 0) return {};
    condition = nullptr;
  }
  const Tensor failure_flag = queue_failure_flag();

  std::vector<Planned> planned;
  for (std::size_t m = 0; m < memories_.size(); ++m) {
    const DeviceMemory& memory = memories_[m];
    Flags flags;
    if (failure_flag.numel() > 0) flags.failed = failure_flag.to(memory.device, site);
    if (condition != nullptr)
      flags.condition = train::scalar_on(memory.device, *condition, true, site);
    Planned& plan = planned.emplace_back(Planned{memory.updates});
    plan.indices.reserve(indices.size());
    std::ranges::copy_if(indices, std::back_inserter(plan.indices),
                         [&](std::size_t i) { return memory_of_[i] == m; });
    queue_decisions(memory, rules[m], flags, plan, what, site);
  }
  return planned;
}

template std::vector<Stepper::Planned> Stepper::begin_step(
    const std::vector<DeviceRule<train::SgdRule>>&, const Tensor*, std::string_view,
    const CallSite&);
template std::vector<Stepper::Planned> Stepper::begin_step(
    const std::vector<DeviceRule<train::AdamWRule>>&, const Tensor*, std::string_view,
    const CallSite&);

}  // namespace rankwise::detail

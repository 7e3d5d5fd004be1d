// Implements watches.hpp. A step costs four hashes of each parameter's size, or five if a guard
// scales the gradients.

#include "drift/watches.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <functional>

#include "drift/diagnosis.hpp"
#include "drift/monitor.hpp"
#include "parameters/trainable.hpp"
#include "rankwise/detail/group/internal_group.hpp"
#include "rankwise/detail/group/rank.hpp"
#include "rankwise/detail/hash.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "util/capture.hpp"

namespace rankwise::train {
namespace {

/// Returns null if nothing is compared in the rank's world.
std::shared_ptr<DriftMonitor> drift_monitor_of(const detail::Rank& rank) {
  const std::shared_ptr<detail::TrainingChecks> checks = rank.training_checks();
  // Only an entry that is meant for all parameters matches the empty name.
  if (!checks || !checks->can_compare_ranks() || checks->ignores(kDriftCheck, "")) return nullptr;
  return checks->check<DriftMonitor>();
}

bool is_in_host_memory(const Tensor& tensor) {
  return tensor.numel() > 0 && detail::simulator_view(tensor).device() == Device::cpu();
}

bool is_watched(const DriftMonitor& monitor, const Parameter& parameter) {
  return !is_frozen(parameter) && is_in_host_memory(parameter.value) &&
         !monitor.checks().ignores(kDriftCheck, parameter.name);
}

Tensor borrowed_on_host(const Tensor& tensor) {
  return detail::placed_at(tensor, tensor.data(), Device::cpu());
}

std::uint64_t hash_in_place(const Tensor& tensor) {
  return detail::hash_bytes({static_cast<const char*>(tensor.data()), tensor.bytes()});
}

template <class T>
GradientSample first_nonzero(const Tensor& gradient, double factor) {
  const auto* values = static_cast<const T*>(gradient.data());
  const std::int64_t count = gradient.numel();
  GradientSample sample;
  for (std::int64_t i = 0; i < count && sample.size < sample.elements.size(); ++i) {
    if (values[i] != 0) sample.elements[sample.size++] = {i, values[i] * factor};
  }
  return sample;
}

GradientSample sample_of(const Tensor& gradient, double factor) {
  if (gradient.dtype() == DType::Float16) return first_nonzero<Float16>(gradient, factor);
  if (gradient.dtype() == DType::BFloat16) return first_nonzero<BFloat16>(gradient, factor);
  return gradient.dtype() == DType::Float64 ? first_nonzero<double>(gradient, factor)
                                            : first_nonzero<float>(gradient, factor);
}

/// Calls `work` now, or in each launch of the graph that is being captured on `gpu`.
void now_or_in_graph(const Device* gpu, std::string_view function, const CallSite& site,
                     const std::function<void()>& work) {
  if (gpu == nullptr) return work();
  detail::driver_of(*gpu).capture_function(Stream::current(*gpu),
                                           "the " + detail::kernel_text(function, site),
                                           [work](const Stream& /*stream*/) { work(); });
}

}  // namespace

struct ReplicaWatch::State {
  std::weak_ptr<detail::Rank> rank;
  std::weak_ptr<DriftMonitor> monitor;
  std::vector<std::shared_ptr<DeclaredReplica>> replicas;

  void add_reduction() const {
    const std::shared_ptr<DriftMonitor> live_monitor = monitor.lock();
    const std::shared_ptr<detail::Rank> live_rank = rank.lock();
    if (!live_monitor || !live_rank) return;
    std::vector<Tensor> in_flight = live_rank->outputs_in_flight();
    for (Tensor& output : in_flight) output = detail::simulator_view(output);
    for (const std::shared_ptr<DeclaredReplica>& replica : replicas) {
      const bool unknown = std::ranges::any_of(
          in_flight, [&](const Tensor& output) { return detail::overlap(output, replica->value); });
      live_monitor->add_reduction(
          *replica, unknown ? std::nullopt : std::optional(hash_in_place(replica->value)));
    }
  }
};

void ReplicaWatch::add(const ProcessGroup& group, int first, const Parameter& parameter) {
  detail::Rank& rank = detail::Rank::of(group);
  const std::shared_ptr<DriftMonitor> monitor = drift_monitor_of(rank);
  if (!monitor || group.size() == 1 || !is_watched(*monitor, parameter)) return;
  if (!state_) state_ = std::make_shared<State>(State{rank.weak_from_this(), monitor, {}});
  const std::uint64_t key = detail::hash_bytes(
      fmt::format("{} {} {}", detail::id_of(group), group.global_rank(first), parameter.name));
  const auto replica = std::make_shared<DeclaredReplica>();
  replica->history = {.id = monitor->next_id(rank.identity().rank, key),
                      .declared = true,
                      .name = parameter.name,
                      .rank = rank.identity().rank};
  replica->value = borrowed_on_host(parameter.value);
  replica->gradient = parameter.gradient.data();
  replica->owner = state_;
  state_->replicas.push_back(replica);
  monitor->declare(replica);
}

void ReplicaWatch::after_reduction(const Device* captured_on, const CallSite& site) const {
  if (!state_) return;
  now_or_in_graph(captured_on, "queue_gradients", site, [weak = std::weak_ptr(state_)] {
    if (const std::shared_ptr<State> state = weak.lock()) state->add_reduction();
  });
}

struct StepWatch::State {
  /// It has an id once the parameter has been stepped with a gradient that is not zero.
  struct Watched : TrackedReplica {
    bool has_id = false;
    /// Each rank's n-th optimizer of a parameter with this name has the same number.
    std::uint64_t optimizer_id = 0;
  };

  Parameters parameters;
  std::vector<OptimizerOption> options;
  std::weak_ptr<DriftMonitor> monitor;
  int rank = 0;
  std::vector<std::optional<Watched>> watched;  // For each parameter.
  std::int64_t steps = 0;
  std::vector<std::pair<std::size_t, ParameterStep>> running;

  void join(const detail::Rank& own) {
    const std::shared_ptr<DriftMonitor> found = drift_monitor_of(own);
    if (!found) return;
    monitor = found;
    rank = own.identity().rank;
    watched.assign(parameters.size(), std::nullopt);
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (!is_watched(*found, parameters[i])) continue;
      Watched& replica = watched[i].emplace();
      replica.history = {.name = parameters[i].name, .rank = rank};
      replica.optimizer_id = found->next_id(rank, detail::hash_bytes(parameters[i].name));
    }
  }

  void begin_step(const std::vector<Planned>& planned, std::string_view function,
                  const CallSite& site) {
    running.clear();
    const std::shared_ptr<DriftMonitor> live = monitor.lock();
    if (!live) return;
    const auto call = std::make_shared<const OptimizerStep>(
        OptimizerStep{++steps, function, site, options, live->checks().calls_of(rank)});
    for (const auto& [i, skipped, stored_factor] : planned) {
      if (!watched[i] || *skipped) continue;
      const Tensor& gradient = parameters[i].gradient;
      const double factor = stored_factor != nullptr ? *stored_factor : 1;
      running.emplace_back(i, ParameterStep{.call = call,
                                            .before = hash_in_place(parameters[i].value),
                                            .gradient = hash_in_place(gradient) +
                                                        std::bit_cast<std::uint64_t>(factor),
                                            .unscaled = live->take_unscaled(rank, gradient.data()),
                                            .sample = sample_of(gradient, factor)});
    }
  }

  void end_step() {
    const std::shared_ptr<DriftMonitor> live = monitor.lock();
    if (!live) return;
    for (const auto& [i, begun] : running) {
      const Parameter& parameter = parameters[i];
      const auto step = std::make_shared<ParameterStep>(begun);
      step->after = hash_in_place(parameter.value);
      live->add_declared_step(rank, parameter.value, parameter.gradient.data(), step);
      Watched& replica = *watched[i];
      if (!replica.has_id && step->sample.size == 0) continue;
      if (!std::exchange(replica.has_id, true))
        replica.history.id = inferred_id(replica.optimizer_id, parameter, *step);
      live->add_inferred_step(replica, parameter.value, step);
    }
  }

  /// Ranks get the same id if they take the same first step on the same part of a parameter.
  static std::uint64_t inferred_id(std::uint64_t optimizer_id, const Parameter& parameter,
                                   const ParameterStep& first) {
    return detail::hash_bytes(fmt::format("{} {} {} {}{}", optimizer_id, first.before,
                                          first.unscaled.value_or(first.gradient), parameter.name,
                                          position_text(parameter.part.value_or(Part()))));
  }
};

StepWatch::StepWatch(const Parameters& parameters, std::vector<OptimizerOption> options) {
  const std::shared_ptr<detail::Rank> rank = detail::rank_of_this_thread().lock();
  if (rank && !rank->simulated()) return;
  options.insert(options.begin(), {"learning_rate"});
  state_ = std::make_shared<State>();
  state_->parameters = parameters;
  state_->options = std::move(options);
  if (rank) state_->join(*rank);
}

void StepWatch::set_learning_rate(double rate) {
  if (state_) state_->options.front().value = rate;
}

bool StepWatch::is_active() {
  if (!state_) return false;
  if (state_->monitor.expired()) {
    if (const auto rank = detail::rank_of_this_thread().lock()) state_->join(*rank);
  }
  return !state_->monitor.expired();
}

void StepWatch::before_updates(std::vector<Planned> planned, std::string_view function,
                               const Device* captured_on, const CallSite& site) const {
  now_or_in_graph(captured_on, function, site,
                  [weak = std::weak_ptr(state_), planned = std::move(planned), function, site] {
                    if (const auto state = weak.lock()) state->begin_step(planned, function, site);
                  });
}

void StepWatch::after_updates(std::string_view function, const Device* captured_on,
                              const CallSite& site) const {
  now_or_in_graph(captured_on, function, site, [weak = std::weak_ptr(state_)] {
    if (const std::shared_ptr<State> state = weak.lock()) state->end_step();
  });
}

void watch_scaling(const ProcessGroup& group, const std::vector<Tensor>& gradients,
                   std::span<const double> options, const Device& device, const CallSite& site) {
  const std::shared_ptr<DriftMonitor> monitor = drift_monitor_of(detail::Rank::of(group));
  if (!monitor) return;
  std::vector<Tensor> views;
  for (const Tensor& gradient : gradients) {
    if (is_in_host_memory(gradient)) views.push_back(borrowed_on_host(gradient));
  }
  const std::uint64_t salt =
      detail::hash_bytes({reinterpret_cast<const char*>(options.data()), options.size_bytes()});
  const auto note = [weak = std::weak_ptr(monitor), views, salt,
                     rank = group.global_rank(group.rank())] {
    DriftMonitor::UnscaledGradients hashes;
    for (const Tensor& view : views) hashes[view.data()] = hash_in_place(view) + salt;
    if (const auto live = weak.lock()) live->set_unscaled(rank, std::move(hashes));
  };
  now_or_in_graph(is_capturing(device) ? &device : nullptr, "GradientGuard::admit", site, note);
}

}  // namespace rankwise::train

// Implements Replicas, which forwards each function to its GradientSync.

#include "rankwise/train/replicas.hpp"

#include "step/gradient_sync.hpp"

namespace rankwise::train {

Replicas::Replicas(std::shared_ptr<detail::GradientSync> sync) : sync_(std::move(sync)) {
  detail::add_call_observer(sync_->group(), sync_);
}

Replicas::Replicas(Replicas&&) noexcept = default;
Replicas& Replicas::operator=(Replicas&&) noexcept = default;
Replicas::~Replicas() = default;

std::int64_t Replicas::compute_gradients(const Backward& backward, CallSite site) {
  return read_samples(step(backward, false, site), site);
}

Tensor Replicas::queue_gradients(const Backward& backward, CallSite site) {
  return step(backward, true, std::move(site));
}

Tensor Replicas::step(const Backward& backward, bool queued, CallSite site) {
  std::vector<StepPass> passes(rounds());
  for (int round = 0; round < rounds(); ++round) passes[round].round = round;
  const std::vector<int>& micro_batches = sync_->assignment().micro_batches;
  const auto run_pass = [&](const StepPass& pass) {
    if (pass.round >= std::ssize(micro_batches)) return Tensor();
    return Tensor::full({}, backward(micro_batches[pass.round]));
  };
  return sync_->run({passes, queued}, run_pass, std::move(site));
}

void Replicas::add_experts(Replicas& experts, CallSite site) {
  sync_->add_experts(experts.sync_, std::move(site));
}

void Replicas::unused(std::string_view name) { sync_->unused(name); }

const Parameters& Replicas::parameters() const {
  sync_->note_listing();
  return sync_->parameters();
}

State Replicas::state() const {
  sync_->note_listing();
  return sync_->state();
}

int Replicas::rounds() const { return sync_->assignment().rounds; }

}  // namespace rankwise::train

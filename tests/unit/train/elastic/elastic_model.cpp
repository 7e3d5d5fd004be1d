// Implements ElasticModel. It computes on the host, and copies to and from the rank's device.

#include "train/elastic/elastic_model.hpp"

#include <cmath>
#include <limits>

namespace rankwise::test {
namespace {

constexpr int kElasticMicroBatches = 4;
constexpr std::int64_t kElasticWidth = 50;

std::vector<double> doubles_of(const Tensor& tensor) {
  return tensor.to(Device::cpu()).to(DType::Float64).to_vector<double>();
}

void assign_doubles(const Tensor& tensor, const std::vector<double>& values) {
  tensor.copy_from(Tensor::from(values).to(tensor.dtype()));
}

}  // namespace

ElasticModel::ElasticModel(const ProcessGroup& group, const ElasticLayout& layout)
    : layout_(layout),
      replicas_(replicate(group)),
      optimizer_(replicas_->parameters(), {.learning_rate = 0.1}),
      guard_(group, replicas_->parameters(),
             {.max_norm = 1, .loss_scale = 4, .growth_interval = 1}) {}

std::unique_ptr<train::Replicas> ElasticModel::replicate(const ProcessGroup& group) {
  train::Parameters all;
  std::vector<train::Unit> declared;
  for (const char* name : {"first", "second"}) {
    const Tensor zeros = Tensor::zeros({kElasticWidth}, layout_.dtype, group.device());
    units_.push_back({all.emplace_back(train::Parameter{name, zeros, zeros.clone()})});
    declared.push_back({name, {{name, zeros.shape(), layout_.dtype}}});
  }
  if (layout_.zero == 0) {
    return std::make_unique<train::DataParallel>(
        group, all,
        train::DataParallelOptions{
            .micro_batches = kElasticMicroBatches, .tree_order = true, .master_weights = true});
  }
  return std::make_unique<train::ShardedDataParallel>(
      group, declared, nullptr,
      train::ShardingOptions{.sharding = static_cast<train::Sharding>(layout_.zero),
                             .shard_size = layout_.shard_size,
                             .micro_batches = kElasticMicroBatches,
                             .tree_order = true});
}

void ElasticModel::use_unit(std::size_t unit, bool backward,
                            const train::ShardedDataParallel::Use& use) {
  if (layout_.zero == 0) return use(units_[unit]);
  auto& shards = static_cast<train::ShardedDataParallel&>(*replicas_);
  backward ? shards.backward(unit, use) : shards.forward(unit, use);
}

train::State ElasticModel::state() {
  train::State state = replicas_->state();
  return state.add(optimizer_.state())
      .add(guard_.state())
      .add(sampler_.state())
      .add("noise", noise_);
}

void ElasticModel::compute_gradients() {
  const double noise = noise_.uniform();
  const double scale = guard_.loss_scale();
  const double factor = scale > 4 ? std::numeric_limits<double>::infinity() : scale;
  replicas_->compute_gradients([&](int micro_batch) {
    const std::vector samples = sampler_.current(micro_batch, kElasticMicroBatches);
    for (std::size_t unit = units_.size(); unit-- > 0;) {
      use_unit(unit, true, [&](const train::Parameters& lent) {
        std::vector values = doubles_of(lent[0].value);
        double phase = noise + static_cast<double>(unit);
        for (const std::int64_t sample : samples) phase += static_cast<double>(sample);
        for (double& x : values) x = factor * std::sin(x + ++phase);
        assign_doubles(lent[0].gradient, values);
      });
    }
    return std::ssize(samples);
  });
  admitted_ = guard_.admit();
}

void ElasticModel::update() {
  if (admitted_) optimizer_.step();
  sampler_.advance();
}

std::vector<double> ElasticModel::result() {
  std::vector<double> all{guard_.loss_scale()};
  for (std::size_t unit = 0; unit < units_.size(); ++unit) {
    use_unit(unit, false, [&](const train::Parameters& lent) {
      std::ranges::copy(doubles_of(lent[0].value), std::back_inserter(all));
    });
  }
  return all;
}

std::vector<double> undisturbed_result(int steps, DType dtype) {
  return simulate(1, [&](ProcessGroup& world) {
    ElasticModel model(world, {.dtype = dtype});
    for (int step = 0; step < steps; ++step) {
      model.compute_gradients();
      model.update();
    }
    return model.result();
  })[0];
}

}  // namespace rankwise::test

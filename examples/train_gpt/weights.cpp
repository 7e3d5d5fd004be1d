// Implements weights.hpp.

#include "weights.hpp"

#include <cmath>
#include <rankwise/random.hpp>

namespace gpt {
namespace {

namespace train = rankwise::train;

train::Unit unit_of(const Module& module, const train::TensorParallel& tp, rankwise::DType dtype) {
  train::Unit unit{.name = module.name, .resident = module.kind == Module::Kind::Tied};
  for (const Weight& weight : module.weights) {
    train::Declaration& declared = unit.parameters.emplace_back(
        train::Declaration{.name = weight.name, .shape = weight.whole, .dtype = dtype});
    if (!weight.dimension) continue;
    declared.part = tp.part(weight.whole, *weight.dimension, weight.granule);
    declared.part->stored_shape = weight.stored_shape;
    declared.shape = declared.part->block;
  }
  return unit;
}

}  // namespace

Tensor initial_values(const rankwise::ProcessGroup& group, std::int64_t width,
                      const Weight& weight) {
  if (weight.name.ends_with(".bias")) return Tensor::zeros(weight.whole);
  Tensor values = Tensor::full(weight.whole, 1.0F);
  if (weight.whole.size() == 1) return values;  // It is a norm's.
  rankwise::Random random = keyed_random(group, weight.name);
  const double deviation = 0.02 * std::sqrt(768.0 / static_cast<double>(width));
  for (float& x : values.values<float>()) x = static_cast<float>(deviation * random.normal());
  return values;
}

Weights::Weights(const std::vector<Module>& modules, const rankwise::ProcessGroup& group,
                 const Layout& layout, const Settings& settings) {
  const train::TensorParallel tp(layout.mesh["tp"]);
  std::vector<train::Unit> units;
  std::vector<const Module*> owners;
  for (const Module& module : modules) {
    if (module.weights.empty() || !units_.try_emplace(module.name, units.size()).second) continue;
    units.push_back(unit_of(module, tp, settings.dtype));
    owners.push_back(&module);
  }
  const auto initialize = [&](std::size_t unit, const Parameters& p) {
    for (std::size_t i = 0; settings.initial && i < p.size(); ++i) {
      const Weight& weight = owners[unit]->weights[i];
      const Tensor whole = settings.initial(weight).to(settings.dtype).to(settings.device);
      weight.dimension ? tp.split(whole, *weight.dimension, p[i].value, weight.granule)
                       : p[i].value.copy_from(whole);
    }
  };

  const int context = layout.mesh["cp"].size();
  if (layout.is_sharded) {
    // From ZeRO 2 on, the sum over "cp" comes before those over micro-batches, whatever "dp" is.
    const int zero = std::max(settings.zero, context > 1 && settings.tree_order ? 2 : 1);
    sharded_.emplace(group, units, initialize,
                     train::ShardingOptions{.sharding = static_cast<train::Sharding>(zero),
                                            .shard_size = layout.mesh["fsdp"].size() * context,
                                            .device = settings.device,
                                            .micro_batches = settings.micro_batches,
                                            .tree_order = settings.tree_order,
                                            .context_size = context,
                                            .accumulate_in_place = !settings.tree_order});
    return;
  }
  Parameters all;
  for (const train::Unit& unit : units) {
    Parameters& p = whole_.emplace_back();
    for (const train::Declaration& d : unit.parameters) {
      p.push_back({d.name, Tensor::zeros(d.shape, d.dtype, settings.device),
                   Tensor::zeros(d.shape, d.dtype, settings.device), d.part});
    }
    initialize(whole_.size() - 1, p);
    all.insert(all.end(), p.begin(), p.end());
  }
  replicated_.emplace(group, all,
                      train::DataParallelOptions{.micro_batches = settings.micro_batches,
                                                 .tree_order = settings.tree_order,
                                                 .context_size = context,
                                                 .master_weights = true});
}

train::Replicas& Weights::replicas() {
  return sharded_ ? static_cast<train::Replicas&>(*sharded_) : replicated_.value();
}

void Weights::forward(const Module& module, const Use& use) {
  if (module.weights.empty()) return use({});
  const std::size_t unit = units_.at(module.name);
  sharded_ ? sharded_->forward(unit, use) : use(whole_[unit]);
}

void Weights::backward(const Module& module, const Use& use) {
  if (module.weights.empty()) return use({});
  const std::size_t unit = units_.at(module.name);
  if (sharded_) return sharded_->backward(unit, use);
  use(whole_[unit]);
  if (module.kind == Module::Kind::Tied) return;  // Another module may still add to its gradient.
  for (const train::Parameter& p : whole_[unit]) replicated_->ready(p.name);
}

}  // namespace gpt

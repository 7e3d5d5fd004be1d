// Implements model.hpp. Without a "pp" axis, the pipeline has one stage.

#include "model.hpp"

#include <fmt/format.h>

#include <bit>
#include <ranges>
#include <rankwise/object.hpp>

namespace gpt {
namespace {

namespace train = rankwise::train;

void require_suitable(const Sizes& sizes, const Layout& layout, const Settings& settings) {
  const rankwise::Mesh& mesh = layout.mesh;
  if (const std::int64_t pieces = std::int64_t{settings.chunks} * mesh["pp"].size();
      pieces > sizes.layers) {
    throw std::runtime_error(fmt::format("{} layers are too few for {} stages of {} chunks",
                                         sizes.layers, mesh["pp"].size(), settings.chunks));
  }
  if (mesh["tp"].size() > sizes.heads) {
    throw std::runtime_error(
        fmt::format("{} heads are too few for {} ranks of \"tp\"", sizes.heads, mesh["tp"].size()));
  }
  if (mesh["ep"].size() == 1) return;

  // A rank without a micro-batch would be missing from its experts' alltoalls.
  if (settings.tree_order && !std::has_single_bit(static_cast<unsigned>(mesh["fsdp"].size()))) {
    throw std::runtime_error(
        "with experts on several ranks, \"fsdp\" must be a power of two, or --tree-order off");
  }
  const int ranks = layout.dense_replicas.size() / mesh["cp"].size();
  const auto each = static_cast<unsigned>(settings.micro_batches / ranks);
  const bool is_even = settings.micro_batches % ranks == 0;
  if (!is_even || (settings.tree_order && !std::has_single_bit(each))) {
    throw std::runtime_error(fmt::format(
        "with experts on several ranks, --micro-batches must be {} times a {}, but it is {}", ranks,
        settings.tree_order ? "power of two" : "whole number", settings.micro_batches));
  }
}

std::vector<std::vector<Module>> chunks_of(const Sizes& sizes, const Layout& layout,
                                           const Settings& settings) {
  require_suitable(sizes, layout, settings);
  const rankwise::ProcessGroup stages = layout.mesh["pp"];
  const int pieces = stages.size() * settings.chunks;
  std::vector<std::vector<Module>> chunks;
  for (int piece = stages.rank(); piece < pieces; piece += stages.size())
    chunks.push_back(modules_of(sizes, layout, piece, pieces));
  return chunks;
}

std::vector<Module> select(const std::vector<std::vector<Module>>& chunks, bool experts) {
  std::vector<Module> modules;
  for (const Module& module : chunks | std::views::join) {
    if ((module.kind == Module::Kind::Experts) == experts) modules.push_back(module);
  }
  return modules;
}

}  // namespace

Model::Model(const Sizes& sizes, const Layout& layout, const Settings& settings)
    : sizes_(sizes),
      layout_(layout),
      settings_(settings),
      chunks_(chunks_of(sizes, layout, settings)),
      dense_(select(chunks_, false), layout.dense_replicas, layout, settings),
      pipeline_(layout.mesh["pp"],
                train::interleaved_one_f_one_b(layout.mesh["pp"].size(), replicas().rounds(),
                                               settings.chunks)) {
  if (sizes.experts == 0) return;
  Settings own = settings;
  own.micro_batches /= layout.mesh["ep"].size();
  experts_.emplace(select(chunks_, true), layout.expert_replicas, layout, own);
  replicas().add_experts(experts_->replicas());
}

Weights& Model::weights_of(const Module& module) {
  return module.kind == Module::Kind::Experts ? experts_.value() : dense_;
}

Tensor Model::forward(const Chunk& chunk, const Batch& batch, const Tensor& x,
                      std::vector<Backward>& passes) {
  Hidden hidden{x};
  for (const Module& module : chunk) {
    weights_of(module).forward(module, [&](const Parameters& p) {
      Output output = module.forward(p, batch, hidden);
      hidden = std::move(output.hidden);
      passes.push_back(std::move(output.backward));
    });
  }
  return hidden.x;
}

Tensor Model::backward(const Chunk& chunk, const Tensor& dy, std::vector<Backward> passes) {
  Hidden gradient{dy};
  for (const Module& module : chunk | std::views::reverse) {
    weights_of(module).backward(
        module, [&](const Parameters& p) { gradient = passes.back()(p, gradient); });
    passes.pop_back();  // This frees the module's activations.
  }
  return gradient.x;
}

std::int64_t Model::compute_gradients(const std::function<Batch(int)>& batch_of) {
  std::map<int, Batch> batches;
  const auto batch = [&](int index) -> const Batch& {
    if (!batches.contains(index)) batches[index] = batch_of(index);
    return batches[index];
  };
  const auto shape = [&](int index) {
    return rankwise::Shape{batch(index).ids.numel(), sizes_.width};
  };
  const rankwise::ProcessGroup pp = layout_.mesh["pp"];
  std::map<std::pair<const Chunk*, int>, std::vector<Backward>> passes;
  std::vector<train::Stage> stages;
  for (const Chunk& chunk : chunks_) {
    const bool is_first = pp.rank() == 0 && &chunk == &chunks_.front();
    const bool is_last = pp.rank() == pp.size() - 1 && &chunk == &chunks_.back();
    train::Stage& stage =
        stages.emplace_back(train::Stage{.dtype = settings_.dtype, .device = settings_.device});
    if (!is_first) stage.input_shape = shape;
    if (!is_last) stage.output_shape = shape;
    stage.forward = [&, is_last](const train::MicroBatch& b) {
      const Tensor y = forward(chunk, batch(b.index), b.input, passes[{&chunk, b.index}]);
      if (!is_last) b.output.copy_from(y);
    };
    stage.loss = [&](const train::MicroBatch& b) { return batch(b.index).ids.numel(); };
    stage.backward = [&, is_first](const train::MicroBatch& b) {
      const Tensor dx = backward(chunk, b.output_gradient, std::move(passes[{&chunk, b.index}]));
      if (!is_first) b.input_gradient.copy_from(dx);
    };
    for (const Module& module : chunk) {
      for (const Weight& weight : module.weights) stage.parameters.push_back(weight.name);
    }
  }
  return pipeline_.compute_gradients(replicas(), stages);
}

Tensor Model::logits(const Batch& batch) {
  std::vector<Backward> unused;
  return forward(chunks_.front(), batch, {}, unused);
}

std::map<std::string, Tensor> Model::gather_weights(const rankwise::ProcessGroup& world) {
  train::TensorParallel tp(layout_.mesh["tp"]);
  const bool sends = layout_.expert_replicas.rank() == 0 && layout_.mesh["tp"].rank() == 0;
  std::map<std::string, Tensor> weights;
  for (const Module& module : chunks_ | std::views::join) {
    const bool is_copy = module.kind != Module::Kind::Experts && layout_.mesh["ep"].rank() > 0;
    weights_of(module).forward(module, [&](const Parameters& p) {
      for (std::size_t i = 0; i < p.size(); ++i) {
        const Weight& weight = module.weights[i];
        const Tensor whole = Tensor::zeros(weight.whole, settings_.dtype, settings_.device);
        weight.dimension ? tp.gather(p[i].value, *weight.dimension, whole, weight.granule)
                         : whole.copy_from(p[i].value);
        if (!sends || is_copy) continue;
        weights[weight.name] =
            whole.to(rankwise::Device::cpu()).to(rankwise::DType::Float32).reshape({whole.numel()});
      }
    });
  }

  std::map<std::string, std::int64_t> lengths;
  for (const auto& [name, weight] : weights) lengths[name] = weight.numel();
  const auto all_lengths = gather_object(world, lengths, 0);
  if (!all_lengths) {
    for (const auto& [name, weight] : weights) world.send(weight, 0);
    return {};
  }
  for (int rank = 1; rank < world.size(); ++rank) {
    for (const auto& [name, length] : (*all_lengths)[rank])
      world.recv(weights[name] = Tensor::zeros({length}), rank);
  }
  return weights;
}

}  // namespace gpt

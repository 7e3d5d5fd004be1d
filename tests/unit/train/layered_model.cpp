// Implements the model of layered_model.hpp. It computes on the host, and copies to and from the
// rank's device.

#include "train/layered_model.hpp"

#include <mutex>
#include <valarray>

namespace rankwise::test {
namespace {

using train::Parameters;
using Row = std::valarray<float>;

constexpr std::int64_t kRowSize = 24;

Row row_of(const Tensor& tensor) {
  const std::vector values = tensor.to_vector<float>();
  return {values.data(), values.size()};
}

void assign_row(const Tensor& tensor, Row row) {
  tensor.copy_from(Tensor::wrap(std::span(&row[0], row.size())).reshape(tensor.shape()));
}

void add_row(const Tensor& tensor, const Row& row) { assign_row(tensor, row_of(tensor) + row); }

Row row_for(const std::string& name) {
  int seed = 0;
  for (const char c : name) seed = (31 * seed + c) % 1009;
  Row row(kRowSize);
  for (int i = 0; i < kRowSize; ++i) row[i] = 1 + std::sin(static_cast<float>(seed + 7 * i)) / 4;
  return row;
}

int samples_of(int micro_batch) { return (micro_batch + 1) % 4; }

/// Expert 1 of layer 0 never gets a token.
bool is_routed(int micro_batch, int layer, int expert) {
  return samples_of(micro_batch) > 0 && (micro_batch + layer) % 3 != expert &&
         (layer > 0 || expert == 0);
}

/// Weights of one row each, in a DataParallel or in one unit each.
class RowWeights {
 public:
  using Use = std::function<void(const train::Parameter&)>;

  RowWeights(const ProcessGroup& group, const std::vector<std::string>& names, int zero,
             int micro_batches, const LayeredRun& run)
      : names_(names) {
    std::vector<train::Unit> units;
    for (const std::string& name : names) {
      units.push_back({name, {{name, {kRowSize}}}, name == "tied"});
      model_.push_back(ones_named(name, kRowSize, group.device()));
      assign_row(model_.back().value, row_for(name));
    }
    if (zero == 0) {
      whole_.emplace(group, model_, train::DataParallelOptions{micro_batches, run.tree_order, 200});
      return;
    }
    shards_.emplace(
        group, units,
        [](std::size_t, const Parameters& p) { assign_row(p[0].value, row_for(p[0].name)); },
        train::ShardingOptions{.sharding = kZeroStages.at(zero - 1),
                               .shard_size = run.shard_size,
                               .micro_batches = micro_batches,
                               .tree_order = run.tree_order});
  }

  train::Replicas& replicas() { return whole_ ? *whole_ : static_cast<train::Replicas&>(*shards_); }
  bool has(const std::string& name) const { return std::ranges::count(names_, name) > 0; }

  void use(const std::string& name, bool backward, const Use& use) {
    const std::size_t unit = std::ranges::find(names_, name) - names_.begin();
    const auto use_first = [&](const Parameters& p) { use(p[0]); };
    if (shards_)
      return backward ? shards_->backward(unit, use_first) : shards_->forward(unit, use_first);
    use(model_[unit]);
    if (backward && name != "tied") whole_->ready(name);
  }

  void skip(const std::string& name, bool backward) {
    if (whole_ && backward) whole_->unused(name);
  }

 private:
  std::vector<std::string> names_;
  Parameters model_;
  std::optional<train::DataParallel> whole_;
  std::optional<train::ShardedDataParallel> shards_;
};

class LayeredModel {
 public:
  LayeredModel(const ProcessGroup& world, const LayeredRun& run)
      : run_(run),
        mesh_(world, {{"pp", run.pp}, {"ep", std::max(run.ep, 1)}, {"dp", run.dp}}),
        dense_(mesh_.join({"ep", "dp"}), names(false), run.zero, run.micro_batches, run) {
    if (run.ep == 0) return;
    experts_.emplace(mesh_["dp"], names(true), run.experts_zero, run.micro_batches / run.ep, run);
    replicas().add_experts(experts_->replicas());
  }

  train::Replicas& replicas() { return dense_.replicas(); }

  /// Returns the number of samples of the last step.
  std::int64_t run_steps() {
    train::Pipeline pipeline(
        mesh_["pp"], train::interleaved_one_f_one_b(run_.pp, replicas().rounds(), run_.chunks));
    std::vector<train::Stage> chunks;
    chunks.reserve(run_.chunks);
    for (int chunk = 0; chunk < run_.chunks; ++chunk) chunks.push_back(stage_of(chunk));
    const auto step = [&] {
      return run_.queued ? pipeline.queue_gradients(replicas(), chunks).to_vector<std::int64_t>()[0]
                         : pipeline.compute_gradients(replicas(), chunks);
    };
    step();
    return step();
  }

 private:
  static std::string dense_name(int layer) { return "dense" + std::to_string(layer); }
  static std::string expert_name(int layer, int expert) {
    return "expert" + std::to_string(layer) + "." + std::to_string(expert);
  }

  std::pair<int, int> layers_of(int chunk) const {
    const int pieces = run_.pp * run_.chunks;
    const int piece = chunk * run_.pp + mesh_["pp"].rank();
    return {run_.layers * piece / pieces, run_.layers * (piece + 1) / pieces};
  }

  std::vector<std::string> names_of(int chunk, bool experts) const {
    const auto [begin, end] = layers_of(chunk);
    std::vector<std::string> names;
    if (!experts && (begin == 0 || end == run_.layers)) names.emplace_back("tied");
    for (int layer = begin; layer < end; ++layer) {
      if (!experts) names.push_back(dense_name(layer));
      for (int expert = 0; experts && run_.ep > 0 && expert < 2; ++expert) {
        if (expert * run_.ep / 2 == mesh_["ep"].rank()) names.push_back(expert_name(layer, expert));
      }
    }
    return names;
  }

  std::vector<std::string> names(bool experts) const {
    std::vector<std::string> all;
    for (int chunk = 0; chunk < run_.chunks; ++chunk) {
      for (const std::string& name : names_of(chunk, experts)) {
        if (std::ranges::count(all, name) == 0) all.push_back(name);
      }
    }
    return all;
  }

  train::Stage stage_of(int chunk) {
    const std::pair layers = layers_of(chunk);
    train::Stage stage;
    stage.input_shape = stage.output_shape = [](int) { return Shape{kRowSize}; };
    stage.forward = [=, this](const train::MicroBatch& batch) { forward(batch, layers); };
    stage.backward = [=, this](const train::MicroBatch& batch) { backward(batch, layers); };
    stage.loss = [](const train::MicroBatch& batch) {
      const int samples = samples_of(batch.index);
      assign_row(batch.output_gradient, row_of(batch.output) * static_cast<float>(samples));
      return samples;
    };
    stage.parameters = names_of(chunk, false);
    for (const std::string& name : names_of(chunk, true)) stage.parameters.push_back(name);
    return stage;
  }

  void forward(const train::MicroBatch& batch, std::pair<int, int> layers) {
    const int m = batch.index;
    Row x = layers.first == 0 ? row_for(std::to_string(m)) : row_of(batch.input);
    const auto multiply = [&](const std::string& name, int place) {
      inputs_[{m, place}] = x;
      dense_.use(name, false, [&](const train::Parameter& p) { x *= row_of(p.value); });
    };
    if (layers.first == 0) multiply("tied", -1);
    for (int layer = layers.first; layer < layers.second; ++layer) {
      multiply(dense_name(layer), 2 * layer);
      inputs_[{m, 2 * layer + 1}] = x;
      if (experts_) x += through_experts(m, layer, x, false);
    }
    if (layers.second == run_.layers) multiply("tied", -2);
    assign_row(batch.output, x);
  }

  void backward(const train::MicroBatch& batch, std::pair<int, int> layers) {
    const int m = batch.index;
    Row dy = row_of(batch.output_gradient);
    const auto multiply = [&](const std::string& name, int place) {
      dense_.use(name, true, [&](const train::Parameter& p) {
        add_row(p.gradient, dy * inputs_.at({m, place}));
        dy *= row_of(p.value);
      });
    };
    if (layers.second == run_.layers) multiply("tied", -2);
    for (int layer = layers.second; layer-- > layers.first;) {
      if (experts_) dy += through_experts(m, layer, dy, true);
      multiply(dense_name(layer), 2 * layer);
    }
    layers.first == 0 ? multiply("tied", -1) : assign_row(batch.input_gradient, dy);
  }

  /// Returns the sum of `row` times the weights of the experts to which the micro-batch is routed.
  Row through_experts(int m, int layer, const Row& row, bool backward) {
    const ProcessGroup& group = mesh_["ep"];
    const Tensor batches = Tensor::full({group.size()}, m);
    group.alltoall(batches, batches);
    const Tensor sent = Tensor::zeros({group.size(), 2, kRowSize}, DType::Float32, group.device());
    for (const Tensor& to_one : sent.unbind()) {
      assign_row(to_one.unbind()[0], row);
      assign_row(to_one.unbind()[1], inputs_.at({m, 2 * layer + 1}));
    }
    group.alltoall(sent, sent);
    const Tensor results = Tensor::zeros({group.size(), kRowSize}, DType::Float32, group.device());
    for (const int expert : {backward ? 1 : 0, backward ? 0 : 1}) {
      std::vector<int> senders;
      for (int member = 0; member < group.size(); ++member) {
        if (is_routed(batches.values<int>()[member], layer, expert)) senders.push_back(member);
      }
      run_expert(expert_name(layer, expert), backward, senders, sent, results);
    }
    group.alltoall(results, results);
    Row sum(kRowSize);
    for (const Tensor& result : results.unbind()) sum += row_of(result);
    return sum;
  }

  void run_expert(const std::string& name, bool backward, const std::vector<int>& senders,
                  const Tensor& received, const Tensor& results) {
    if (!experts_->has(name)) return;
    if (senders.empty() && run_.skips) return experts_->skip(name, backward);
    experts_->use(name, backward, [&](const train::Parameter& p) {
      if (senders.empty() && backward) experts_->replicas().unused(name);
      for (const int member : senders) {
        const std::vector<Tensor> rows = received.unbind()[member].unbind();
        add_row(results.unbind()[member], row_of(rows[0]) * row_of(p.value));
        if (backward) add_row(p.gradient, row_of(rows[0]) * row_of(rows[1]));
      }
    });
  }

  LayeredRun run_;
  Mesh mesh_;
  RowWeights dense_;
  std::optional<RowWeights> experts_;
  std::map<std::pair<int, int>, Row> inputs_;  // By micro-batch and place in the model.
};

/// A rank's gradients by name, each with the index of its first element.
using HeldGradients = std::map<std::string, std::pair<std::int64_t, std::vector<float>>>;

Gradients merge_gradients(const std::vector<HeldGradients>& ranks) {
  Gradients all;
  for (const HeldGradients& of_rank : ranks) {
    for (const auto& [name, held] : of_rank) {
      std::vector<float>& whole = all.try_emplace(name, kRowSize, NAN).first->second;
      const auto place = std::span(whole).subspan(held.first, held.second.size());
      if (!std::isnan(place[0])) CHECK(std::ranges::equal(place, held.second));
      std::ranges::copy(held.second, place.begin());
    }
  }
  return all;
}

}  // namespace

Gradients gradients_of(const LayeredRun& options, const std::string& backend) {
  std::int64_t samples = 0;
  for (int m = 0; m < options.micro_batches; ++m) samples += samples_of(m);
  Gradients all;
  std::mutex mutex;
  const auto rank_main = [&](ProcessGroup& world) {
    LayeredModel model(world, options);
    const std::int64_t counted = model.run_steps();
    CHECK(counted == samples);
    HeldGradients own;
    for (const train::Parameter& parameter : model.replicas().parameters()) {
      if (!options.queued && parameter.name != "tied")
        CHECK(*parameter.used == (parameter.name != "expert0.1"));
      own[parameter.name] = {parameter.part ? parameter.part->first : 0,
                             parameter.gradient.to_vector<float>()};
    }
    const std::vector<HeldGradients> ranks = allgather_object(world, own);
    const std::scoped_lock lock(mutex);
    all = merge_gradients(ranks);  // Under a launcher, each process needs the result.
  };
  backend == chosen_backend() ? run(world_of(options.size()), rank_main)
                              : rankwise::run(world_of(backend, options.size()), rank_main);
  CHECK(std::ssize(all) == 1 + options.layers * (options.ep > 0 ? 3 : 1));
  return all;
}

}  // namespace rankwise::test

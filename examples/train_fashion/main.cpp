// Trains a small network on Fashion-MNIST with data parallelism. The weights come out the same, bit
// for bit, on every backend, for every number of ranks and with either strategy. That also holds if
// the run is killed, and resumed with another backend, number of ranks or strategy, and if
// ranks are lost or join under a config with "elastic". A virtual GPU gives the same weights, and
// predicts the time. The device "meta" only predicts it.

#include <fmt/format.h>

#include <rankwise/rankwise.hpp>
#include <rankwise/train.hpp>

#include "dataset.hpp"
#include "flags.hpp"
#include "mlp.hpp"
#include "report.hpp"
#include "training.hpp"

namespace {

using namespace rankwise;

constexpr int kMicroBatches = 8;
constexpr int kBatchSize = 256;
constexpr double kLearningRate = 0.1;

struct Options {
  std::string strategy = "replicated";
  std::int64_t epochs = 6;
  std::int64_t steps = -1;  // If it is not negative, training stops after this many steps.
  std::string checkpoint;
  std::int64_t checkpoint_every = 100;
  std::uint64_t seed = 0;
  bool has_values = true;
};

/// The object that holds the parameters, and the callbacks through which the model uses them.
struct Strategy {
  std::shared_ptr<train::Replicas> replicas;
  mlp::Lender lend;
};

Strategy replicated(const ProcessGroup& world, const Device& device, std::uint64_t seed) {
  const auto initialize = mlp::initializer(seed);
  std::vector<train::Parameters> layers;
  train::Parameters all;
  for (const train::Unit& unit : mlp::layers()) {
    train::Parameters& layer = layers.emplace_back();
    for (const train::Declaration& p : unit.parameters) {
      layer.push_back({p.name, Tensor::zeros(p.shape, p.dtype, device),
                       Tensor::zeros(p.shape, p.dtype, device)});
    }
    initialize(layers.size() - 1, layer);
    all.insert(all.end(), layer.begin(), layer.end());
  }
  const auto replicas = std::make_shared<train::DataParallel>(
      world, all,
      train::DataParallelOptions{
          .micro_batches = kMicroBatches, .tree_order = true, .bucket_bytes = 64 << 10});
  return {replicas,
          {[=](std::size_t layer, const mlp::Use& use) { use(layers[layer]); },
           [=](std::size_t layer, const mlp::Use& use) {
             use(layers[layer]);
             for (const train::Parameter& p : layers[layer]) replicas->ready(p.name);
           }}};
}

Strategy sharded(const ProcessGroup& world, const Device& device, std::uint64_t seed) {
  const auto shards = std::make_shared<train::ShardedDataParallel>(
      world, mlp::layers(), mlp::initializer(seed),
      train::ShardingOptions{.device = device, .micro_batches = kMicroBatches, .tree_order = true});
  return {shards,
          {[=](std::size_t layer, const mlp::Use& use) { shards->forward(layer, use); },
           [=](std::size_t layer, const mlp::Use& use) { shards->backward(layer, use); }}};
}

/// Returns a copy of all parameters on the host. Every rank must call it.
train::Parameters whole_model(const Strategy& strategy) {
  train::Parameters all;
  for (std::size_t layer = 0; layer < mlp::layers().size(); ++layer) {
    strategy.lend.values(layer, [&](const train::Parameters& lent) {
      for (const train::Parameter& p : lent)
        all.push_back({p.name, p.value.clone().to(Device::cpu())});
    });
  }
  return all;
}

/// What each rank runs, once in each generation. Rank 0 returns the lines of the result.
std::vector<std::string> train_rank(const ProcessGroup& world,
                                    const std::optional<Generation>& generation,
                                    const Fashion& data, const Options& options) {
  const Device device = device_for_host_code(world);
  const Strategy strategy =
      (options.strategy == "sharded" ? sharded : replicated)(world, device, options.seed);
  train::Replicas& replicas = *strategy.replicas;
  train::Sgd optimizer(replicas.parameters(), {.momentum = 0.9});
  train::Sampler sampler(
      {.samples = data.train.size(), .batch_size = kBatchSize, .seed = options.seed});

  const std::int64_t planned = std::max(options.epochs * sampler.steps_per_epoch(), options.steps);
  const std::int64_t steps = options.steps < 0 ? planned : options.steps;

  train::State state = replicas.state();
  state.add(optimizer.state()).add(sampler.state()).add_rank_random(world);
  const auto checkpoints = checkpoints_in(world, options.checkpoint);
  train::ElasticState elastic(world, state, checkpoints.get());
  report_start(world, generation, elastic, steps);
  const auto save_if_due = [&] {
    if (checkpoints && (elastic.step() % options.checkpoint_every == 0 || elastic.step() == steps))
      checkpoints->start_save(elastic.step(), state);
  };
  // The loss of a rank may have cut this step's save short.
  if (elastic.origin() == train::ElasticState::Origin::Members) save_if_due();

  for (Progress progress(steps, sampler.steps_per_epoch(), elastic.step());
       elastic.step() < steps;) {
    if (checkpoints) checkpoints->save_if_preempted(elastic.step(), state);
    admit_newcomers(world);
    const Tensor loss = Tensor::zeros({1}, DType::Float64, device).named("loss");
    const std::int64_t samples = replicas.compute_gradients([&](int micro_batch) {
      const auto indices = sampler.current(micro_batch, kMicroBatches);
      mlp::backward(strategy.lend, data.train, indices, loss);
      return std::ssize(indices);
    });
    optimizer.set_learning_rate(kLearningRate * static_cast<double>(planned - elastic.step()) /
                                static_cast<double>(planned));
    elastic.commit([&] {
      optimizer.step();
      sampler.advance();
    });
    save_if_due();

    world.reduce(loss, ReduceOp::Sum, 0);
    const double total = loss.to_vector<double>()[0];
    if (world.rank() == 0 && options.has_values) progress.finish_step(total, samples);
  }
  if (checkpoints) checkpoints->wait();

  std::vector<std::string> result;
  if (world.rank() == 0 && device.kind == Device::Kind::Virtual) {
    result.push_back(fmt::format("predicted_ms={:.3f} peak_bytes={}",
                                 std::chrono::duration<double, std::milli>(world.now()).count(),
                                 memory_use(device).peak_bytes));
  }
  if (!options.has_values) return result;
  const train::Parameters model = whole_model(strategy);
  if (world.rank() != 0) return result;
  result.push_back(fmt::format("test_accuracy={:.4f} weights={}", mlp::accuracy(model, data.test),
                               sha256_of(model)));
  return result;
}

}  // namespace

int main(int argc, char** argv) {
  std::string folder = kFashionFolder;
  std::string config_file;
  Options options;
  Flags flags("Trains a 784-128-10 network on Fashion-MNIST.");
  flags.add("--data", folder, "The folder of the four IDX files");
  flags.add("--config", config_file, "The world's JSON file (default: $RANKWISE_CONFIG)");
  flags.add("--strategy", options.strategy, "How the ranks hold the model",
            {"replicated", "sharded"});
  flags.add("--epochs", options.epochs, "Over these, the learning rate falls to zero", 1,
            1'000'000);
  flags.add("--steps", options.steps, "Stop after this many steps in all", 0);
  flags.add("--checkpoint", options.checkpoint, "Save to this folder, and resume from it");
  flags.add("--checkpoint-every", options.checkpoint_every, "Steps between two saves", 1);
  flags.needs("--checkpoint-every", "--checkpoint");

  return flags.run(argc, argv, [&] {
    if (!options.checkpoint.empty()) watch_for_preemption();
    const Config config =
        config_file.empty() ? Config::from_environment() : Config::load(config_file);
    options.seed = config.seed;
    options.has_values = config.device != "meta";
    const Fashion data = load_fashion(folder);
    // A rank may be lost until the job has ended, so the result is printed only then.
    std::vector<std::string> result;
    run_training(config, [&](const ProcessGroup& world, const auto& generation) {
      std::vector<std::string> lines = train_rank(world, generation, data, options);
      if (world.rank() == 0) result = std::move(lines);
    });
    for (const std::string& line : result) print_line(line);
  });
}

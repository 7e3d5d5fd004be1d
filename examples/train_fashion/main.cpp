// Trains a small network on Fashion-MNIST with data parallelism. The weights come out the same, bit
// for bit, on every backend and for every number of ranks.

#include <CLI/CLI.hpp>
#include <cstdio>
#include <rankwise/rankwise.hpp>
#include <rankwise/train.hpp>

#include "dataset.hpp"
#include "mlp.hpp"
#include "report.hpp"

namespace {

using namespace rankwise;

constexpr int kMicroBatches = 8;
constexpr int kBatchSize = 256;
constexpr double kLearningRate = 0.1;

struct Schedule {
  std::int64_t epochs = 6;
  std::int64_t steps = -1;  // Not negative: stop after so many.
};

/// What each rank runs.
void train_rank(ProcessGroup& world, const Fashion& data, Schedule schedule, std::uint64_t seed) {
  Mlp model(seed);
  train::DataParallel replicas(
      world, model.parameters(),
      {.micro_batches = kMicroBatches, .tree_order = true, .bucket_bytes = 64 << 10});
  train::Sgd optimizer(model.parameters(), {.momentum = 0.9});
  const train::Sampler sampler(
      {.samples = data.train.size(), .batch_size = kBatchSize, .seed = seed});

  const std::int64_t per_epoch = sampler.steps_per_epoch();
  const std::int64_t planned = std::max(schedule.epochs * per_epoch, schedule.steps);
  const std::int64_t steps = schedule.steps < 0 ? planned : schedule.steps;
  Progress progress(steps, per_epoch);

  for (std::int64_t step = 0; step < steps; ++step) {
    double loss = 0;
    const std::int64_t samples = replicas.compute_gradients([&](int micro_batch) {
      const auto indices =
          sampler.batch(step / per_epoch, step % per_epoch, micro_batch, kMicroBatches);
      loss += model.backward(data.train, indices, [&](const char* name) { replicas.ready(name); });
      return std::ssize(indices);
    });
    optimizer.set_learning_rate(kLearningRate * static_cast<double>(planned - step) /
                                static_cast<double>(planned));
    optimizer.step();

    world.reduce(Tensor::wrap(std::span(&loss, 1)).named("loss"), ReduceOp::Sum, 0);
    if (world.rank() == 0) progress.finish_step(loss, samples);
  }
  if (world.rank() == 0) print_result(model.accuracy(data.test), model.parameters());
}

int run_program(int argc, char** argv) {
  std::string folder = "/usr/share/datasets/fashion-mnist";
  std::string config_file;
  Schedule schedule;
  CLI::App app("Trains a 784-128-10 network on Fashion-MNIST.");
  app.add_option("--data", folder, "The folder of the four IDX files")->capture_default_str();
  app.add_option("--config", config_file, "The world's JSON file (default: $RANKWISE_CONFIG)");
  app.add_option("--epochs", schedule.epochs, "Over these, the learning rate falls to zero")
      ->check(CLI::Range(1, 1'000'000))
      ->capture_default_str();
  app.add_option("--steps", schedule.steps, "Stop after this many steps in all")
      ->check(CLI::Range(0, 1'000'000'000));
  CLI11_PARSE(app, argc, argv);

  const Config config =
      config_file.empty() ? Config::from_environment() : Config::load(config_file);
  const Fashion data = load_fashion(folder);
  run(config, [&](ProcessGroup& world) { train_rank(world, data, schedule, config.seed); });
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run_program(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "train_fashion: %s\n", error.what());
    return 1;
  }
}

// The trainer of before.cpp, ported to any number of ranks. docs/porting.md explains each change.

#include <rankwise/rankwise.hpp>
#include <rankwise/train.hpp>

#include "model.hpp"

using namespace rankwise;

int main() try {
  run([](ProcessGroup& world) {
    Model model;
    const train::Parameters parameters{{"weights", Tensor::wrap(std::span(model.weights)),
                                        Tensor::wrap(std::span(model.gradients))}};
    train::DataParallel replicas(world, parameters, {.micro_batches = 8, .tree_order = true});
    train::Sgd optimizer(replicas.parameters(), {.learning_rate = 10});
    train::Sampler sampler({.samples = Model::kSamples, .batch_size = Model::kSamples});

    train::State state = replicas.state();
    state.add(optimizer.state()).add(sampler.state());
    train::Checkpoints checkpoints(world, "run");

    for (std::int64_t step = checkpoints.load_latest(state).value_or(0); step < 100;) {
      replicas.compute_gradients([&](int micro_batch) {
        const std::vector<std::int64_t> batch = sampler.current(micro_batch, 8);
        model.backward(batch);
        return std::ssize(batch);
      });
      optimizer.step();
      sampler.advance();
      if (++step % 50 == 0) checkpoints.start_save(step, state);
    }
    checkpoints.wait();
    if (world.rank() == 0) model.report();
  });
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

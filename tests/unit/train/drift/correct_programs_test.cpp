// Tests that the simulator reports no drift in correct programs whose ranks hold different weights
// for a while, such as local SGD and sweeps.

#include "train/drift/quadratic.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("drift");

using train::AdamW;
using train::DataParallel;
using train::Sgd;

/// Averages the weights in every third step. The first `warm_up` steps reduce their gradients.
void run_local_sgd(const ProcessGroup& world, int warm_up, bool declared) {
  const Quadratic model(world);
  std::optional<DataParallel> replicas;
  if (declared) replicas.emplace(world, train::Parameters{model.w});
  Sgd optimizer({model.w}, {.momentum = 0.5});
  for (int step = 1; step <= 7; ++step) {
    model.backward(10 * step + world.rank());
    if (step <= warm_up)
      declared ? model.reduce(*replicas, step) : world.allreduce(model.w.gradient);
    optimizer.step();
    world.allreduce(Tensor::full({}, 1.0F).named("loss"));
    if (step % 3 == 0) world.allreduce(model.w.value, ReduceOp::Avg);
  }
}

TEST_CASE("local SGD passes") {
  for (const int warm_up : {0, 2}) {
    for (const bool declared : {false, true})
      check_passes(3, [=](ProcessGroup& world) { run_local_sgd(world, warm_up, declared); });
  }
}

TEST_CASE("local SGD passes if DataParallel averages the weights") {
  check_passes(2, [](ProcessGroup& world) {
    const Quadratic model(world);
    DataParallel replicas(world, {model.w});
    Sgd optimizer({model.w});
    for (int step = 1; step <= 5; ++step) {
      model.backward(10 * step + world.rank());
      optimizer.step();
      if (step % 2 == 1) continue;
      replicas.compute_gradients([&](int) { return model.w.gradient.copy_from(model.w.value), 1; });
      model.w.value.copy_from(model.w.gradient);
    }
  });
}

TEST_CASE("experts and shards that only start equal pass") {
  check_passes(4, [](ProcessGroup& world) {
    const Quadratic dense(world, "dense");
    const Quadratic expert(world, "expert");
    const Quadratic shard(world, "shard");
    DataParallel replicas(world, {dense.w});
    DataParallel experts(*world.split(world.rank() % 2), {expert.w});
    AdamW optimizer({dense.w, expert.w, shard.w});
    for (int step = 1; step <= 4; ++step) {
      replicas.compute_gradients([&](int batch) {
        experts.compute_gradients([&](int) { return expert.backward(step + batch); });
        shard.backward(step * batch);
        return dense.backward(step + batch);
      });
      optimizer.step();
    }
  });
}

TEST_CASE("a sweep over learning rates on the same batches passes") {
  check_passes(3, [](ProcessGroup& world) {
    const Quadratic model(world);
    Sgd optimizer({model.w}, {.learning_rate = 0.1 * (1 + world.rank())});
    for (int step = 1; step <= 4; ++step) {
      model.backward(step);
      optimizer.step();
      world.allreduce(Tensor::zeros({3}).named("losses"));
    }
  });
}

TEST_CASE("a sweep that shares only its loss passes, even while its gradients stay equal") {
  check_passes(2, [](ProcessGroup& world) {
    const Quadratic model(world);
    Sgd optimizer({model.w}, {.learning_rate = 0.1 * (1 + world.rank())});
    for (int step = 1; step <= 3; ++step) {
      // Under an absolute error, a linear model's gradient is its input, up to the sign.
      model.w.gradient.copy_from(Tensor::from(std::vector<float>{1, 2, 3, 4, 5, 6}));
      optimizer.step();
      world.allreduce(Tensor::full({}, 1.0F).named("loss"), ReduceOp::Min);
    }
  });
}

TEST_CASE("a rank with an optimizer of its own has not skipped the last step") {
  check_passes(2, [](ProcessGroup& world) {
    const Quadratic model(world);
    DataParallel replicas(world, {model.w});
    Sgd optimizer({model.w}, {.learning_rate = 0.5});
    for (int step = 1; step <= 3; ++step) {
      replicas.compute_gradients([&](int) { return increase(model.w.gradient, 1), 1; });
      world.rank() == 0 ? optimizer.step() : rewrite(model.w.value, 1, -0.5);
    }
  });
}

TEST_CASE("one rank may step for all, however late it broadcasts the weights") {
  enum class Wait { AtOnce, InNextStep, AfterNextStep };
  for (const Wait wait : {Wait::AtOnce, Wait::InNextStep, Wait::AfterNextStep}) {
    check_passes(2, [=](ProcessGroup& world) {
      const Quadratic model(world);
      DataParallel replicas(world, {model.w});
      Sgd optimizer({model.w});
      const ProcessGroup side = *world.split(0);
      CommHandle broadcast;
      for (int step = 1; step <= 3; ++step) {
        replicas.compute_gradients([&](int) {
          if (wait == Wait::InNextStep) broadcast.wait(Stream::current(world.device()));
          increase(model.w.gradient, step);
          return 1;
        });
        broadcast.wait();
        if (world.rank() == 0) optimizer.step();
        broadcast = side.ibroadcast(model.w.value, 0);
        if (wait == Wait::AtOnce) broadcast.wait();
      }
      broadcast.wait();
    });
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

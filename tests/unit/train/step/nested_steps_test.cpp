// Tests experts whose object runs steps of its own, within the dense step or after it, and how such
// experts are told from a separate model.

#include "train/scalars.hpp"

namespace rankwise::test {
namespace {

using train::DataParallel;
using train::Parameters;
using train::ShardedDataParallel;

/// A dense weight on 4 ranks, and two experts on two ranks each. Micro-batch m has m samples, and
/// adds 1 to the dense gradient for each. Each expert gets 7 * its number from each of its members.
struct ExpertModel {
  ExpertModel(const ProcessGroup& all, int rounds)
      : world(all),
        dense(world, dense_model, {.micro_batches = 4 * rounds}),
        experts(*world.split(world.rank() % 2), expert_model) {}

  int dense_backward(int m) const { return increase(dense_model[0].gradient, m), m; }
  int expert_backward(int samples) const {
    exchange_tokens(world, 1);
    return increase(expert_model[0].gradient, 7 * (world.rank() % 2 + 1)), samples;
  }
  void check(int rounds, int samples) const {
    CHECK(common_value(dense_model[0].gradient) == 1);
    CHECK(common_value(expert_model[0].gradient) ==
          doctest::Approx(14.0 * rounds * (world.rank() % 2 + 1) / samples));
    CHECK(*expert_model[0].used);
  }

  ProcessGroup world;
  Parameters dense_model{ones_named("dense", 2, world.device())};
  Parameters expert_model{
      ones_named("expert" + std::to_string(world.rank() % 2), 2, world.device())};
  DataParallel dense;
  DataParallel experts;
};

TEST_CASE("experts within the dense step divide by all samples" * doctest::test_suite("backends")) {
  run(world_of(4), [](ProcessGroup& world) {
    for (const int rounds : {1, 3}) {
      ExpertModel model(world, rounds);
      for (int step = 0; step < 2; ++step) {
        const std::int64_t samples = model.dense.compute_gradients([&](int m) {
          // The first expert's members have no samples of their own.
          model.experts.compute_gradients([&](int) { return model.expert_backward(m % 2); });
          CHECK_FAILS(UsageError, "not final", train::Sgd(model.expert_model).step());
          return model.dense_backward(m);
        });
        CHECK(samples == (rounds == 1 ? 6 : 66));
        model.check(rounds, rounds == 1 ? 6 : 66);
      }
    }
  });
}

TEST_CASE("experts around the dense step divide by all samples") {
  simulate(4, [](ProcessGroup& world) {
    ExpertModel model(world, 1);
    CHECK(6 == model.experts.compute_gradients([&](int) {
      model.dense.compute_gradients([&](int m) { return model.dense_backward(m); });
      return model.expert_backward(world.rank() % 2);
    }));
    model.check(1, 6);
  });
}

TEST_CASE("sharded experts, and experts that have no replicas, divide by all samples") {
  simulate(2, [](ProcessGroup& world) {
    DataParallel dense(world, {ones_named("dense")}, {.micro_batches = 4});
    ShardedDataParallel shards(group_of_one(world), {{"u", {{"e", {16}}}}}, nullptr);
    const Tensor narrow = Tensor::zeros({2}, DType::BFloat16);
    DataParallel alone(group_of_one(world), {{"narrow", narrow.clone(), narrow}});
    dense.compute_gradients([&](int) {
      shards.compute_gradients([&](int) {
        return shards.backward(0, [](const Parameters& p) { increase(p[0].gradient, 12); }), 2;
      });
      alone.compute_gradients([&](int) { return increase(narrow, 20), 2; });
      return 2;
    });
    CHECK(common_value(shards.parameters().at(0).gradient) == 3);
    CHECK(common_value(narrow) == 5);
  });
}

TEST_CASE("experts whose step follows the dense one need its count") {
  simulate(4, [](ProcessGroup& world) {
    ExpertModel model(world, 1);
    const auto step = [&](int samples) {
      model.dense.compute_gradients([&](int m) { return model.dense_backward(m); });
      model.experts.compute_gradients([&](int) { return model.expert_backward(samples); }, at(9));
    };
    step(3);
    model.check(1, 6);
    CHECK_FAILS(UsageError, "the step at job.cpp:9 divides by its 2 samples on 2 members", step(1));
  });
}

TEST_CASE("experts that get their tokens by transfers need the dense step's count too") {
  simulate(2, [](ProcessGroup& world) {
    DataParallel dense(world, {ones_named("dense")});
    DataParallel experts(group_of_one(world), {ones_named("expert")});
    dense.compute_gradients([&](int) {
      const Tensor tokens = Tensor::zeros({1});
      world.rank() == 0 ? world.send(tokens, 1) : world.recv(tokens, 0);
      return 1;
    });
    CHECK_FAILS(UsageError, "their count is wrong",
                experts.compute_gradients([](int) { return 1; }));
  });
}

TEST_CASE("two models that exchange nothing keep their own counts") {
  simulate(4, [](ProcessGroup& world) {
    ExpertModel model(world, 1);
    const Tensor gradient = model.expert_model[0].gradient;
    model.dense.compute_gradients([&](int m) { return model.dense_backward(m); });
    model.experts.compute_gradients([&](int) { return increase(gradient, 5), 1; });
    CHECK(common_value(gradient) == 5);
  });
}

using ModelCall = std::function<void(const ProcessGroup&)>;
enum class CallPlace : std::uint8_t { Before, Dense, Between, Small, After };

void gather_tokens(const ProcessGroup& world) {
  world.allgather(Tensor::zeros({3}), Tensor::zeros({3 * world.size()}), at(31));
}

/// Steps a sharded model on 4 ranks and then one on 2, twice, and makes `call` at that place of
/// each iteration. Checks that the second model's gradient is divided by its own samples.
void step_two_models(const ModelCall& call, CallPlace place, bool separate = false) {
  simulate(4, [&](ProcessGroup& world) {
    const Parameters model{ones_named("small")};
    DataParallel small(*world.split(world.rank() % 2), model, {.separate_model = separate});
    ShardedDataParallel dense(world, {{"u", {{"w", {64}}}}}, nullptr);
    const auto reach = [&](CallPlace here) {
      if (here == place) call(world);
    };
    dense.forward(0, [](const Parameters&) {});
    for (int step = 0; step < 2; ++step) {
      reach(CallPlace::Before);
      dense.compute_gradients([&](int) { return reach(CallPlace::Dense), 3; });
      reach(CallPlace::Between);
      small.compute_gradients(
          [&](int) { return reach(CallPlace::Small), increase(model[0].gradient, 6), 3; });
      CHECK(common_value(model[0].gradient) == 2);
      reach(CallPlace::After);
    }
  });
}

TEST_CASE("experts that get their tokens by other collectives need the dense step's count too") {
  const std::string reason = "the call at job.cpp:31 brings the smaller group's experts";
  for (const CallPlace place :
       {CallPlace::Before, CallPlace::Dense, CallPlace::Between, CallPlace::Small}) {
    CHECK_FAILS(UsageError, reason, step_two_models(gather_tokens, place));
    step_two_models(gather_tokens, place, true);
  }
  const std::array<ModelCall, 4> calls{
      [](const ProcessGroup& g) { g.allgather(Tensor::zeros({1}), Tensor::zeros({4}), at(31)); },
      [](const ProcessGroup& g) { g.broadcast(Tensor::zeros({2}, DType::Int64), 0, at(31)); },
      [](const ProcessGroup& g) { g.allreduce(Tensor::zeros({4}), ReduceOp::Sum, at(31)); },
      [](const ProcessGroup& g) {
        g.reduce_scatter(Tensor::zeros({4}), Tensor::zeros({1}), ReduceOp::Sum, at(31));
      }};
  for (const ModelCall& call : calls)
    CHECK_FAILS(UsageError, reason, step_two_models(call, CallPlace::Small));
}

TEST_CASE("metrics and a dense model's own sums are no sign of experts") {
  const ModelCall metrics = [](const ProcessGroup& world) {
    world.barrier();
    world.allreduce(Tensor::zeros({2}));
    world.broadcast(Tensor::zeros({1}), 0);
  };
  const ModelCall statistics = [](const ProcessGroup& world) {
    world.allreduce(Tensor::zeros({64}));
    world.allgather(Tensor::zeros({1}), Tensor::zeros({4}));
  };
  step_two_models(metrics, CallPlace::Small);
  step_two_models(gather_tokens, CallPlace::After);
  for (const CallPlace place : {CallPlace::Before, CallPlace::Dense, CallPlace::Between}) {
    step_two_models(metrics, place);
    step_two_models(statistics, place);
  }
}

TEST_CASE("experts need the dense step's count also if the dense layers have had more steps") {
  simulate(4, [](ProcessGroup& world) {
    ExpertModel model(world, 1);
    for (int step = 0; step < 2; ++step) model.dense.compute_gradients([](int) { return 1; });
    CHECK_FAILS(UsageError, "their count is wrong",
                model.experts.compute_gradients([&](int) { return model.expert_backward(1); }));
  });
}

TEST_CASE("a separate model may be trained within another's step") {
  simulate(2, [](ProcessGroup& world) {
    DataParallel outer(world, {ones_named("outer")});
    ShardedDataParallel inner(group_of_one(world), {{"u", {{"w", {16}}}}}, nullptr,
                              {.separate_model = true});
    outer.compute_gradients([&](int) {
      inner.compute_gradients([&](int) {
        return inner.backward(0, [](const Parameters& p) { increase(p[0].gradient, 12); }), 2;
      });
      train::Sgd(inner.parameters(), {.learning_rate = 1}).step();
      return 5;
    });
    CHECK(common_value(inner.parameters().at(0).value) == -6);
  });
}

}  // namespace
}  // namespace rankwise::test

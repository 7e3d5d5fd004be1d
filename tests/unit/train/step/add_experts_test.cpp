// Tests Replicas::add_experts(): the experts' gradients under each layout, the order of the two
// objects' calls, and what it refuses.

#include "scratch.hpp"
#include "train/layered_model.hpp"

namespace rankwise::test {
namespace {

using train::DataParallel;
using train::Parameters;
using train::ShardedDataParallel;

void check_like_one_rank(const LayeredRun& run, const std::string& backend = "sim") {
  INFO("ep ", run.ep, ", dp ", run.dp, ", ZeRO ", run.zero, " and ", run.experts_zero, ", queued ",
       run.queued);
  const Gradients actual = gradients_of(run, backend);
  double worst = 0;
  for (const auto& [name, row] :
       gradients_of({.ep = 1, .micro_batches = run.micro_batches, .layers = run.layers})) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      const double error = std::abs(actual.at(name)[i] - row[i]) / (1 + std::abs(row[i]));
      worst = error <= worst ? worst : error;
    }
  }
  CHECK(worst < 1e-5);
}

TEST_CASE("added experts get one rank's gradients, queued or not" *
          doctest::test_suite("backends")) {
  for (int variant = 0; variant < 4; ++variant) {
    const int zero = 3 * (variant % 2);
    check_like_one_rank({.dp = 2,
                         .ep = 2,
                         .zero = zero,
                         .experts_zero = zero,
                         .micro_batches = 8,
                         .queued = variant >= 2,
                         .skips = variant < 3,
                         .layers = 2},
                        chosen_backend());
  }
}

TEST_CASE("either object may be sharded, and a member may skip an expert or have none") {
  for (const auto& [zero, experts_zero] : {std::pair(0, 3), {3, 0}, {1, 2}, {2, 1}}) {
    for (const auto& [ep, dp] : {std::pair(1, 2), {2, 1}, {4, 2}}) {
      check_like_one_rank({.dp = dp,
                           .ep = ep,
                           .zero = zero,
                           .experts_zero = experts_zero,
                           .micro_batches = 8,
                           .skips = true,
                           .layers = 2});
    }
  }
}

TEST_CASE("under tree_order, the bits of added experts do not depend on their replicas") {
  for (const int ep : {1, 2}) {
    LayeredRun run{.ep = ep, .micro_batches = 8, .tree_order = true, .layers = 2};
    const Gradients expected = gradients_of(run);
    for (int variant = 0; variant < 8; ++variant) {
      // Of 3 replicas, one is idle.
      run.dp = ep == 1 ? 3 : 2;
      run.zero = 3 * (variant % 2);
      run.experts_zero = 3 * (variant / 2 % 2);
      run.shard_size = run.zero == run.experts_zero ? run.dp : 1;
      run.queued = variant >= 4;
      run.skips = !run.queued;
      CHECK(gradients_of(run, run.queued ? "sim-virtual" : "sim") == expected);
    }
  }
}

TEST_CASE("added experts work in an interleaved pipeline, also with idle members") {
  for (int variant = 0; variant < 8; ++variant) {
    check_like_one_rank({.pp = 2,
                         .chunks = 2,
                         .dp = 2,
                         .ep = 1 + variant / 4,
                         .zero = 3 * (variant % 2),
                         .experts_zero = 3 * (variant / 2 % 2),
                         .micro_batches = variant < 4 ? 5 : 12,
                         .queued = variant % 3 == 0,
                         .skips = variant % 3 != 0,
                         .layers = 4});
  }
}

TEST_CASE("added experts are reduced once in a step, and divided by the dense count") {
  Config config = world_of("sim", 4);
  std::vector<std::pair<std::int64_t, std::int64_t>> syncs;
  config.on_event = [&](const TraceEvent& event) {
    if (event.kind == TraceEvent::Kind::GradientSync && event.rank == 0)
      syncs.emplace_back(event.step, event.bytes);
  };
  simulate(config, [](ProcessGroup& world) {
    const Parameters model{ones_named("expert" + std::to_string(world.rank() / 2), 5)};
    DataParallel dense(world, {ones_named("dense")}, {.micro_batches = 6, .context_size = 2});
    DataParallel experts(*world.split(world.rank() / 2), model,
                         {.micro_batches = 3, .context_size = 2});
    dense.compute_gradients([](int) { return 1; });
    dense.add_experts(experts);
    // Only the other expert's members have samples.
    CHECK(12 == dense.compute_gradients(
                    [&](int) { return increase(model[0].gradient, 4), world.rank() / 2 * 2; }));
    CHECK(common_value(model[0].gradient) == 2);
    CHECK(*model[0].used);
  });
  CHECK(syncs == decltype(syncs){{0, 4}, {1, 4}, {1, 20}});
}

TEST_CASE("the guard, the optimizer and checkpoints know added experts") {
  const Scratch scratch;
  const auto train_on = [&](int size, const auto& then) {
    simulate(size, [&](ProcessGroup& world) {
      Parameters model;
      for (int e = world.rank(); e < 3; e += size) model.push_back(ones_named(std::to_string(e)));
      DataParallel dense(world, {ones_named("dense")});
      DataParallel experts(group_of_one(world), model);
      dense.add_experts(experts);
      train::Checkpoints checkpoints(world, scratch / "run");
      then(world, dense, model, checkpoints);
      for (const train::Parameter& expert : model) CHECK(common_value(expert.value) == 0.5);
    });
  };
  train_on(4, [](auto& world, DataParallel& dense, const Parameters& model, auto& checkpoints) {
    train::GradientGuard guard(world, dense.parameters(), {.max_norm = 1});
    dense.compute_gradients([&](int) {
      increase(dense.parameters()[0].gradient, 1);
      if (!model.empty()) increase(model[0].gradient, 4);
      return 1;
    });
    CHECK(guard.admit());
    CHECK(guard.norm() == 2);
    for (const train::Parameter& p : dense.parameters())
      p.gradient.copy_from(Tensor::full({1}, 0.5F));
    train::Sgd(dense.parameters(), {.learning_rate = 1}).step();
    checkpoints.save(1, dense.state());
  });
  train_on(2, [](auto&, DataParallel& dense, const Parameters&, auto& checkpoints) {
    CHECK(checkpoints.load_latest(dense.state()) == 1);
  });
}

TEST_CASE("add_experts refuses objects that cannot share their steps") {
  simulate(2, [](ProcessGroup& world) {
    const ProcessGroup alone = group_of_one(world);
    DataParallel dense(world, {ones_named("w")}, {.micro_batches = 4});
    const auto add = [&](const std::string& name, const train::DataParallelOptions& options) {
      DataParallel experts(alone, {ones_named(name)}, options);
      dense.add_experts(experts);
    };
    CHECK_FAILS(UsageError, "rounds() are 2, but the experts' are 1", add("e", {}));
    CHECK_FAILS(UsageError, "both objects have a parameter \"w\"", add("w", {.micro_batches = 2}));
    CHECK_FAILS(UsageError, "separate_model",
                add("e", {.micro_batches = 2, .separate_model = true}));
    CHECK_FAILS(UsageError, "its own experts", dense.add_experts(dense));
    DataParallel experts(alone, {ones_named("e")}, {.micro_batches = 2});
    CHECK_FAILS(UsageError, "a rank that the dense group lacks", experts.add_experts(dense));
    CHECK_FAILS(UsageError, "between two steps",
                dense.compute_gradients([&](int) { return dense.add_experts(experts), 1; }));
    dense.add_experts(experts);
    CHECK_FAILS(UsageError, "put all experts into one object", add("f", {.micro_batches = 2}));
    CHECK_FAILS(UsageError, "run only those", experts.compute_gradients([](int) { return 1; }));
    CHECK(dense.compute_gradients([](int) { return 1; }) == 4);
  });
}

TEST_CASE("experts cannot be added after an optimizer has got the dense parameters") {
  simulate(1, [](ProcessGroup& world) {
    train::DataParallel dense(world, {ones_named("w")});
    train::DataParallel experts(world, {ones_named("e")});
    const train::Sgd optimizer(dense.parameters());
    CHECK_FAILS(UsageError, "call add_experts first", dense.add_experts(experts));
  });
}

TEST_CASE("a member that has not added its experts is found") {
  CHECK_FAILS(MismatchError, "with experts", simulate(2, [](ProcessGroup& world) {
                train::DataParallel dense(world, {ones_named("w")});
                train::DataParallel experts(group_of_one(world), {ones_named("e")});
                if (world.rank() == 0) dense.add_experts(experts);
                dense.compute_gradients([](int) { return 1; });
              }));
}

TEST_CASE("in a queued step, a skipped expert's calls are never matched with a dense unit's") {
  const auto step = [](ProcessGroup& world) {
    ShardedDataParallel dense(world, {{"u", {{"w", {32}}}}}, nullptr, {.prefetch = 0});
    ShardedDataParallel experts(world, {{"u", {{"e", {32}}}}}, nullptr, {.prefetch = 0});
    dense.add_experts(experts);
    dense.queue_gradients([&](int) {
      if (world.rank() == 0) experts.forward(0, [](const Parameters&) {});
      return dense.forward(0, [](const Parameters&) {}), 1;
    });
  };
  CHECK_FAILS(MismatchError, "values of the experts' unit 0", simulate(2, step));
}

TEST_CASE("with added experts, a collective that needs an idle member is still named") {
  for (int variant = 0; variant < 4; ++variant) {
    // The members have 2, 2, 2, 2, 0 and 0 micro-batches.
    CHECK_FAILS(UsageError, "which is idle",
                gradients_of({.dp = 3,
                              .ep = 2,
                              .zero = 3 * (variant % 2),
                              .experts_zero = 3 * (variant / 2),
                              .shard_size = 1,
                              .micro_batches = 8,
                              .tree_order = true,
                              .layers = 1}));
    CHECK_FAILS(UsageError, "which is idle", simulate(2, [&](ProcessGroup& world) {
                  ShardedDataParallel dense(world, {{"u", {{"w", {32}}}}}, nullptr,
                                            {.micro_batches = 3});
                  ShardedDataParallel experts(world, {{"u", {{"e", {32}}}}}, nullptr,
                                              {.micro_batches = 3 + variant % 2});
                  dense.add_experts(experts);
                  const auto backward = [&](int) {
                    dense.forward(0, [](const Parameters&) {});
                    return world.allreduce(Tensor::zeros({2})), 1;
                  };
                  variant < 2 ? void(dense.compute_gradients(backward))
                              : void(dense.queue_gradients(backward));
                }));
  }
}

}  // namespace
}  // namespace rankwise::test

// Tests a step around a model that makes collectives of its own, as a mixture of experts does:
// skipped units, idle members, and a context whose members have different micro-batches.

#include "train/scalars.hpp"

namespace rankwise::test {
namespace {

using train::DataParallel;
using train::Parameters;
using train::Replicas;
using train::ShardedDataParallel;

/// Runs a dense unit, two experts between two alltoalls, and a dense unit. Rank 0 runs the first
/// expert, rank 1 both, and any other rank none. With `inside`, the dense units' callbacks make
/// the alltoalls.
void check_skipped_experts(const ProcessGroup& world, const ProcessGroup& routing,
                           const train::ShardingOptions& options, bool inside) {
  std::vector<train::Unit> units;
  for (const char* name : {"in", "first", "second", "out"})
    units.push_back({name, {{name, {16 * world.size()}}}});
  const auto initialize = [](std::size_t unit, const Parameters& p) {
    increase(p[0].value, static_cast<double>(unit + 1));
  };
  ShardedDataParallel shards(world, units, initialize, options);
  const auto run_unit = [&](std::size_t unit, bool backward, bool exchanges) {
    const auto use = [&](const Parameters& p) {
      CHECK(common_value(p[0].value) == unit + 1);
      if (backward) p[0].gradient.copy_from(p[0].value);
      if (exchanges) exchange_tokens(routing, backward ? 5 : 6);
    };
    backward ? shards.backward(unit, use) : shards.forward(unit, use);
  };
  const auto run_layer = [&](const std::array<std::size_t, 4>& order, bool backward) {
    run_unit(order[0], backward, inside);
    if (!inside) exchange_tokens(routing, 1);
    for (const std::size_t expert : {order[1], order[2]}) {
      if (world.rank() == 1 || (world.rank() == 0 && expert == 1))
        run_unit(expert, backward, false);
    }
    if (!inside) exchange_tokens(routing, 2);
    run_unit(order[3], backward, inside);
  };
  shards.compute_gradients([&](int) {
    run_layer({0, 1, 2, 3}, false);
    run_layer({3, 2, 1, 0}, true);
    return 1;
  });
  const std::array expected{1.0, 4.0 / world.size(), 3.0 / world.size(), 4.0};
  for (std::size_t unit = 0; unit < 4; ++unit)
    CHECK(common_value(shards.parameters().at(unit).gradient) == expected.at(unit));
}

TEST_CASE("a member may skip an expert between two alltoalls" * doctest::test_suite("backends")) {
  run(world_of(4), [](ProcessGroup& world) {
    const std::array routings{world, *world.split(0), *world.split(world.rank() % 2)};
    for (const train::Sharding sharding : kZeroStages) {
      for (const ProcessGroup& routing : routings) {
        check_skipped_experts(world, routing, {.sharding = sharding}, false);
        check_skipped_experts(world, routing,
                              {.sharding = sharding, .prefetch = 0, .micro_batches = 8}, false);
        check_skipped_experts(world, routing, {.sharding = sharding}, true);
      }
    }
  });
}

TEST_CASE("the alltoalls around a skipped expert may reach beyond the sharding's group") {
  simulate(4, [](ProcessGroup& world) {
    check_skipped_experts(*world.split(world.rank() / 2), world, {}, false);
  });
}

/// Rank 0 skips the middle unit, right before the first alltoall of each of a pipeline's passes.
void check_skip_before_alltoall(const ProcessGroup& world, train::Sharding sharding) {
  ShardedDataParallel shards(world,
                             {{"a", {{"a", {32}}}}, {"b", {{"b", {32}}}}, {"c", {{"c", {32}}}}},
                             nullptr, {.sharding = sharding, .micro_batches = 4});
  const auto run_units = [&](bool backward) {
    for (const std::size_t i : {0U, 1U, 2U}) {
      if (i == 2) exchange_tokens(world, 1);
      if (i == 1 && world.rank() == 0) continue;
      if (backward) {
        shards.backward(2 - i, [](const Parameters& p) { increase(p[0].gradient, 2); });
      } else {
        shards.forward(i, [](const Parameters&) {});
      }
    }
  };
  train::Stage stage = empty_stage();
  stage.forward = [&](const train::MicroBatch&) { run_units(false); };
  stage.backward = [&](const train::MicroBatch&) { run_units(true); };
  train::Pipeline(group_of_one(world), train::gpipe(1, 2)).compute_gradients(shards, stage);
  for (const train::Parameter& p : shards.parameters())
    CHECK(common_value(p.gradient) == (p.name == "b" ? 1 : 2));
}

TEST_CASE("a member may skip a unit before the first alltoall" * doctest::test_suite("backends")) {
  run(world_of(2), [](ProcessGroup& world) {
    for (const train::Sharding sharding : kZeroStages) check_skip_before_alltoall(world, sharding);
  });
}

TEST_CASE("a member may call ready() for an expert between two alltoalls, and another not") {
  simulate(2, [](ProcessGroup& world) {
    const Parameters model{ones_named("expert")};
    DataParallel replicas(world, model);
    replicas.compute_gradients([&](int m) {
      exchange_tokens(world, 1);
      if (m == 0) increase(model[0].gradient, 6), replicas.ready("expert");
      exchange_tokens(world, 2);
      return 1;
    });
    CHECK(common_value(model[0].gradient) == 3);
  });
}

void step_with_alltoall(const ProcessGroup& world, int micro_batches, int zero, bool pipelined) {
  DataParallel whole(world, {ones_named("w")}, {.micro_batches = micro_batches});
  ShardedDataParallel shards(
      world, {{"u", {{"w", {64}}}}}, nullptr,
      {.sharding = kZeroStages.at(std::max(zero - 1, 0)), .micro_batches = micro_batches});
  Replicas& replicas = zero == 0 ? static_cast<Replicas&>(whole) : shards;
  if (!pipelined) {
    replicas.compute_gradients([&](int) { return exchange_tokens(world, 1), 1; }, at(7));
    return;
  }
  train::Stage stage = empty_stage();
  stage.forward = stage.backward = [&](const train::MicroBatch&) { exchange_tokens(world, 1); };
  train::Pipeline(group_of_one(world), train::gpipe(1, replicas.rounds()))
      .compute_gradients(replicas, stage, at(7));
}

TEST_CASE("a collective that needs an idle member is an error that names the cause") {
  for (const char* backend : {"sim", "tcp"}) {
    for (const int micro_batches : {6, 3}) {
      for (int variant = 0; variant < 8; ++variant) {
        const Caught error = caught<UsageError>([&] {
          run(world_of(backend, 4), [&](ProcessGroup& world) {
            step_with_alltoall(world, micro_batches, variant % 4, variant >= 4);
          });
        });
        CHECK_SAYS(error, "alltoall at job.cpp:30");
        CHECK_SAYS(error, "which is idle. compute_gradients at job.cpp:7 shares " +
                              std::to_string(micro_batches) + " micro-batches unevenly among 4");
      }
    }
  }
}

TEST_CASE("uneven micro-batches are no error if the members make the same collectives") {
  simulate(4, [](ProcessGroup& world) {
    const Parameters model{ones_named("w")};
    DataParallel replicas(world, model, {.micro_batches = 6});
    const ProcessGroup equally_busy = *world.split(world.rank() % 2);
    for (int step = 0; step < 2; ++step) {
      replicas.compute_gradients([&](int m) {
        exchange_tokens(equally_busy, 1);
        exchange_tokens(world, 2);
        if (world.rank() % 2 == 0) exchange_tokens(world, 2);  // For its missing micro-batch.
        return increase(model[0].gradient, m), 1;
      });
      CHECK(common_value(model[0].gradient) == 2.5);
    }
  });
}

TEST_CASE("a halo among members that have different micro-batches is refused") {
  const auto step_with = [](const std::vector<std::string>& axes) {
    simulate(4, [&](ProcessGroup& world) {
      const Mesh mesh(world, {{axes[0], 2}, {axes[1], 2}});
      DataParallel replicas(mesh.join(axes), {}, {.context_size = 2});
      const train::Halo halo(mesh["cp"], 2);
      const std::int64_t samples =
          replicas.compute_gradients([&](int) { return halo.forward(Tensor::zeros({3})), 1; });
      CHECK(samples == 4);
    });
  };
  step_with({"dp", "cp"});
  CHECK_FAILS(UsageError, "the context's axis must come after", step_with({"cp", "dp"}));
}

}  // namespace
}  // namespace rankwise::test

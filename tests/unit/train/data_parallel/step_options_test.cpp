// Tests the options master_weights, gradient_dtype, accumulate_in_place and check_every.

#include "scratch.hpp"
#include "train/scalars.hpp"

namespace rankwise::test {
namespace {

using train::DataParallel;
using train::Parameters;
using train::ShardedDataParallel;

constexpr std::int64_t kWaveSize = 80;

void fill_with_wave(const Tensor& tensor, int phase) {
  std::vector<float> values(kWaveSize);
  for (int i = 0; i < kWaveSize; ++i) values[i] = std::sin(static_cast<float>(phase + 3 * i));
  tensor.copy_from(Tensor::from(values).to(tensor.dtype()));
}

std::vector<float> floats_in(const Tensor& tensor) {
  return tensor.to(Device::cpu()).to(DType::Float32).to_vector<float>();
}

train::Parameter wave_named(const std::string& name, DType dtype, const Device& device) {
  train::Parameter parameter{name, Tensor::zeros({kWaveSize}, dtype, device),
                             Tensor::zeros({kWaveSize}, dtype, device)};
  fill_with_wave(parameter.value, 0);
  return parameter;
}

/// Each micro-batch's gradient depends on the weights.
int wave_backward(const train::Parameter& p, int micro_batch) {
  fill_with_wave(p.gradient, micro_batch + static_cast<int>(1000 * floats_in(p.value)[1]));
  return 3;
}

/// One bfloat16 weight, under both kinds of data parallelism.
struct BothKinds {
  BothKinds(const ProcessGroup& group, int micro_batches)
      : model{wave_named("w", DType::BFloat16, group.device())},
        whole(group, model,
              {.micro_batches = micro_batches, .tree_order = true, .master_weights = true}),
        shards(group, {{"u", {{"w", {kWaveSize}, DType::BFloat16}}}},
               [](std::size_t, const Parameters& p) { fill_with_wave(p[0].value, 0); },
               {.micro_batches = micro_batches, .tree_order = true}) {}

  void step_whole() {
    whole.compute_gradients([&](int m) { return wave_backward(model[0], m); });
    train::AdamW(whole.parameters(), {.learning_rate = 0.01}).step();
  }

  void step_shards() {
    shards.compute_gradients([&](int m) {
      return shards.backward(0, [&](const Parameters& p) { wave_backward(p[0], m); }), 3;
    });
    train::AdamW(shards.parameters(), {.learning_rate = 0.01}).step();
  }

  void check_equal() {
    const train::Parameter& master = whole.parameters().at(0);
    for (const train::Parameter& shard : shards.parameters()) {
      const std::int64_t first = shard.part->first;
      CHECK(floats_in(master.value.slice(first, first + shard.value.numel())) ==
            floats_in(shard.value));
    }
    shards.forward(
        0, [&](const Parameters& p) { CHECK(floats_in(p[0].value) == floats_in(model[0].value)); });
    CHECK(floats_in(master.value) != floats_in(model[0].value));
  }

  Parameters model;
  DataParallel whole;
  ShardedDataParallel shards;
};

TEST_CASE("master weights get the bits that sharding gives" * doctest::test_suite("backends")) {
  for (const auto& sizes : {std::pair(1, 1), {1, 3}, {3, 7}}) {
    run(world_of(sizes.first), [&](ProcessGroup& world) {
      BothKinds both(world, sizes.second);
      for (int step = 0; step < 3; ++step) both.step_whole(), both.step_shards();
      both.check_equal();
      const train::Parameter& master = both.whole.parameters().at(0);
      CHECK(master.gradient.dtype() == DType::Float32);
      CHECK(master.working_value.data() == both.model[0].value.data());
    });
  }
}

TEST_CASE("a model may add to float32 gradients in place" * doctest::test_suite("backends")) {
  // Three members share 7 micro-batches, so two are idle in the last round, and with 2 one always
  // is.
  for (const auto& sizes : {std::tuple(1, 0, 7), {1, 0, 2}, {3, 0, 7}, {3, 1, 7}}) {
    run(world_of(3), [&](ProcessGroup& world) {
      const auto [zero, shard_size, micro_batches] = sizes;
      ShardedDataParallel shards(world, {{"u", {{"w", {kWaveSize}, DType::BFloat16}}}}, {},
                                 {.sharding = static_cast<train::Sharding>(zero),
                                  .shard_size = shard_size,
                                  .micro_batches = micro_batches,
                                  .accumulate_in_place = true});
      for (int step = 0; step < 2; ++step) {
        shards.compute_gradients([&](int m) {
          shards.backward(0, [&](const Parameters& p) {
            const Tensor term = Tensor::full({kWaveSize}, static_cast<float>(1001 + 2 * m));
            fold(std::array{p[0].gradient, term.to(world.device())}, p[0].gradient, ReduceOp::Sum);
          });
          return 1;
        });
        const Tensor& mean = shards.parameters().at(0).gradient;
        CHECK(floats_in(mean) ==
              std::vector(mean.numel(), static_cast<float>(1000 + micro_batches)));
      }
    });
  }
  simulate(1, [](ProcessGroup& world) {
    CHECK_FAILS(
        UsageError, "tree_order cannot hold",
        ShardedDataParallel(world, {}, {}, {.tree_order = true, .accumulate_in_place = true}));
  });
}

TEST_CASE("a guard and hybrid sharding work where only one rank is played") {
  Config config = config_on(R"("h100")", 16);
  config.device = "meta";
  const auto step_time = [&] {
    return simulate(config, [](ProcessGroup& world) {
      ShardedDataParallel shards(world, {{"u", {{"w", {1 << 28}}}}}, {}, {.shard_size = 8});
      train::GradientGuard guard(world, shards.parameters(), {.max_norm = 1});
      auto start = world.now();
      for (int step = 0; step < 3; ++step) {
        start = world.now();
        shards.compute_gradients([](int) { return 1; });
        CHECK(guard.admit());
      }
      return static_cast<double>((world.now() - start).count());
    })[0];
  };
  const double all = step_time();
  config.sim.play = {9};
  CHECK(step_time() == doctest::Approx(all).epsilon(0.02));
}

TEST_CASE("only trained 16-bit parameters get masters, which start as rank 0's weights") {
  simulate(2, [](ProcessGroup& world) {
    Parameters model{wave_named("half", DType::Float16, Device::cpu()), ones_named("float"),
                     wave_named("frozen", DType::BFloat16, Device::cpu())};
    model[2].gradient = Tensor();
    const std::vector first = floats_in(model[0].value);
    fill_with_wave(model[0].value, world.rank());
    const DataParallel replicas(world, model, {.master_weights = true});
    CHECK(floats_in(replicas.parameters()[0].value) == first);
    for (const std::size_t i : {1U, 2U}) {
      CHECK(replicas.parameters()[i].value.data() == model[i].value.data());
      CHECK(replicas.parameters()[i].gradient.data() == model[i].gradient.data());
    }
  });
}

TEST_CASE("weights that are set after their masters were made are refused, and not lost") {
  simulate(1, [](ProcessGroup& world) {
    BothKinds both(world, 1);
    fill_with_wave(both.model[0].value, 1);
    CHECK_FAILS(UsageError, "weights of \"w\" differ from their float32 masters",
                both.step_whole());
    fill_with_wave(both.whole.parameters()[0].value, 1);
    both.step_whole();
  });
}

TEST_CASE("checkpoints move between master weights and sharding, and refuse an overflow") {
  const Scratch scratch;
  simulate(2, [&](ProcessGroup& world) {
    BothKinds both(world, 2);
    train::Checkpoints checkpoints(world, scratch / "run");
    both.step_whole();
    checkpoints.save(1, both.whole.state());
    CHECK(checkpoints.load_latest(both.shards.state()) == 1);
    both.step_shards();
    checkpoints.save(2, both.shards.state());
    CHECK(checkpoints.load_latest(both.whole.state()) == 2);
    both.check_equal();

    const DataParallel half(world, {wave_named("w", DType::Float16, Device::cpu())},
                            {.master_weights = true});
    both.whole.parameters()[0].value.copy_from(Tensor::full({kWaveSize}, 1e6F));
    checkpoints.save(3, both.whole.state());
    CHECK_FAILS(train::CheckpointError, "float16", checkpoints.load_latest(half.state()));
  });
}

TEST_CASE("a tied weight with masters is summed in float32, and the drift check sees masters") {
  Config config = world_of("sim", 2);
  config.sim.strict = true;
  const auto train_with = [&](double other_rate) {
    simulate(config, [&](ProcessGroup& world) {
      const Parameters model{wave_named("tied", DType::BFloat16, Device::cpu())};
      DataParallel replicas(group_of_one(world), model, {.master_weights = true});
      train::Sgd optimizer(replicas.parameters(),
                           {.learning_rate = world.rank() == 0 ? 1e-6 : other_rate});
      train::Pipeline pipeline(world, train::gpipe(2, 1));
      train::Stage stage = empty_stage();
      stage.backward = [&](const train::MicroBatch&) {
        increase(model[0].gradient, world.rank() == 0 ? 1024 : 1);
      };
      for (int step = 0; step < 3; ++step) {
        pipeline.compute_gradients(replicas, stage);
        CHECK(common_value(replicas.parameters()[0].gradient) == 1025);
        optimizer.step();
      }
    });
  };
  train_with(1e-6);
  CHECK_FAILS(TrainingError, "the learning rates differ", train_with(2e-6));
}

/// Runs a step of 4 rounds in which each micro-batch has 1 sample and the gradient `term(round)`.
/// Returns the gradient.
double mean_sent_as(const ProcessGroup& world, std::optional<DType> dtype, int zero,
                    const std::function<double(int)>& term) {
  const int micro_batches = 4 * world.size();
  int round = 0;
  if (zero == 0) {
    const Parameters model{ones_named("w", 64, world.device())};
    DataParallel(world, model, {.micro_batches = micro_batches, .gradient_dtype = dtype})
        .compute_gradients([&](int) { return increase(model[0].gradient, term(round++)), 1; });
    return common_value(model[0].gradient);
  }
  ShardedDataParallel shards(world, {{"u", {{"w", {64}}}}}, nullptr,
                             {.sharding = kZeroStages.at(zero - 1),
                              .shard_size = zero == 2 ? 0 : 2,
                              .micro_batches = micro_batches,
                              .gradient_dtype = dtype});
  shards.compute_gradients([&](int) {
    shards.backward(0, [&](const Parameters& p) { increase(p[0].gradient, term(round++)); });
    return 1;
  });
  return common_value(shards.parameters().at(0).gradient);
}

TEST_CASE("16-bit gradients are rounded only for their way" * doctest::test_suite("backends")) {
  run(world_of(4), [](ProcessGroup& world) {
    for (int zero = 0; zero < 4; ++zero) {
      // In bfloat16, 256 + 1 would be 256.
      const auto cancels = [](int round) { return std::array{256, 1, -256, 1}.at(round); };
      CHECK(mean_sent_as(world, DType::BFloat16, zero, cancels) == 0.5);
      CHECK(mean_sent_as(world, DType::BFloat16, zero, [](int) { return 257; }) == 256);
      CHECK(mean_sent_as(world, DType::Float16, zero, [](int) { return 65504; }) == 65504);
      CHECK(std::isinf(mean_sent_as(world, DType::Float16, zero, [](int) { return 1e6; })));
    }
  });
}

TEST_CASE("16-bit gradients take half the bytes") {
  const auto bytes_with = [](std::optional<DType> dtype, int zero) {
    Config config = world_of("sim", 4);
    std::int64_t bytes = 0;
    config.on_event = [&](const TraceEvent& event) {
      const bool reduces = event.name == "allreduce" || event.name == "reduce_scatter";
      // The counts of samples are smaller than any gradient.
      if (reduces && event.rank == 0 && event.bytes > 32) bytes += event.bytes;
    };
    simulate(config,
             [&](ProcessGroup& world) { mean_sent_as(world, dtype, zero, [](int) { return 1; }); });
    return bytes;
  };
  for (int zero = 0; zero < 4; ++zero) {
    const std::int64_t full = bytes_with(std::nullopt, zero);
    CHECK(full >= 256);
    for (const DType dtype : {DType::Float16, DType::BFloat16})
      CHECK(2 * bytes_with(dtype, zero) == full);
  }
}

TEST_CASE("one member rounds no gradient, and invalid options are refused") {
  simulate(1, [](ProcessGroup& world) {
    CHECK(mean_sent_as(world, DType::BFloat16, 0, [](int) { return 257; }) == 257);
    CHECK_FAILS(UsageError, "gradient_dtype is int8",
                DataParallel(world, {}, {.gradient_dtype = DType::Int8}));
    CHECK_FAILS(UsageError, "set only one of the two",
                ShardedDataParallel(world, {}, nullptr,
                                    {.tree_order = true, .gradient_dtype = DType::BFloat16}));
    CHECK_FAILS(UsageError, "check_every is -1", DataParallel(world, {}, {.check_every = -1}));
  });
}

TEST_CASE("check_every names the weight and the rank that differ" *
          doctest::test_suite("backends")) {
  run(world_of(3), [](ProcessGroup& world) {
    Parameters model{ones_named("a", 2, world.device()), ones_named("statistics"),
                     wave_named("b", DType::BFloat16, world.device())};
    model[1].gradient = Tensor();
    DataParallel replicas(world, model, {.master_weights = true, .check_every = 3});
    const auto step = [&] { replicas.compute_gradients([](int) { return 1; }, at(7)); };
    increase(model[1].value, world.rank());
    for (int i = 0; i < 3; ++i) step();
    if (world.rank() == 1) fill_with_wave(model[2].value, 1);
    for (int i = 0; i < 2; ++i) step();
    const Caught error = caught<MismatchError>(step);
    CHECK_SAYS(error, "\"b\"");
    CHECK_SAYS(error, "job.cpp:7");
    CHECK(error.ranks == std::vector{1});
    fill_with_wave(model[2].value, 0);
    step();
  });
}

}  // namespace
}  // namespace rankwise::test

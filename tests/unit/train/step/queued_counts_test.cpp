// Tests the counts of a queued step, which stay on the GPU: empty steps, unused parameters and
// experts. It also tests what such a step, or its capture, refuses.

#include "train/scalars.hpp"

namespace rankwise::test {
namespace {

using train::DataParallel;
using train::Parameters;

void on_simulated_gpus(int size, const RankMain& rank_main) {
  for (const char* device : {"cuda", "virtual"}) {
    Config config = world_of("sim", size);
    config.device = device;
    run(config, rank_main);
  }
}

std::int64_t count_in(const Tensor& samples) { return samples.to_vector<std::int64_t>().at(0); }

TEST_CASE("a queued step without samples steps nothing" * doctest::test_suite("backends")) {
  run(world_of(2), [](ProcessGroup& world) {
    const Parameters model{ones_named("w", 2, world.device())};
    DataParallel replicas(world, model, {.context_size = 2});
    train::Sgd optimizer(model, {.learning_rate = 1, .weight_decay = 0.5});
    for (const int samples : {0, 4}) {
      const Tensor total = replicas.queue_gradients(
          [&](int) { return increase(model[0].gradient, 1), world.rank() * samples; });
      optimizer.step();
      CHECK(total.device() == world.device());
      CHECK(count_in(total) == samples);
      CHECK(common_value(model[0].gradient) == (samples == 0 ? 0 : 0.5));
      CHECK(common_value(model[0].value) == (samples == 0 ? 1 : 0));
    }
  });
}

TEST_CASE("a queued step counts the uses of more parameters than one kernel takes") {
  constexpr int kParameters = 4100;
  on_simulated_gpus(1, [](ProcessGroup& world) {
    const Tensor values = Tensor::full({kParameters}, 1.0F).to(world.device());
    const Tensor gradients = values.clone();
    Parameters model;
    for (int i = 0; i < kParameters; ++i)
      model.push_back({std::to_string(i), values.slice(i, i + 1), gradients.slice(i, i + 1)});
    DataParallel replicas(world, model);
    // DataParallel numbers its parameters from the last.
    const Parameters some{model[3], model[4], model[5], model[6], model.back()};
    replicas.queue_gradients([&](int) {
      for (const int i : {4, 5, kParameters - 1}) replicas.unused(model[i].name);
      return 1;
    });
    train::Sgd(some, {.learning_rate = 1, .weight_decay = 1}).step();
    CHECK(values.slice(3, 7).to_vector<float>() == std::vector{0.0F, 1.0F, 1.0F, 0.0F});
    CHECK(common_value(model.back().value) == 1);
  });
}

/// The dense step has two micro-batches of 3 samples on each of 2 ranks, and each rank's expert
/// gets 12 from each of its steps. Only its first step uses it.
void check_queued_experts(const ProcessGroup& world, bool inside, bool queued_experts) {
  const Parameters model{ones_named("expert", 2, world.device())};
  DataParallel dense(world, {ones_named("dense", 2, world.device())}, {.micro_batches = 4});
  DataParallel experts(group_of_one(world), model);
  int steps = 0;
  const auto dense_step = [&](const std::function<void()>& within) {
    return dense.queue_gradients([&](int) { return within(), 3; });
  };
  const auto expert_step = [&](const std::function<void()>& within) {
    const auto backward = [&](int) {
      if (steps++ > 0) experts.unused("expert");
      return within(), increase(model[0].gradient, 12), 0;
    };
    return queued_experts ? experts.queue_gradients(backward)
                          : Tensor::full({}, experts.compute_gradients(backward));
  };
  CHECK(12 == count_in(inside ? dense_step([&] { expert_step([] {}); })
                              : expert_step([&] { dense_step([] {}); })));
  train::Sgd(model, {.learning_rate = 1}).step();
  CHECK(common_value(model[0].value) == (inside ? -1 : 0));
}

TEST_CASE("queued experts divide by all samples" * doctest::test_suite("backends")) {
  run(world_of(2), [](ProcessGroup& world) {
    for (const bool inside : {true, false}) {
      for (const bool queued_experts : {true, false})
        check_queued_experts(world, inside, queued_experts);
    }
  });
}

TEST_CASE("queued experts whose step follows the dense one need its count") {
  on_simulated_gpus(2, [](ProcessGroup& world) {
    DataParallel dense(world, {ones_named("dense", 1, world.device())});
    DataParallel experts(group_of_one(world), {ones_named("expert", 1, world.device())});
    const Tensor tokens = Tensor::zeros({2});
    const auto step = [&](int samples) {
      dense.queue_gradients([&](int) { return world.alltoall(tokens, tokens), 1; });
      experts.queue_gradients([&](int) { return samples; });
    };
    step(2);
    CHECK_FAILS(UsageError, "their count is wrong", step(1));
  });
}

TEST_CASE("a collective that needs an idle member is named in a queued step too") {
  for (const char* backend : {"sim", "sim-virtual", "nccl"}) {
    CHECK_FAILS(UsageError, "which is idle. queue_gradients at job.cpp:7",
                run(world_of(backend, 2), [](ProcessGroup& world) {
                  DataParallel replicas(world, {ones_named("w", 1, world.device())},
                                        {.micro_batches = 3});
                  const Tensor x = Tensor::zeros({2}, DType::Float32, world.device());
                  replicas.queue_gradients([&](int) { return world.allreduce(x), 1; }, at(7));
                }));
  }
}

TEST_CASE("a queued step of shards names a collective that needs an idle member") {
  const auto step = [](ProcessGroup& world) {
    train::ShardedDataParallel shards(world, {{"a", {{"a", {4}}}}, {"b", {{"b", {4}}}}}, nullptr,
                                      {.micro_batches = 3});
    const Tensor x = Tensor::zeros({2}, DType::Float32, world.device());
    const auto use = [&](const Parameters&) { world.allreduce(x); };
    shards.queue_gradients([&](int) {
      for (const int unit : {0, 1}) shards.forward(unit, use);
      for (const int unit : {1, 0}) shards.backward(unit, use);
      return 1;
    });
  };
  for (const char* backend : {"sim", "sim-virtual", "nccl"})
    CHECK_FAILS(UsageError, "which is idle", run(world_of(backend, 2), step));
}

TEST_CASE("members must all queue a step, or none") {
  CHECK_FAILS(MismatchError, ", queued", simulate(2, [](ProcessGroup& world) {
                DataParallel replicas(world, {ones_named("w")});
                const auto backward = [](int) { return 1; };
                if (world.rank() == 0) replicas.queue_gradients(backward);
                if (world.rank() == 1) replicas.compute_gradients(backward);
              }));
  CHECK_THROWS_AS(simulate(2,
                           [](ProcessGroup& world) {
                             train::Pipeline pipeline(world, train::gpipe(2, 1));
                             if (world.rank() == 0) pipeline.queue_run(empty_stage());
                             if (world.rank() == 1) pipeline.run(empty_stage());
                           }),
                  MismatchError);
}

TEST_CASE("an optimizer needs the count of one parameter, which outlives the replicas") {
  on_simulated_gpus(1, [](ProcessGroup& world) {
    const train::Parameter all = ones_named("all", 2, world.device());
    const Parameters model{{"a", all.value.slice(0, 1), all.gradient.slice(0, 1)},
                           {"b", all.value.slice(1, 2), all.gradient.slice(1, 2)}};
    std::optional<DataParallel> replicas(std::in_place, world, model);
    replicas->queue_gradients([&](int) { return replicas->unused("a"), 1; });
    CHECK_FAILS(UsageError, "more than one parameter", train::Sgd({all}).step());
    replicas.reset();
    train::Sgd(model, {.learning_rate = 1, .weight_decay = 1}).step();
    CHECK(all.value.to_vector<float>() == std::vector{1.0F, 0.0F});
  });
}

TEST_CASE("a queued pipeline must name the gradients that its forward passes write") {
  for (const char* backend : {"sim", "sim-virtual", "nccl"}) {
    run(world_of(backend, 1), [](ProcessGroup& world) {
      const Parameters model{ones_named("head", 1, world.device())};
      DataParallel replicas(world, model, {.micro_batches = 2});
      train::Pipeline pipeline(world, train::gpipe(1, 2));
      train::Stage stage = empty_stage();
      stage.loss = [&](const train::MicroBatch&) { return increase(model[0].gradient, 3), 1; };
      CHECK_FAILS(UsageError, "wrote the gradient of \"head\"",
                  pipeline.queue_gradients(replicas, stage));
      stage.forward_gradients = {"tail"};
      CHECK_FAILS(UsageError, "forward_gradients(\"tail\"): no parameter",
                  pipeline.queue_gradients(replicas, stage));
      stage.forward_gradients = {"head"};
      pipeline.queue_gradients(replicas, stage);
      CHECK(common_value(model[0].gradient) == 3);
    });
  }
}

TEST_CASE("on a GPU, a later write of an undeclared gradient changes no weight, and is reported") {
  for (const auto& variant :
       {std::pair("nccl", false), {"nccl", true}, {"sim-virtual", false}, {"sim-virtual", true}}) {
    const bool captured = variant.second;
    CHECK_FAILS(UsageError, "in an earlier step",
                run(world_of(variant.first, 2), [&](ProcessGroup& world) {
                  const Stream stream = Stream::create(world.device());
                  const StreamScope scope(stream);
                  const Parameters model{ones_named("head", 1, world.device())};
                  DataParallel replicas(world, model, {.micro_batches = 4});
                  train::Sgd optimizer(model, {.learning_rate = 1, .weight_decay = 0.5});
                  train::Pipeline pipeline(group_of_one(world), train::gpipe(1, 2));
                  train::Stage stage = empty_stage();
                  Tensor samples;
                  const auto step = [&] {
                    samples = pipeline.queue_gradients(replicas, stage);
                    optimizer.step();
                  };
                  step();
                  step();
                  CHECK(common_value(model[0].value) == 0.25);

                  stage.forward = [&](const train::MicroBatch&) {
                    if (world.rank() == 1) model[0].gradient.copy_from(model[0].value);
                  };
                  const Graph graph = captured ? Graph::capture(stream, step) : Graph();
                  if (captured) graph.launch(stream);
                  stage.forward = captured ? empty_stage().forward : stage.forward;
                  step();
                  CHECK(count_in(samples) < 0);
                  CHECK(std::isnan(model[0].gradient.to_vector<float>().at(0)));
                  CHECK(common_value(model[0].value) == 0.25);
                  world.barrier();
                  step();
                }));
  }
}

TEST_CASE("a capture refuses a step that needs the host") {
  const auto rank_main = [](ProcessGroup& world) {
    const Stream stream = Stream::create(world.device());
    DataParallel replicas(world, {ones_named("w", 1, world.device())});
    DataParallel on_host(world, {ones_named("h")});
    train::Pipeline pipeline(world, train::gpipe(1, 1));
    train::Stage host_stage = empty_stage();
    host_stage.device = Device::cpu();
    const auto backward = [](int) { return 1; };
    const std::vector<std::pair<std::string, std::function<void()>>> refused{
        {"call queue_gradients instead", [&] { replicas.compute_gradients(backward); }},
        {"queue one step before the capture", [&] { replicas.queue_gradients(backward); }},
        {"not all its gradients are on the GPU", [&] { on_host.queue_gradients(backward); }},
        {"call queue_run instead", [&] { pipeline.run(empty_stage()); }},
        {"cannot hold a stage on cpu", [&] { pipeline.queue_run(host_stage); }}};
    for (const auto& one : refused)
      CHECK_FAILS(UsageError, one.first, Graph::capture(stream, one.second));
  };
  for (const char* backend : {"nccl", "sim-virtual"}) run(world_of(backend, 1), rank_main);
}

}  // namespace
}  // namespace rankwise::test

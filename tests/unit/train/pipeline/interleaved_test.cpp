// Tests training under an interleaved schedule: that it changes no bits, and what it refuses.

#include "train/layered_model.hpp"

namespace rankwise::test {
namespace {

using train::DataParallel;
using train::MicroBatch;
using train::Parameters;
using train::Pipeline;

void check_interleaving(LayeredRun run, const std::string& backend = "sim") {
  INFO("stages ", run.pp, ", replicas ", run.dp, ", ZeRO ", run.zero, ", micro-batches ",
       run.micro_batches, ", queued ", run.queued);
  const Gradients interleaved = gradients_of(run, backend);
  run.chunks = 1;
  CHECK(interleaved == gradients_of(run));
}

TEST_CASE("interleaving changes no bits, queued or not" * doctest::test_suite("backends")) {
  for (const bool queued : {false, true}) {
    for (const int zero : {0, 3}) {
      check_interleaving(
          {.pp = 2, .chunks = 2, .dp = 2, .zero = zero, .micro_batches = 5, .queued = queued},
          chosen_backend());
    }
    check_interleaving({.chunks = 3, .queued = queued}, chosen_backend());
  }
}

TEST_CASE("interleaving changes no bits with any number of stages and micro-batches") {
  for (const auto& [stages, chunks] : {std::pair(1, 2), {2, 3}, {3, 2}}) {
    for (const int micro_batches : {1, 2, 4, 7})
      check_interleaving({.pp = stages, .chunks = chunks, .micro_batches = micro_batches});
  }
}

TEST_CASE("interleaving changes no bits under sharding, with tree_order and idle members") {
  for (int variant = 0; variant < 8; ++variant) {
    check_interleaving({.pp = 1 + variant / 4,
                        .chunks = 3,
                        .dp = 3,
                        .zero = variant % 4,
                        .micro_batches = 7,
                        .tree_order = variant % 3 != 0,
                        .queued = variant % 2 == variant / 4});
  }
}

/// One stage of two chunks, with a weight in each.
struct TwoChunks {
  TwoChunks(const ProcessGroup& world, int micro_batches)
      : model{ones_named("a", 2, world.device()), ones_named("b", 2, world.device())},
        replicas(world, model, {.micro_batches = micro_batches}),
        pipeline(world, train::interleaved_one_f_one_b(1, micro_batches, 2)) {
    chunks[0].parameters = {"a"};
    chunks[1].parameters = {"b"};
  }

  void step() { pipeline.compute_gradients(replicas, chunks); }
  std::function<void(const MicroBatch&)> writer(std::size_t index) const {
    return [this, index](const MicroBatch&) { increase(model[index].gradient, 1); };
  }

  Parameters model;
  DataParallel replicas;
  Pipeline pipeline;
  std::vector<train::Stage> chunks{empty_stage(), empty_stage()};
};

TEST_CASE("the chunks must list the parameters that they use") {
  simulate(1, [](ProcessGroup& world) {
    TwoChunks two(world, 2);
    CHECK_FAILS(UsageError, "a Stage for each of the schedule's 2 chunks, but got 1",
                two.pipeline.run(empty_stage()));
    two.chunks[1].parameters = {};
    CHECK_FAILS(UsageError, "no chunk lists \"b\"", two.step());
    two.chunks[1].parameters = {"b", "c"};
    CHECK_FAILS(UsageError, "chunk 1 lists \"c\", but", two.step());
    two.chunks[1].parameters = {"b"};
    two.chunks[1].backward = [&](const MicroBatch&) { two.replicas.ready("a"); };
    CHECK_FAILS(UsageError, "ready(\"a\"): chunk 1 does not list it", two.step());

    train::ShardedDataParallel shards(world, {{"a", {{"a", {2}}}}, {"b", {{"b", {2}}}, true}},
                                      nullptr, {.micro_batches = 2});
    for (const std::size_t unit : {0U, 1U}) {
      two.chunks[unit].backward = empty_stage().backward;
      two.chunks[1 - unit].backward = [&](const MicroBatch&) {
        shards.backward(unit, [](const Parameters&) {});
      };
      CHECK_FAILS(UsageError, "lists no parameter of unit " + std::to_string(unit),
                  two.pipeline.compute_gradients(shards, two.chunks));
    }
    two.chunks[1].input_shape = [](int) { return Shape{2}; };
    CHECK_FAILS(UsageError, "but the input of chunk 1 is float32[2]", two.step());
  });
}

TEST_CASE("a write to another chunk's gradient is refused in any pass") {
  simulate(1, [](ProcessGroup& world) {
    for (int variant = 0; variant < 12; ++variant) {
      TwoChunks two(world, 3);
      const std::size_t chunk = variant % 2;
      train::Stage& stage = two.chunks[chunk];
      (variant / 2 % 2 == 0 ? stage.forward : stage.backward) = [&](const MicroBatch& batch) {
        if (batch.index == variant / 4) two.writer(1 - chunk)(batch);
      };
      CHECK_FAILS(UsageError,
                  chunk == 0 ? "does not list \"b\" wrote" : "does not list \"a\" wrote",
                  two.step());
    }
  });
}

TEST_CASE("on a GPU, a queued write to another chunk's gradient changes no weight") {
  for (const char* backend : {"sim-virtual", "nccl"}) {
    run(world_of(backend, 1), [](ProcessGroup& world) {
      TwoChunks two(world, 2);
      two.pipeline.queue_gradients(two.replicas, two.chunks);
      two.chunks[0].backward = two.writer(1);
      CHECK(two.pipeline.queue_gradients(two.replicas, two.chunks).to_vector<std::int64_t>()[0] <
            0);
      train::Sgd(two.model, {.learning_rate = 1, .weight_decay = 1}).step();
      CHECK(common_value(two.model[1].value) == 1);
      CHECK_FAILS(UsageError, "not among its parameters", two.step());
    });
  }
}

TEST_CASE(
    "a gradient that two chunks list keeps what each pass writes, and is used if one uses it") {
  simulate(1, [](ProcessGroup& world) {
    for (const int micro_batches : {1, 3}) {
      TwoChunks two(world, micro_batches);
      two.chunks[1].parameters = {"a", "b"};
      two.chunks[0].forward = two.chunks[1].forward = two.writer(0);
      two.chunks[1].backward = [&](const MicroBatch& batch) {
        two.writer(0)(batch);
        two.replicas.ready("a");
        two.replicas.unused("b");
      };
      two.chunks[0].backward = [&](const MicroBatch&) { two.replicas.unused("a"); };
      two.step();
      CHECK(common_value(two.model[0].gradient) == 3);
      CHECK(*two.model[0].used);
      CHECK_FALSE(*two.model[1].used);
    }
  });
}

/// Returns the time of a queued step on GPUs without values, in which a forward pass takes 10 ms.
std::chrono::nanoseconds queued_time(int stages, int micro_batches, int chunks,
                                     std::chrono::milliseconds backward, std::int64_t floats = 1) {
  Config config = config_on(R"("h100")", stages);
  config.device = "meta";
  return std::ranges::max(simulate(config, [&](ProcessGroup& world) {
    const Stream stream = Stream::current(world.device());
    Parameters model;
    std::vector pieces(chunks, empty_stage());
    for (train::Stage& piece : pieces) {
      piece.parameters = {std::to_string(model.size() * stages + world.rank())};
      model.push_back(ones_named(piece.parameters[0], 2, world.device()));
      piece.input_shape = piece.output_shape = [=](int) { return Shape{floats}; };
      piece.forward = [&](const MicroBatch&) { stream.launch({.name = "f", .time = 10ms}, [] {}); };
      piece.backward = [&](const MicroBatch&) {
        stream.launch({.name = "b", .time = backward}, [] {});
      };
    }
    DataParallel replicas(group_of_one(world), model, {.micro_batches = micro_batches});
    Pipeline pipeline(world, train::interleaved_one_f_one_b(stages, micro_batches, chunks));
    pipeline.queue_gradients(replicas, pieces);
    stream.synchronize();
    world.barrier();
    const auto start = world.now();
    pipeline.queue_gradients(replicas, pieces);
    stream.synchronize();
    return world.now() - start;
  }));
}

TEST_CASE("a queued step on GPUs has the same bubble, however long a backward pass is") {
  for (const auto backward : {10ms, 20ms, 35ms}) {
    for (const auto& [stages, count, chunks] : {std::tuple(2, 4, 3), {4, 8, 1}, {4, 8, 2}}) {
      const auto ideal = (chunks * count + stages - 1) * (10ms + backward);
      const std::chrono::nanoseconds time = queued_time(stages, count, chunks, backward);
      CHECK(time >= ideal);
      CHECK(time / 1us < ideal / 1us * 101 / 100);
    }
  }
}

TEST_CASE("in its steady phase, an interleaved schedule hides its transfers") {
  // A transfer takes about 2 ms, and slows the kernel beside it by 0.3 ms.
  const auto time = [](int micro_batches) {
    return queued_time(4, micro_batches, 3, 20ms, 1 << 27);
  };
  CHECK((time(24) - time(8)) / (16 * 3) / 1us < 31'500);
}

TEST_CASE("a graph holds an interleaved step with experts, masters and 16-bit gradients") {
  for (const char* backend : {"sim-virtual", "nccl"}) {
    run(world_of(backend, 4), [](ProcessGroup& world) {
      const Mesh mesh(world, {{"pp", 2}, {"dp", 2}});
      const Stream stream = Stream::create(world.device());
      const StreamScope scope(stream);
      const std::string stage = std::to_string(mesh["pp"].rank());
      const Tensor weight = Tensor::full({2}, 1.0F).to(DType::BFloat16).to(world.device());
      const Tensor gradient = weight.clone();
      DataParallel dense(mesh["dp"], {{"w" + stage, weight, gradient}},
                         {.micro_batches = 6,
                          .master_weights = true,
                          .gradient_dtype = DType::Float16,
                          .check_every = 1});
      train::ShardedDataParallel experts(
          mesh["dp"], {{"experts", {{"e" + stage, {32}}}}},
          [](std::size_t, const Parameters& p) { increase(p[0].value, 1); }, {.micro_batches = 6});
      dense.add_experts(experts);
      std::vector chunks(2, empty_stage());
      chunks[0].parameters = {"w" + stage};
      chunks[0].backward = [&](const MicroBatch&) { gradient.copy_from(weight); };
      chunks[1].parameters = {"e" + stage};
      chunks[1].backward = [&](const MicroBatch&) {
        experts.backward(0, [](const Parameters& p) { p[0].gradient.copy_from(p[0].value); });
      };
      Pipeline pipeline(mesh["pp"], train::interleaved_one_f_one_b(2, 3, 2));
      train::Sgd optimizer(dense.parameters(), {.learning_rate = 0.5});
      const auto step = [&] {
        pipeline.queue_gradients(dense, chunks);
        optimizer.step();
      };
      step();
      const Graph graph = Graph::capture(stream, step);
      for (int launch = 0; launch < 2; ++launch) graph.launch(stream);
      CHECK(common_value(weight) == 0.125);
      CHECK(common_value(experts.parameters().at(0).value) == 0.125);
      world.barrier();
    });
  }
}

TEST_CASE("ZeRO 3 gathers and holds only the units of the chunks that run") {
  simulate(2, [](ProcessGroup& world) {
    std::vector<train::Unit> units;
    std::vector chunks(4, empty_stage());
    for (train::Stage& chunk : chunks) {
      chunk.parameters = {std::to_string(units.size())};
      units.push_back({"layer", {{chunk.parameters[0], {256}}}});
    }
    train::ShardedDataParallel plain(world, units, nullptr, {.micro_batches = 4});
    train::ShardedDataParallel interleaved(world, units, nullptr, {.micro_batches = 4});
    Pipeline(group_of_one(world), train::one_f_one_b(1, 2)).compute_gradients(plain, empty_stage());
    Pipeline(group_of_one(world), train::interleaved_one_f_one_b(1, 2, 4))
        .compute_gradients(interleaved, chunks);
    CHECK(interleaved.bytes() == plain.bytes());
  });
}

}  // namespace
}  // namespace rankwise::test

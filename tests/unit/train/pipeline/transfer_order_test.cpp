// Tests that a pipeline's transfers cannot deadlock if each blocks where it is made, which is what
// lets a queued step launch them at once. The simulator must report a program that cannot bear
// that.

#include <rankwise/detail/group/call_observer.hpp>

#include "train/scalars.hpp"

namespace rankwise::test {
namespace {

/// Notes a rank's calls, so that it can make them again as blocking calls.
class CallList : public detail::CallObserver {
 public:
  void before_calls(std::span<const Operation> batch, bool /*host_only*/) override {
    for (const Operation& call : batch) {
      calls_.push_back({call.kind, call.is_transfer() ? call.group->global_rank(call.peer) : 0,
                        call.tensor().shape()});
    }
  }

  /// Every collective becomes a barrier of `replicas`. Returns the number of transfers.
  int repeat_blocking(const ProcessGroup& world, const ProcessGroup& replicas) {
    int transfers = 0;
    for (const Call& call : std::exchange(calls_, {})) {
      const bool is_transfer = call.kind == CallKind::Send || call.kind == CallKind::Recv;
      transfers += is_transfer ? 1 : 0;
      if (!is_transfer) replicas.barrier();
      if (call.kind == CallKind::Send) world.send(Tensor::zeros(call.shape), call.peer);
      if (call.kind == CallKind::Recv) world.recv(Tensor::zeros(call.shape), call.peer);
    }
    return transfers;
  }

 private:
  struct Call {
    CallKind kind;
    int peer;
    Shape shape;
  };

  std::vector<Call> calls_;
};

/// Entry j is the number of forward passes before backward pass j.
using ForwardsAhead = std::array<int, 3>;

std::vector<train::Action> actions_with(const ForwardsAhead& ahead) {
  std::vector<train::Action> actions;
  for (int done = 0, begun = 0; done < std::ssize(ahead); ++done) {
    for (; begun < ahead.at(done); ++begun)
      actions.push_back({train::Action::Pass::Forward, begun});
    actions.push_back({train::Action::Pass::Backward, done});
  }
  return actions;
}

/// Returns all schedules of 3 stages and 3 micro-batches that can run.
std::vector<train::Schedule> all_small_schedules() {
  const std::array<ForwardsAhead, 5> all{{{1, 2, 3}, {1, 3, 3}, {2, 2, 3}, {2, 3, 3}, {3, 3, 3}}};
  const auto may_precede = [](const ForwardsAhead& a, const ForwardsAhead& b) {
    return std::ranges::equal(a, b, std::greater_equal());
  };
  std::vector<train::Schedule> schedules;
  for (const ForwardsAhead& first : all) {
    for (const ForwardsAhead& second : all) {
      for (const ForwardsAhead& third : all) {
        if (may_precede(first, second) && may_precede(second, third))
          schedules.push_back({actions_with(first), actions_with(second), actions_with(third)});
      }
    }
  }
  return schedules;
}

TEST_CASE("under every schedule, the transfers finish even if each blocks where it is made") {
  const std::vector<train::Schedule> schedules = all_small_schedules();
  CHECK(schedules.size() == 30);
  simulate(6, [&](ProcessGroup& world) {
    const Mesh mesh(world, {{"dp", 2}, {"pp", 3}});
    const std::string name = std::to_string(mesh["pp"].rank());
    // One pipeline has 3 micro-batches. The other has 2, and is idle in the third round.
    train::ShardedDataParallel shards(mesh["dp"], {{name, {{name, {32}}}}}, nullptr,
                                      {.micro_batches = 5});
    int batches = 0;
    train::Stage stage = empty_stage();
    stage.input_shape = stage.output_shape = [](int m) { return Shape{m + 2}; };
    stage.forward = [&](const train::MicroBatch&) {
      shards.forward(0, [&](const train::Parameters&) { ++batches; });
    };
    train::Pipeline(mesh["pp"], schedules[0]).queue_gradients(shards, stage);
    const int transfers = 3 * batches * (mesh["pp"].rank() == 1 ? 2 : 1);
    for (const train::Schedule& schedule : schedules) {
      train::Pipeline pipeline(mesh["pp"], schedule);
      const auto list = std::make_shared<CallList>();
      detail::add_call_observer(world, list);
      CHECK(pipeline.queue_gradients(shards, stage).to_vector<std::int64_t>().at(0) == 5);
      CHECK(list->repeat_blocking(world, mesh["dp"]) == transfers);
    }
  });
}

TEST_CASE("so do the transfers of interleaved schedules, also beside idle replicas") {
  for (const int stages : {2, 3, 4}) {
    simulate(2 * stages, [&](ProcessGroup& world) {
      const Mesh mesh(world, {{"dp", 2}, {"pp", stages}});
      for (const int rounds : {1, 3, 4, 7}) {
        train::ShardedDataParallel shards(mesh["dp"],
                                          {{"", {{std::to_string(mesh["pp"].rank()), {32}}}}},
                                          nullptr, {.micro_batches = 2 * rounds - 1});
        std::vector chunks(3, empty_stage());
        for (train::Stage& chunk : chunks) chunk.parameters = {shards.parameters().at(0).name};
        train::Pipeline pipeline(mesh["pp"], train::interleaved_one_f_one_b(stages, rounds, 3));
        pipeline.queue_gradients(shards, chunks);
        const auto list = std::make_shared<CallList>();
        detail::add_call_observer(world, list);
        pipeline.queue_gradients(shards, chunks);
        const bool is_end = mesh["pp"].rank() % (stages - 1) == 0;
        CHECK(list->repeat_blocking(world, mesh["dp"]) ==
              (rounds - mesh["dp"].rank()) * (is_end ? 11 : 14));
      }
    });
  }
}

TEST_CASE("the simulator finds a callback's transfer that a queued pipeline would block") {
  const auto program = [](const char* backend, bool queued) {
    run(world_of(backend, 2), [&](ProcessGroup& world) {
      const Tensor token = Tensor::zeros({1}, DType::Float32, world.device());
      train::Pipeline pipeline(world, train::forward_only(2, 2));
      train::Stage stage = empty_stage();
      stage.forward = [&](const train::MicroBatch& batch) {
        if (world.rank() == 0 && batch.index == 1) world.recv(token, 1, at(7));
        if (world.rank() == 1 && batch.index == 0) world.send(token, 0);
      };
      queued ? void(pipeline.queue_run(stage)) : void(pipeline.run(stage));
    });
  };
  for (const char* backend : {"sim", "sim-virtual"}) {
    program(backend, false);
    CHECK_FAILS(DeadlockError, "job.cpp:7", program(backend, true));
  }
}

TEST_CASE("the simulator finds a transfer on both sides of a queued step's bucket") {
  const auto program = [](const char* backend, bool queued) {
    run(world_of(backend, 2), [&](ProcessGroup& world) {
      const Tensor token = Tensor::zeros({1}, DType::Float32, world.device());
      train::DataParallel replicas(world, {ones_named("w", 1, world.device())});
      const auto backward = [&](int) {
        if (world.rank() == 1) world.recv(token, 0, at(7));
        replicas.ready("w");
        if (world.rank() == 0) world.send(token, 1);
        return 1;
      };
      queued ? void(replicas.queue_gradients(backward))
             : void(replicas.compute_gradients(backward));
    });
  };
  for (const char* backend : {"sim", "sim-virtual"}) {
    program(backend, false);
    CHECK_FAILS(DeadlockError, "job.cpp:7", program(backend, true));
  }
}

TEST_CASE("without a virtual GPU, only the first queued step loses its overlap") {
  simulate(2, [](ProcessGroup& world) {
    train::DataParallel replicas(world, {ones_named("w")});
    for (const bool first : {true, false}) {
      replicas.queue_gradients([&](int) {
        const auto start = world.now();
        replicas.ready("w");
        CHECK((world.now() > start) == first);
        return 1;
      });
    }
  });
}

TEST_CASE("outside a queued step, a call in the background does not wait for its partners") {
  for (const char* backend : {"sim", "sim-virtual", "nccl"}) {
    run(world_of(backend, 2), [](ProcessGroup& world) {
      const train::TensorParallel layers(world);
      const Tensor x = Tensor::full({2}, 1.0F).to(world.device());
      const Tensor token = Tensor::zeros({1}, DType::Float32, world.device());
      if (world.rank() == 1) world.recv(token, 0);
      CommHandle sum = layers.icolumn_backward(x, x);
      if (world.rank() == 0) world.send(token, 1);
      sum.wait();
      CHECK(common_value(x) == 2);
    });
  }
}

TEST_CASE("a queued run returns the samples as a tensor" * doctest::test_suite("backends")) {
  run(world_of(2), [](ProcessGroup& world) {
    train::Stage stage = empty_stage();
    stage.loss = [](const train::MicroBatch& batch) { return batch.index + 1; };
    const auto samples_with = [&](const train::Schedule& schedule) {
      const Tensor samples = train::Pipeline(world, schedule).queue_run(stage);
      CHECK(samples.device() == world.device());
      return samples.to_vector<std::int64_t>().at(0);
    };
    CHECK(samples_with(train::one_f_one_b(2, 3)) == 6);
    CHECK(samples_with(train::forward_only(2, 3)) == 6 * world.rank());
  });
}

}  // namespace
}  // namespace rankwise::test

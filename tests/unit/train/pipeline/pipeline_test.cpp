// Tests the schedules and Pipeline: the values that pass between stages, the bubble and the overlap
// on the simulator's clock, memory, and errors.

#include <cctype>
#include <rankwise/train.hpp>

#include "testing.hpp"

namespace rankwise::test {
namespace {

using train::MicroBatch;
using train::Pipeline;
using train::Schedule;

/// Builds a schedule from one text for each stage, such as "F0 F1 B0". A small letter stands for
/// chunk 1.
Schedule schedule_from(const std::vector<std::string>& stages) {
  Schedule schedule;
  for (const std::string& text : stages) {
    std::vector<train::Action>& actions = schedule.emplace_back();
    for (std::size_t i = 0; i < text.size(); i += 3) {
      using enum train::Action::Pass;
      actions.push_back({std::toupper(text[i]) == 'F' ? Forward : Backward, text[i + 1] - '0',
                         text[i] >= 'a' ? 1 : 0});
    }
  }
  return schedule;
}

/// Returns a stage whose forward pass takes 10 ms and whose backward pass takes 20 ms.
train::Stage timed_stage(const ProcessGroup& world, std::int64_t elements = 250) {
  const auto shape = [=](int) { return Shape{elements}; };
  return {.input_shape = shape,
          .output_shape = shape,
          .device = Device::meta(),
          .forward = [=](const MicroBatch&) { world.elapse(10ms); },
          .loss = [](const MicroBatch&) { return 1; },
          .backward = [=](const MicroBatch&) { world.elapse(20ms); }};
}

std::chrono::nanoseconds time_of(const Config& config, const Schedule& schedule, int chunks = 1) {
  return std::ranges::max(simulate(config, [&](ProcessGroup& world) {
    Pipeline pipeline(world, schedule);
    const auto start = world.now();
    pipeline.run(std::vector(chunks, timed_stage(world)));
    return world.now() - start;
  }));
}

TEST_CASE("schedules are the textbook's") {
  CHECK(train::gpipe(2, 2) == schedule_from({"F0 F1 B0 B1", "F0 F1 B0 B1"}));
  CHECK(train::one_f_one_b(3, 4) ==
        schedule_from(
            {"F0 F1 F2 B0 F3 B1 B2 B3", "F0 F1 B0 F2 B1 F3 B2 B3", "F0 B0 F1 B1 F2 B2 F3 B3"}));
  CHECK(train::forward_only(2, 2) == schedule_from({"F0 F1", "F0 F1"}));
  CHECK(train::interleaved_one_f_one_b(2, 4, 2) ==
        schedule_from({"F0 F1 f0 f1 F2 b0 F3 b1 f2 B0 f3 B1 b2 b3 B2 B3",
                       "F0 F1 f0 b0 f1 b1 F2 B0 F3 B1 f2 b2 f3 b3 B2 B3"}));
  CHECK(train::forward_only(2, 3, 2) == schedule_from({"F0 F1 f0 f1 F2 f2", "F0 F1 f0 f1 F2 f2"}));
  CHECK_FAILS(UsageError, "of 0 chunks", train::interleaved_one_f_one_b(1, 1, 0));
  CHECK_FAILS(UsageError, "0 stages", train::gpipe(0, 1));
  CHECK_FAILS(UsageError, "at most 16777216", train::one_f_one_b(1 << 20, 1 << 20));
}

TEST_CASE("the clock shows the bubble (stages - 1) / (micro-batches + stages - 1)") {
  for (const auto make : {train::gpipe, train::one_f_one_b}) {
    for (const auto& [stages, count] : {std::pair(1, 3), {2, 1}, {4, 2}, {4, 8}, {5, 13}}) {
      Config config = world_of("sim", stages);
      config.sim.cluster = {.nic = {.bandwidth = 1e15}};
      const auto total =
          std::chrono::round<std::chrono::microseconds>(time_of(config, make(stages, count)));
      CHECK((total - count * 30ms) * (count + stages - 1) == total * (stages - 1));
    }
  }
}

TEST_CASE("interleaved, the bubble is (stages - 1) / (chunks * micro-batches + stages - 1)") {
  for (const auto& [stages, count, chunks] :
       {std::tuple(1, 3, 2), {2, 2, 2}, {2, 6, 3}, {4, 4, 4}, {4, 8, 2}, {5, 15, 3}}) {
    Config config = world_of("sim", stages);
    config.sim.cluster = {.nic = {.bandwidth = 1e15}};
    const auto total = std::chrono::round<std::chrono::microseconds>(
        time_of(config, train::interleaved_one_f_one_b(stages, count, chunks), chunks));
    CHECK((total - chunks * count * 30ms) * (chunks * count + stages - 1) == total * (stages - 1));
  }
}

TEST_CASE("transfers overlap with the passes, so only those that fill and drain are exposed") {
  Config config = world_of("sim", 4);
  config.sim.cluster = {.nic = {.bandwidth = 1e6}};  // 1 ms for each.
  CHECK(time_of(config, train::gpipe(4, 8)) / 1ms == 11 * 30 + 6);
}

TEST_CASE("under 1F1B a stage's memory does not grow with the micro-batches") {
  const auto bytes = [](const Schedule& schedule) {
    return simulate(3, [&](ProcessGroup& world) {
      Pipeline pipeline(world, schedule);
      for (int step = 0; step < 2; ++step) pipeline.run(timed_stage(world, 1 << 28));
      return pipeline.bytes();
    });
  };
  CHECK(bytes(train::one_f_one_b(3, 6)) == bytes(train::one_f_one_b(3, 24)));
  CHECK(bytes(train::gpipe(3, 24))[0] > 5 * bytes(train::one_f_one_b(3, 24))[0]);
}

TEST_CASE("values go forward, gradients and counts come back" * doctest::test_suite("backends")) {
  run(world_of(3), [](ProcessGroup& world) {
    const auto times = [](const Tensor& in, float factor, const Tensor& out) {
      out.copy_from(Tensor::full(out.shape(), in.to_vector<float>().at(0) * factor));
    };
    std::vector<float> seen;
    train::Stage stage{
        .input_shape = [](int m) { return Shape{m + 1}; },
        .output_shape = [](int m) { return Shape{m + 1}; },
        .forward =
            [&](const MicroBatch& batch) {
              if (world.rank() == 0)
                times(tensor({1.0F}), static_cast<float>(batch.index + 1), batch.input);
              times(batch.input, 2, batch.output);
            },
        .loss =
            [&](const MicroBatch& batch) {
              return times(batch.output, 1, batch.output_gradient), batch.output.numel();
            },
        .backward =
            [&](const MicroBatch& batch) {
              seen.push_back(batch.output_gradient.to_vector<float>().back());
              if (world.rank() > 0) times(batch.output_gradient, 10, batch.input_gradient);
            }};
    const Schedule own = schedule_from({"F0 F1 B0 B1", "F0 F1 B0 B1", "F0 B0 F1 B1"});
    CHECK(Pipeline(world, own).run(stage) == 3);
    const float first = std::array{800.0F, 80.0F, 8.0F}[world.rank()];
    CHECK(seen == std::vector{first, 2 * first});

    stage.backward = nullptr;
    CHECK(Pipeline(world, train::forward_only(3, 4)).run(stage) == (world.rank() == 2 ? 10 : 0));
  });
}

TEST_CASE("a schedule that cannot run is refused before it hangs") {
  simulate(2, [](ProcessGroup& world) {
    const auto with = [&](const std::vector<std::string>& stages) {
      return Pipeline(world, schedule_from(stages));
    };
    CHECK_FAILS(UsageError, "it has 1 stages, but the group 2", with({"F0 B0"}));
    CHECK_FAILS(UsageError, "stage 1 makes the backward pass of micro-batch 0 out of order",
                with({"F0 B0", "B0 F0"}));
    CHECK_FAILS(UsageError, "stage 1 makes 2 forward and 0 backward", with({"F0", "F0 F1"}));
    CHECK_FAILS(UsageError, "stages 0 and 1 would wait for each other",
                with({"F0 B0 F1 B1", "F0 F1 B0 B1"}));
    CHECK_FAILS(UsageError, "stage 1 makes 0 forward and 0 backward passes in chunk 1",
                with({"F0 f0", "F0"}));
    CHECK_FAILS(UsageError,
                "stages 0 and 1 would wait for each other, before the forward pass of micro-batch "
                "1 in chunk 1 and the backward pass of micro-batch 0 in chunk 0",
                with({"F0 F1 f0 f1 b0 b1 B0 B1", "F0 f0 b0 B0 F1 f1 b1 B1"}));
    CHECK_FAILS(UsageError, "stage 0 would wait for itself",
                Pipeline(*world.split(world.rank()), schedule_from({"F0 f0 B0 b0"})));
    CHECK(with({"F0 F1 f0 f1 b0 b1 B0 B1", "F0 f0 F1 f1 b0 B0 b1 B1"})
              .run(std::vector(2, timed_stage(world))) == 2);
    CHECK_FAILS(MismatchError, "the same schedule",
                Pipeline(world, world.rank() == 0 ? train::gpipe(2, 3) : train::one_f_one_b(2, 3)));

    Pipeline pipeline(world, train::gpipe(2, 3));
    CHECK_FAILS(UsageError, "has no `forward`", pipeline.run(train::Stage()));
    train::DataParallel replicas(*world.split(world.rank()), {}, {.micro_batches = 2});
    CHECK_FAILS(UsageError, "the replicas' rounds() are 2",
                pipeline.compute_gradients(replicas, timed_stage(world)));
  });
}

TEST_CASE("stages that disagree about a shape get a mismatch at the caller's line") {
  CHECK_FAILS(
      MismatchError, "job.cpp:7", simulate(2, [](ProcessGroup& world) {
        Pipeline(world, train::gpipe(2, 2)).run(timed_stage(world, 5 + world.rank()), at(7));
      }));
}

TEST_CASE("stages that stand differently among their replicas get a mismatch") {
  CHECK_FAILS(MismatchError, "the same rank among their replicas",
              simulate(4, [](ProcessGroup& world) {
                const int stage = world.rank() / 2;
                const ProcessGroup copies = *world.split(stage, stage == 0 ? 0 : -world.rank());
                train::DataParallel replicas(copies, {});
                Pipeline(*world.split(world.rank() % 2), train::gpipe(2, 1))
                    .compute_gradients(replicas, timed_stage(world));
              }));
}

TEST_CASE("an exception from a stage ends the world, with transfers in flight") {
  const auto rank_main = [](ProcessGroup& world) {
    train::Stage stage = timed_stage(world);
    stage.device = Device::cpu();
    if (world.rank() == 1)
      stage.backward = [](const MicroBatch&) { throw std::range_error("bad"); };
    Pipeline(world, train::one_f_one_b(3, 4)).run(stage);
  };
  for (const char* backend : {"sim", "tcp"})
    CHECK_THROWS_AS(run(world_of(backend, 3), rank_main), std::range_error);
}

}  // namespace
}  // namespace rankwise::test

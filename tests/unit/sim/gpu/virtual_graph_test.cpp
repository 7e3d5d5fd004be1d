// Tests graphs on a virtual GPU.

#include "virtual_worlds.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("sim");

TEST_CASE("a virtual graph computes, calls and takes time at each launch, and only then") {
  on_both_gpus(2, [](ProcessGroup& world) {
    const Stream stream = Stream::create(world.device());
    const Stream side = Stream::create(world.device());
    const StreamScope scope(stream);
    const Tensor x = gpu_floats(world, 250);
    const Graph graph = Graph::capture(stream, [&] {
      auto* values = static_cast<float*>(x.data());
      for_each(stream, {.writes = {x}, .time = 1ms}, 250,
               [values](std::int64_t i) { ++values[i]; });
      waits_for(side, stream);
      computes(side, 2ms);
      world.iallreduce(x).wait(stream);
      waits_for(stream, side);
    });
    stream.synchronize();
    CHECK(world.now() == 0ms);
    graph.launch(stream);
    graph.launch(side);  // It follows the first launch.
    side.synchronize();
    CHECK(world.now() == 2 * 4ms);
    if (to_string(world.device()).starts_with("virtual")) CHECK(x.to_vector<float>()[0] == 6);
  });
}

TEST_CASE("a launch of a virtual graph has races like any other work") {
  const Caught race = error_on_both_gpus<RaceError>(1, [](ProcessGroup& world) {
    const Stream stream = Stream::create(world.device());
    const Tensor x = gpu_floats(world, 1);
    const Graph graph = Graph::capture(stream, [&] { reads(stream, x, 1); });
    writes(Stream::current(world.device()), x, 2);
    graph.launch(stream);
  });
  CHECK_SAYS(race, "\"reader\" at job.cpp:1");
  CHECK_SAYS(race, "the second access is in the graph that is launched at");
  CHECK_FALSE(race.has("the event of the wait"));
}

TEST_CASE("a virtual graph keeps only the tensors that die in its capture") {
  on_both_gpus(1, [](ProcessGroup& world) {
    const Stream stream = Stream::create(world.device());
    Tensor x = gpu_floats(world, 1).named("x");
    const Graph graph = Graph::capture(stream, [&] { reads(stream, x.clone(at(1)), 2); });
    graph.launch(stream);
    CHECK(memory_use(world.device()).bytes == 8);
    x = Tensor();
    CHECK_FAILS(UsageError, "at job.cpp:1 on float32[1] \"x\", which has been freed",
                graph.launch(stream));
  });
}

TEST_CASE("members must launch their virtual graphs in one order") {
  const Caught error = error_on_both_gpus<MismatchError>(2, [](ProcessGroup& world) {
    const Stream stream = Stream::create(world.device());
    const Tensor x = gpu_floats(world, 1);
    const auto step = [&] { world.iallreduce(x).wait(stream); };
    const std::array graphs{Graph::capture(stream, step), Graph::capture(stream, step)};
    graphs.at(world.rank()).launch(stream);
    graphs.at(1 - world.rank()).launch(stream);
  });
  CHECK_SAYS(error, "captured #2");
}

TEST_CASE("a virtual capture refuses what CUDA's does") {
  on_both_gpus(1, [](ProcessGroup& world) {
    const Stream stream = Stream::create(world.device());
    const Stream side = Stream::create(world.device());
    const Tensor x = gpu_floats(world, 1);
    const Event earlier = Event::create(world.device());
    earlier.record(stream);
    const auto capture = [&](const std::function<void()>& step) { Graph::capture(stream, step); };
    CHECK_FAILS(BackendError, "the host cannot wait", capture([&] { x.to_vector<float>(); }));
    CHECK_FAILS(BackendError, "the host cannot wait", capture([&] { stream.synchronize(); }));
    CHECK_FAILS(BackendError, "crosses the edge", capture([&] { stream.wait(earlier); }));
    CHECK_FAILS(UsageError, "its non-blocking form", capture([&] { world.allreduce(x); }));
    CHECK_FAILS(BackendError, "has not waited for the allreduce at job.cpp:1",
                capture([&] { const CommHandle sum = world.iallreduce(x, ReduceOp::Sum, at(1)); }));
    CHECK_FAILS(BackendError, "has not waited for the kernel \"writer\" at job.cpp:2", capture([&] {
                  waits_for(side, stream);
                  writes(side, x, 2);
                }));
    writes(side, x, 3);  // No stream is left in a capture.
    side.synchronize();
    CHECK(world.now() == 1ms);
  });
}

TEST_CASE("a virtual graph cannot keep a body that may refer to variables") {
  rankwise::run(slow_gpus(1, "virtual"), [](ProcessGroup& world) {
    const Stream stream = Stream::create(world.device());
    CHECK_FAILS(UsageError, "use for_each",
                Graph::capture(stream, [&] { stream.launch({}, [] {}); }));
  });
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

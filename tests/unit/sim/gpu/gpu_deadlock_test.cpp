// Tests the deadlocks and failures of programs whose streams wait for calls.

#include "virtual_worlds.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("sim");

/// Each of two ranks lets a stream wait for a receive, runs `between`, and only then sends.
RankMain receive_first(const std::function<void(const Stream&, const Tensor&)>& between) {
  return [between](ProcessGroup& world) {
    const Stream stream = Stream::current(world.device());
    const Tensor x = gpu_floats(world, 1);
    world.irecv(x, 1 - world.rank(), at(1)).wait(stream, at(2));
    between(stream, x);
    world.isend(gpu_floats(world, 1), 1 - world.rank(), at(4)).wait(stream);
  };
}

TEST_CASE("a stream that waits for a call whose partner is queued behind that wait") {
  const Caught error = error_on_both_gpus<DeadlockError>(2, receive_first([](auto&, auto&) {}));
  CHECK_SAYS(error, "ranks 0 and 1 wait for each other");
  CHECK_SAYS(error,
             "on ranks 0 and 1, the send at job.cpp:4 comes after the wait at job.cpp:2 for the "
             "recv at job.cpp:1");
}

TEST_CASE("a host that synchronises a stream too early") {
  const auto synchronize = [](const Stream& stream, const Tensor&) { stream.synchronize(at(3)); };
  CHECK_SAYS(error_on_both_gpus<DeadlockError>(2, receive_first(synchronize)),
             "the host's wait for the GPU at job.cpp:3 comes after the wait at job.cpp:2");
}

TEST_CASE("a body never runs on data that cannot come") {
  const auto use = [](const Stream& stream, const Tensor& x) {
    stream.launch({"use", {x}}, [] { FAIL_CHECK("the body ran"); }, at(3));
  };
  const Caught error = error_on_both_gpus<DeadlockError>(2, receive_first(use));
  CHECK_SAYS(error, "the kernel \"use\" at job.cpp:3 comes after the wait");
  CHECK_SAYS(error, "would hang on TCP and NCCL too");
}

TEST_CASE("a call that only a stream waits for is still checked at the end of the rank") {
  const auto reduce_on_rank_0 = [](ProcessGroup& world) {
    if (world.rank() == 0)
      world.iallreduce(gpu_floats(world, 1)).wait(Stream::current(world.device()));
  };
  CHECK(error_on_both_gpus<DeadlockError>(2, reduce_on_rank_0).ranks == std::vector{1});
}

TEST_CASE("the host cannot read what a failed call has left, however it learns of the failure") {
  error_on_both_gpus<MismatchError>(2, [](ProcessGroup& world) {
    const Tensor x = gpu_floats(world, 1 + world.rank());
    const Event event = Event::create(world.device());
    world.iallreduce(x).record(event);
    const CommHandle later = world.iallreduce(gpu_floats(world, 1));
    CHECK_THROWS_AS(event.done(), MismatchError);
    Stream::current(world.device()).wait(event);
    CHECK_THROWS_AS(x.to_vector<float>(), MismatchError);
  });
}

TEST_CASE("the deleter of a call's tensor may use the GPU") {
  on_both_gpus(2, [](ProcessGroup& world) {
    const Stream stream = Stream::current(world.device());
    const Event freed = Event::create(world.device());
    float memory = 1;
    int deleted = 0;
    const auto deleter = [&](void*) {
      freed.record(stream);
      ++deleted;
    };
    world.iallreduce(Tensor::wrap(&memory, {1}, DType::Float32, world.device(), {&memory, deleter}))
        .wait(stream);
    stream.synchronize();
    CHECK(deleted == 1);
  });
}

TEST_CASE("a mismatch reaches the host's next wait for the GPU, and every wait for the handle") {
  const Caught error = error_on_both_gpus<MismatchError>(2, [](ProcessGroup& world) {
    const Tensor x = gpu_floats(world, 1 + world.rank());
    CommHandle sum = world.iallreduce(x, ReduceOp::Sum, at(1));
    sum.wait(Stream::current(world.device()));
    CHECK_THROWS_AS(x.to_vector<float>(), MismatchError);
    CHECK_THROWS_AS(sum.wait(), MismatchError);
    CHECK_THROWS_AS(sum.wait(), MismatchError);
  });
  CHECK_SAYS(error, "job.cpp:1");
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

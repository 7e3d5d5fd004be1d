// These tests inject failures of CUDA and NCCL into the GPU double. They check that each failure
// ends the world with an error that names the rank and the call, and leaves no rank blocked.

#include <latch>
#include <thread>

#include "rankwise/detail/group/failure_check.hpp"
#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("gpu");

/// Runs the world and returns its error. Checks that every rank gets that same error, in
/// `rank_main` or in a barrier after it, and that no communicator is leaked.
template <class E>
Caught error_of_run(const Config& config, const RankMain& rank_main) {
  const long communicators = gpus::counts().live_communicators;
  std::vector<Caught> seen(config.world_size.value());
  const Caught cause = caught<E>([&] {
    run(config, [&](ProcessGroup& world) {
      seen[world.rank()] = caught<E>([&] {
        rank_main(world);
        world.barrier();
      });
    });
  });
  for (const Caught& theirs : seen) CHECK(theirs.text == cause.text);
  CHECK(gpus::counts().live_communicators == communicators);
  return cause;
}

TEST_CASE("no GPU, and too few") {
  const auto nothing = [](ProcessGroup&) {};
  Config on_gpu = world_of("sim", 2);
  on_gpu.device = "cuda";
  gpus::set_count(0);
  CHECK(cuda_device_count() == 0);
  CHECK_FAILS(BackendError, "asks for \"nccl\", but there is no GPU",
              run(world_of("nccl", 2), nothing));
  CHECK_FAILS(BackendError, "the device \"cuda\", but there is no GPU", run(on_gpu, nothing));
  gpus::set_count(2);
  CHECK_FAILS(BackendError, "too few GPUs: 3 ranks need one each, and this process sees 2",
              run(world_of("nccl", 3), nothing));
  gpus::set_count(32);
}

TEST_CASE("a refusal on one rank's GPU ends the world, and names the rank and the call") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"nccl", "allocate"},    {"nccl", "allocate_pinned"}, {"nccl", "nccl join"},
      {"nccl", "nccl launch"}, {"nccl", "launch"},          {"nccl", "done"},
      {"nccl-copies", "wait"}, {"tcp", "allocate_pinned"},  {"sim", "copy"}};
  for (const auto& [backend, function] : cases) {
    INFO(backend, ": ", function);
    const Caught error = error_of_run<BackendError>(world_of(backend, 3), [&](ProcessGroup& world) {
      const bool staged = backend == "tcp" || backend == "sim";
      const Tensor data =
          Tensor::zeros({9}, DType::Float32, staged ? Device::cuda(world.rank()) : Device::cpu());
      // The rank and its watchdog both ask whether a call is done. One's failure does not count if
      // the other has meanwhile seen the call end.
      if (world.rank() == 1) gpus::fail_next(1, function, function == "done" ? 2 : 1);
      (backend == "nccl-copies" ? world.iallgather(data.slice(0, 3).clone(), data, at(5))
                                : world.iallreduce(data, ReduceOp::Sum, at(5)))
          .wait();
    });
    gpus::fail_next(1, function, 0);
    CHECK_SAYS(error, "rank 1 cannot go on with all");
    CHECK_SAYS(error, "at job.cpp:5: ");
    CHECK_SAYS(error, function + " failed");
    CHECK(error.ranks == std::vector{1});
  }
}

TEST_CASE("an error of NCCL's frees ranks that wait in their own code, and no call succeeds") {
  const Caught error = error_of_run<BackendError>(world_of("nccl", 3), [](ProcessGroup& world) {
    const Stream stream = Stream::current(world.device());
    const Tensor data = tensor({1}).to(world.device());
    world.allreduce(data);
    world.rank() == 0 ? world.send(data, 2) : world.rank() == 2 ? world.recv(data, 0) : void();
    world.barrier();

    gpus::Hold hold(stream);
    CommHandle handle = world.iallreduce(data, ReduceOp::Sum, at(9));
    handle.wait(stream);
    world.barrier();
    if (world.rank() == 2) gpus::break_network(2);
    hold.release();
    stream.synchronize();
    // Either call must throw, so that the rank learns that its data is invalid.
    world.rank() == 1 ? world.barrier() : handle.wait();
    FAIL_CHECK("it succeeded on rank ", world.rank());
  });
  CHECK_SAYS(error, "rank 2 cannot go on with allreduce #3 (sum) at job.cpp:9: NCCL reports");
}

TEST_CASE("a GPU that never reaches a call is a timeout, whoever waits for it") {
  for (const bool host_waits : {true, false}) {
    Config config = world_of("nccl", 2);
    config.timeout = 1s;
    const Caught error = error_of_run<TimeoutError>(config, [&](ProcessGroup& world) {
      const Stream stream = Stream::current(world.device());
      const Tensor data = tensor({1}).to(world.device());
      world.allreduce(data);
      if (world.rank() == 1) gpus::hold_until_abort(stream);
      world.barrier();
      CommHandle handle = world.iallreduce(data, ReduceOp::Sum, at(9));
      handle.wait(stream);
      if (!host_waits) stream.synchronize();
      handle.wait();
    });
    CHECK_SAYS(error, "gave up on allreduce #3 (sum) at job.cpp:9");
    CHECK_SAYS(error, "on rank 1, the GPU has not reached the call");
    CHECK(error.ranks == std::vector{1});
  }
}

TEST_CASE("a launch that is blocked on a peer's does not outlast the world") {
  std::latch blocked(2);
  std::latch ended(1);
  gpus::before_nccl_launch([&](int gpu) {
    blocked.count_down();
    if (gpu == 1) ended.wait();
  });
  CHECK_THROWS_AS(run(world_of("nccl", 3),
                      [&](ProcessGroup& world) {
                        if (world.rank() == 2) {
                          blocked.wait();
                          throw std::logic_error("the end");
                        }
                        const Tensor data = tensor({1}).to(world.device());
                        CHECK_FAILS(PeerError, "rank 2 failed: the end",
                                    world.rank() == 0 ? world.send(data, 1) : world.recv(data, 0));
                        if (world.rank() == 0) ended.count_down();
                      }),
                  std::logic_error);
  gpus::before_nccl_launch(nullptr);
}

TEST_CASE("no rank stops a kernel before every rank's GPU knows of the failure") {
  for (int round = 0; round < 10; ++round) {
    std::latch queued(2);
    const auto rank_main = [&](ProcessGroup& world) {
      const Stream stream = Stream::current(world.device());
      const std::optional<ProcessGroup> pair = world.split(world.rank() < 2 ? 0 : -1);
      if (!pair) {
        queued.wait();
        throw std::logic_error("the end");
      }
      const Tensor data = tensor({1}).to(world.device());
      const Tensor failed = Tensor::zeros({1}, DType::UInt32, world.device());
      pair->allreduce(data);
      // Rank 0's kernel starts only when an abort has begun, and gives rank 1's garbage.
      if (world.rank() == 0) gpus::hold_until_abort(stream);
      pair->iallreduce(data).wait(stream);
      CHECK(detail::FailureCheck().queue(failed));
      pair->barrier();
      queued.count_down();
      CHECK(failed.to_vector<std::uint32_t>() == std::vector{1U});
    };
    CHECK_THROWS_AS(run(world_of("nccl-processes", 3), rank_main), std::logic_error);
  }
}

TEST_CASE("a rank ends although NCCL cannot free its communicator while a peer is frozen") {
  for (const int version : {22203, 22809}) {
    const int before = gpus::set_nccl_version(version);
    const long communicators = gpus::counts().live_communicators;
    Config config = world_of("nccl-processes", 2);
    config.timeout = 1s;
    config.intervals.silence = 100ms;
    std::latch ended(1);
    CHECK_FAILS(TimeoutError, "job.cpp:2", run(config, [&](ProcessGroup& world) {
                  const Tensor data = tensor({1}).to(world.device());
                  world.allreduce(data);
                  world.barrier();
                  if (world.rank() == 1) gpus::freeze(1, true);
                  world.barrier();
                  CHECK_THROWS_AS(world.allreduce(data, ReduceOp::Sum, at(2)), TimeoutError);
                  world.rank() == 0 ? ended.count_down() : ended.wait();
                }));
    gpus::freeze(1, false);
    while (gpus::counts().live_communicators > communicators) std::this_thread::yield();
    gpus::set_nccl_version(before);
  }
}

TEST_CASE("an unchecked collective that a member never makes is still a deadlock") {
  Config config = world_of("nccl", 2);
  config.nccl.check = false;
  CHECK_FAILS(DeadlockError, "rank 1 finished while rank 0 still waits",
              run(config, [](ProcessGroup& world) {
                if (world.rank() == 0) world.allreduce(tensor({1}));
              }));
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

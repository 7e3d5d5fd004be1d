// Tests symmetric memory on GPUs. The cases run against the CUDA and NCCL doubles of tests/double,
// so they need no GPU.

#include <thread>

#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("gpu");

Config on_two_gpus(const char* backend) {
  Config config = world_of(backend, 2);
  config.device = "cuda";
  return config;
}

TEST_CASE("GPUs without peer access share nothing, and still put and get") {
  gpus::set_linked(false);
  for (const char* backend : {"sim", "nccl"}) {
    run(on_two_gpus(backend), [](ProcessGroup& world) {
      const SymmetricMemory memory(world, {1});
      CHECK(!memory.shared());
      memory.put(tensor({4.0F}), 1 - world.rank());
      memory.signal(1 - world.rank());
      memory.wait(1 - world.rank());
      CHECK(memory.tensor().to_vector<float>().front() == 4);
    });
  }
  gpus::set_linked(true);
}

TEST_CASE("symmetric memory is freed once all members have dropped it") {
  for (const char* backend : {"sim", "tcp"}) {
    const long before = gpus::counts().live_memory;
    run(on_two_gpus(backend), [&](ProcessGroup& world) {
      for (int i = 0; i < 20; ++i) {
        const SymmetricMemory memory(world, {1});
        CHECK(gpus::counts().live_memory <= before + 6);
      }
    });
    CHECK(gpus::counts().live_memory == before);
  }
}

TEST_CASE("a wait sees a signal from a kernel that runs late") {
  for (const char* backend : {"sim", "tcp"}) {
    run(on_two_gpus(backend), [](ProcessGroup& world) {
      const SymmetricMemory memory(world, {1}, DType::Float32, {.signal_slots = 1});
      const Tensor one = tensor<std::uint64_t>({1}).to(world.device());
      if (world.rank() == 0) {
        memory.signal_pad(1).unbind()[0].copy_from(one);  // Only queued.
      } else {
        memory.wait(0);
        CHECK(memory.signal_pad(1).to_vector<std::uint64_t>() == std::vector<std::uint64_t>{1, 0});
      }
      world.barrier();
    });
  }
}

enum class End { Scope, Exception, Rank };

void leave_with_work_queued(const char* backend, End end) {
  std::array<std::optional<SymmetricMemory>, 2> kept;
  const Tensor one = tensor<std::uint64_t>({1}).to(Device::cuda(0));
  std::optional<gpus::Hold> hold;
  run(on_two_gpus(backend), [&](ProcessGroup& world) {
    try {
      const SymmetricMemory memory(world, {1}, DType::Float32, {.signal_slots = 1});
      if (end == End::Rank) kept[world.rank()] = memory;
      if (world.rank() == 0) {
        hold.emplace(Stream::current(world.device()));
        memory.signal_pad(1).unbind()[0].copy_from(one);
      }
      if (end == End::Exception) throw std::range_error("caught");
    } catch (const std::range_error&) {
      CHECK(end == End::Exception);
    }
    world.allreduce(tensor({1}));
    world.allreduce(tensor({1}));  // By now, rank 1 would have freed its copy.
    if (world.rank() == 0) hold->release();
    if (world.rank() == 1 && end == End::Rank) kept[1]->wait(0);
  });
}

TEST_CASE("kernels that are queued when a rank drops its memory, or ends, still find the peers'") {
  for (const char* backend : {"sim", "tcp"}) {
    for (const End end : {End::Scope, End::Exception, End::Rank})
      leave_with_work_queued(backend, end);
  }
}

TEST_CASE("a call behind a stuck kernel ends with the world, which releases the pad") {
  const auto program = [](bool peer_throws, ProcessGroup& world) {
    const SymmetricMemory memory(world, {1});
    const Tensor pad = memory.signal_pad(world.rank());
    world.barrier();
    if (world.rank() == 1 && peer_throws) throw std::range_error("lost");
    if (world.rank() == 1) return;
    gpus::Hold hold(Stream::current(world.device()));
    const Caught error = caught<Error>([&] { memory.signal(1, 0, at(6)); });
    CHECK_SAYS(error, peer_throws ? "rank 1 failed: lost" : "job.cpp:6, held up by rank 0");
    hold.release();
    if (!peer_throws) return;
    // The backend's thread does it, so it may come just after the error.
    while (pad.to_vector<std::uint64_t>().back() == 0) std::this_thread::yield();
    CHECK(pad.to_vector<std::uint64_t>().back() == std::uint64_t{1} << 63);
  };
  Config config = on_two_gpus("tcp");
  CHECK_THROWS_AS(run(config, std::bind_front(program, true)), std::range_error);
  config.timeout = 2s;
  CHECK_THROWS_AS(run(config, std::bind_front(program, false)), TimeoutError);
}

TEST_CASE("on shared GPUs, ranks that wait for each other's signals time out at their line") {
  Config config = on_two_gpus("tcp");
  config.timeout = 2s;
  const auto program = [](ProcessGroup& world) {
    const SymmetricMemory memory(world, {1});
    (void)memory.signal_pad(world.rank());
    memory.wait(1 - world.rank(), 0, at(5));
  };
  CHECK_FAILS(TimeoutError, "(slot 0) at job.cpp:5, held up by rank", run(config, program));
  config.sim.stuck_after = 200ms;
  CHECK_FAILS(DeadlockError, "job.cpp:5", simulate(config, program));
}

TEST_CASE("a GPU that fails while it serves a peer is an error, and no wrong data") {
  for (const bool puts : {false, true}) {
    const auto program = [&](ProcessGroup& world) {
      const SymmetricMemory memory(world, {1}, DType::Float32, {.allow_sharing = false});
      world.barrier();
      if (world.rank() == 1) return memory.wait(0);
      gpus::fail_next(1, "copy");
      puts ? memory.put(tensor({1.0F}), 1) : memory.get(tensor({1.0F}), 1);
      memory.signal(1);
    };
    CHECK_FAILS(BackendError, "rank 1 cannot", run(on_two_gpus("tcp"), program));
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

// Tests symmetric memory where backends differ: the simulator's checks, timing and faults, and
// memory on GPUs. The GPU cases run against the CUDA and NCCL doubles of tests/double, so they need
// no GPU.

#include <cmath>
#include <thread>

#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("sim");

float first_of(const SymmetricMemory& memory) { return memory.tensor().to_vector<float>().front(); }

TEST_CASE("a put shows as poison until the wait for a signal behind it") {
  for (const char* device : {"cpu", "cuda"}) {
    simulate({.world_size = 3, .device = device}, [](ProcessGroup& world) {
      const SymmetricMemory memory(world, {2});
      if (world.rank() == 0) {
        memory.signal(1, 1);
        memory.put(tensor({5.0F}), 1);
        memory.signal(1, 2);
        memory.signal(2);
      } else if (world.rank() == 2) {
        memory.wait(0);
        memory.signal(1);
      }
      world.barrier();
      if (world.rank() != 1) return;
      CHECK(std::isnan(first_of(memory)));
      memory.wait(2);     // Another sender's.
      memory.wait(0, 1);  // One from before the put.
      CHECK(std::isnan(first_of(memory)));
      memory.wait(0, 2);
      CHECK(memory.tensor().to_vector<float>() == std::vector{5.0F, 0.0F});
    });
  }
}

TEST_CASE("a put that may overwrite what is yet to be read shows too") {
  simulate(2, [](ProcessGroup& world) {
    const SymmetricMemory memory(world, {2});
    if (world.rank() == 0) {
      memory.put(tensor({1.0F, 2.0F}), 1);
      memory.signal(1);
      memory.put(tensor({3.0F}), 1);
      return memory.signal(1);
    }
    world.elapse(1s);
    memory.wait(0);
    CHECK((std::isnan(first_of(memory)) && memory.tensor().values<float>()[1] == 2));
    memory.wait(0);
    CHECK(first_of(memory) == 3);
  });
}

TEST_CASE("of two senders' puts to one place, the later one stays") {
  for (const char* backend : {"sim", "tcp"}) {
    run(world_of(backend, 3), [](ProcessGroup& world) {
      const SymmetricMemory memory(world, {3});
      const Tensor got = tensor({0.0F});
      if (world.rank() == 0) {
        memory.put(tensor({1.0F, 2.0F, 3.0F}), 2);
        memory.signal(2);
        memory.get(got, 2);  // So the put has taken effect.
        memory.signal(1);
      } else if (world.rank() == 1) {
        memory.wait(0);
        memory.get(got, 2, 1);
        CHECK(got.to_vector<float>() == std::vector{2.0F});
        memory.put(tensor({9.0F}), 2, 1);
        memory.signal(2);
      } else {
        memory.wait(1);
        memory.wait(0);
        CHECK(memory.tensor().to_vector<float>() == std::vector{1.0F, 9.0F, 3.0F});
      }
    });
  }
}

TEST_CASE("overlapping puts of many senders land as they arrived, in any order of waits") {
  simulate(4, [](ProcessGroup& world) {
    const SymmetricMemory memory(world, {40}, DType::Int32);
    std::vector<int> expected(40);
    Random random;
    for (int put = 1; put <= 60; ++put) {
      const std::int64_t offset = random.below(40);
      const std::int64_t count = random.below(std::min<std::int64_t>(41 - offset, 9));
      std::fill_n(expected.begin() + offset, count, put);
      if (random.below(4) == world.rank()) memory.put(Tensor::full({count}, put), 0, offset);
      world.barrier();
    }
    memory.signal(0);
    if (world.rank() != 0) return;
    for (const int sender : {2, 0, 3}) memory.wait(sender);
    CHECK(memory.tensor().to_vector<int>() != expected);
    memory.wait(1);
    CHECK(memory.tensor().to_vector<int>() == expected);
  });
}

TEST_CASE("a loop of calls to oneself lets the clock move") {
  simulate(2, [](ProcessGroup& world) {
    const SymmetricMemory memory(world, {1});
    const Tensor flag = tensor({1.0F});
    if (world.rank() == 0) {
      world.elapse(100us);
      memory.put(flag, 1);
      return memory.get(flag, 1);
    }
    do memory.get(flag, 1);
    while (flag.values<float>()[0] != 1);
    CHECK(world.now() > 100us);
  });
}

TEST_CASE("once kernels may watch the pad, puts land without a wait") {
  simulate(2, [](ProcessGroup& world) {
    const SymmetricMemory memory(world, {1});
    for (const std::uint64_t iteration : {1, 2}) {
      memory.put(tensor({static_cast<float>(iteration)}), 1 - world.rank());
      memory.signal(1 - world.rank(), 0);
      world.barrier();
      CHECK(memory.signal_pad(world.rank()).values<std::uint64_t>()[8 * (1 - world.rank())] ==
            iteration);
      CHECK(first_of(memory) == static_cast<float>(iteration));
      world.barrier();
    }
  });
}

void wait_before_signal(ProcessGroup& world) {
  const SymmetricMemory memory(world, {1}, DType::Float32, {.name = "inbox"});
  memory.signal(world.rank(), 3);
  if (world.rank() == 2) return world.barrier(at(9));
  memory.signal(1 - world.rank());
  memory.put(tensor({1.0F}), 1 - world.rank());
  memory.wait(1 - world.rank());
  memory.wait(1 - world.rank(), 0, at(7));
}

TEST_CASE("ranks that wait for each other's signals are a deadlock, in the same words on TCP") {
  for (const char* backend : {"sim", "tcp"}) {
    CHECK(caught<DeadlockError>([&] { run(world_of(backend, 3), wait_before_signal); }).text ==
          "deadlock: ranks 0 and 1 wait for each other\n"
          "  rank 0  wait_signal from 1 (slot 0)  \"inbox\"  job.cpp:7\n"
          "  rank 1  wait_signal from 0 (slot 0)  \"inbox\"  job.cpp:7\n"
          "  rank 2  barrier #2                            job.cpp:9  (waiting for ranks 0-1)\n"
          "hint: each wait needs one signal from that peer in that slot; signal first, and then "
          "wait");
  }
}

TEST_CASE("puts, gets and signals take a transfer's time, also on meta memory") {
  Config config = slow_cluster(2);
  config.sim.ranks_per_node = 1;
  std::vector<std::string> calls;
  config.on_event = [&](const TraceEvent& event) {
    if (event.kind == TraceEvent::Kind::Call && event.rank == 0)
      calls.push_back(event.name + " " + std::to_string(event.bytes));
  };
  simulate(config, [](ProcessGroup& world) {
    const SymmetricMemory memory(world, {std::int64_t{1} << 40}, DType::Float32,
                                 {.device = Device::meta()});
    const Tensor data = kilobytes(4).to(Device::meta());
    auto start = world.now();
    world.rank() == 0 ? world.send(data, 1) : world.recv(data, 0);
    const auto transfer = world.now() - start;
    start = world.now();
    if (world.rank() == 0) {
      memory.put(data, 1);
      memory.get(data, 1);
      memory.signal(1);
    } else {
      memory.wait(0);
    }
    CHECK(world.now() - start == 2 * transfer + 1ms);
  });
  CHECK(calls == std::vector<std::string>{"symmetric_memory 0", "send 4000", "put 4000", "get 4000",
                                          "signal 0"});
}

TEST_CASE("faults strike the calls on symmetric memory too") {
  const auto program = [](ProcessGroup& world) {
    const SymmetricMemory memory(world, {1}, DType::Int32);
    world.elapse(1s);
    const Tensor got = tensor({0});
    if (world.rank() == 0) {
      memory.put(tensor({2}), 1, 0, at(3));
      memory.get(got, 1);
      memory.signal(1);
    } else {
      memory.wait(0);
    }
    return got.values<int>()[0];
  };
  const auto with = [&](const Fault& fault) {
    Config config = slow_cluster(2);
    config.sim.faults = {fault};
    return simulate(config, program);
  };
  CHECK(with({.kind = Fault::Kind::FlipBit, .rank = 0}).front() == 3);
  CHECK_FAILS(PeerError, "its call 2, put to 1 at job.cpp:3",
              with({.kind = Fault::Kind::Crash, .at_call = 2}));
  CHECK_FAILS(TimeoutError, "the fault cut_link is in effect on rank 1",
              with({.kind = Fault::Kind::CutLink, .rank = 1, .at_time = 500ms}));
}

TEST_SUITE_END();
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
      CHECK(first_of(memory) == 4);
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

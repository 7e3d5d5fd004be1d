// What only the simulator does: its clock, its deadlock reports, its determinism.

#include <memory>
#include <random>
#include <thread>

#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("sim");

/// 1 ms of latency, and 1 ms for each 1000 bytes.
Config slow_cluster(int size) {
  Config config = world_of("sim", size);
  config.sim.cluster = {.latency = 1ms, .bandwidth = 1e6};
  return config;
}

Tensor kilobytes(std::int64_t count) { return Tensor::zeros({250 * count}); }

CallSite at(int line) { return {"src/job.cpp", line}; }

TEST_CASE("simulate gives the ranks' results in order") {
  CHECK(simulate(3, [](ProcessGroup& world) { return world.rank() == 1; }) ==
        std::vector{false, true, false});
  CHECK(*simulate(2, [](ProcessGroup& world) { return std::make_unique<int>(world.rank()); })[1] ==
        1);
  CHECK(simulate(world_of("tcp", 2), [](ProcessGroup& world) { return world.now(); })[1] == 0s);
}

TEST_CASE("a transfer starts when both ends have come") {
  const auto times = simulate(slow_cluster(3), [](ProcessGroup& world) {
    if (world.rank() == 0) world.send(kilobytes(4), 1);
    if (world.rank() == 1) {
      world.elapse(10ms);
      world.recv(kilobytes(4), 0);
    }
    return world.now();
  });
  CHECK(times == std::vector<std::chrono::nanoseconds>{15ms, 15ms, 0ms});
}

TEST_CASE("each collective costs its rounds and its busiest member's bytes") {
  simulate(slow_cluster(4), [](ProcessGroup& world) {
    auto last = world.now();
    const auto took = [&] { return (world.now() - std::exchange(last, world.now())) / 1ms; };
    world.barrier();
    CHECK(took() == 2);
    world.allreduce(kilobytes(8));
    CHECK(took() == 4 + 12);
    world.broadcast(kilobytes(8), 1);
    CHECK(took() == 2 + 8);
    world.allgather(kilobytes(2));
    CHECK(took() == 2 + 6);
    world.gather(kilobytes(2), 3);
    CHECK(took() == 2 + 6);
    world.alltoall(kilobytes(8), kilobytes(8));
    CHECK(took() == 2 + 6);
  });
}

TEST_CASE("declared compute overlaps with communication, and a test costs no time") {
  simulate(slow_cluster(2), [](ProcessGroup& world) {
    CommHandle handle = world.iallreduce(kilobytes(8));  // 10 ms.
    world.elapse(9ms);
    CHECK(!handle.test());
    CHECK(world.now() == 9ms);
    world.elapse(3ms);
    CHECK(handle.test());
    CHECK(world.now() == 12ms);
  });
}

TEST_CASE("polling loops move the clock to the next event") {
  simulate(slow_cluster(2), [](ProcessGroup& world) {
    CommHandle slow = world.iallreduce(kilobytes(8));
    CommHandle quick = world.ibarrier();
    if (world.rank() == 0) CHECK(!quick.test());  // Out of step with rank 1's loop.
    while (!slow.test() && !quick.test()) {
    }
    CHECK(world.now() == 1ms);
  });
}

TEST_CASE("meta tensors take time and no memory") {
  simulate(4, [](ProcessGroup& world) {
    const Tensor terabyte = Tensor::zeros({250'000'000'000}, DType::Float32, Device::meta());
    CHECK(world.reduce_scatter(terabyte).device() == Device::meta());
    CHECK(world.now() == 15s + 10us);
  });
}

TEST_CASE("two blocking sends are a deadlock at any size") {
  const Caught error = caught<DeadlockError>([] {
    simulate(8, [](ProcessGroup& world) {
      if (world.rank() < 2) world.send(Tensor::zeros({1}), 1 - world.rank(), at(41));
      world.allreduce(Tensor::zeros({64}), ReduceOp::Sum, at(88));
    });
  });
  CHECK(error.text == R"(deadlock: ranks 0-1 wait for each other
  rank 0     send to 1           float32[1]   job.cpp:41  (waiting for rank 1)
  rank 1     send to 0           float32[1]   job.cpp:41  (waiting for rank 0)
  ranks 2-7  allreduce #1 (sum)  float32[64]  job.cpp:88  (waiting for ranks 0-1)
hint: a send may block until its receive is posted; use isend, or receive first on one side)");
  CHECK(error.ranks == std::vector{0, 1});
}

TEST_CASE("collectives of two groups in opposite orders are a deadlock, even as i-calls") {
  CHECK_FAILS(DeadlockError, "barrier #1 in \"twin\"", simulate(2, [](ProcessGroup& world) {
                const ProcessGroup twin = world.split(0, 0, "twin").value();
                const CommHandle first = (world.rank() == 0 ? world : twin).ibarrier();
                (world.rank() == 0 ? twin : world).barrier();
              }));
}

TEST_CASE("polling for ever is a deadlock, but giving up is not") {
  const auto poll = [](int patience) {
    simulate(2, [&](ProcessGroup& world) {
      if (world.rank() == 1) {
        world.barrier();
        return world.send(Tensor(), 0);
      }
      CommHandle handle = world.irecv(Tensor(), 1);
      for (int i = 0; i < patience; ++i) CHECK(!handle.test());
      world.barrier();
    });
  };
  poll(9'000);
  CHECK_FAILS(DeadlockError, "recv from 1", simulate(2, [](ProcessGroup& world) {
                CommHandle handle = world.irecv(Tensor(), 1 - world.rank());
                while (!handle.test()) {
                }
              }));
}

TEST_CASE("a handle may be tested past the timeout while other calls finish") {
  Config config = slow_cluster(2);
  config.timeout = 1s;
  simulate(config, [](ProcessGroup& world) {
    CommHandle stop = world.rank() == 0 ? world.irecv(Tensor(), 1) : CommHandle();
    for (int step = 0; step < 10; ++step) {
      CHECK(stop.test() == (world.rank() == 1));
      world.elapse(400ms);
      world.barrier();
    }
    if (world.rank() == 1) world.send(Tensor(), 0);
  });
}

TEST_CASE("a repeated test does not move the clock to a timeout") {
  Config config = slow_cluster(3);
  config.timeout = 1s;
  simulate(config, [](ProcessGroup& world) {
    if (world.rank() == 0) return world.recv(Tensor(), 1);
    if (world.rank() == 2) {
      world.elapse(1200ms);
      return world.send(Tensor(), 1);
    }
    CommHandle late = world.irecv(Tensor(), 2);
    for (int i = 0; i < 5; ++i) CHECK(!late.test());
    CHECK(world.now() == 0s);
    world.send(Tensor(), 0);
    world.elapse(1s);
  });
}

TEST_CASE("a mismatch shows who holds what, and blames the minority") {
  const Caught error = caught<MismatchError>([] {
    simulate(4, [](ProcessGroup& world) {
      world.barrier();
      const bool odd = world.rank() == 0;
      world.allreduce(Tensor::zeros({}).named(odd ? "loss" : "acc"), ReduceOp::Sum,
                      at(odd ? 5 : 9));
    });
  });
  CHECK(error.text == R"(mismatch: ranks disagree about the name of call #2 in group "world"
  rank 0     allreduce #2 (sum)  float32[] "loss"  job.cpp:5
  ranks 1-3  allreduce #2 (sum)  float32[] "acc"   job.cpp:9)");
  CHECK(error.ranks == std::vector{0});
}

TEST_CASE("a report for many ranks fits a screen") {
  const Caught error = caught<DeadlockError>([] {
    simulate(200, [](ProcessGroup& world) { world.recv(Tensor(), (world.rank() + 1) % 200); });
  });
  CHECK(std::ranges::count(error.text, '\n') < 24);
  CHECK(error.ranks.size() == 200);
}

TEST_CASE("the first error is the earliest in virtual time, then the lowest rank's") {
  for (int attempt = 0; attempt < 30; ++attempt) {
    const auto rank_main = [&](ProcessGroup& world) {
      for (int i = (attempt + world.rank()) % 6 * 5; i > 0; --i) std::this_thread::yield();
      world.elapse(world.rank() < 3 ? 2ms : 1ms);
      throw std::runtime_error(std::to_string(world.rank()));
    };
    CHECK_THROWS_WITH(simulate(6, rank_main), "3");
  }
}

TEST_CASE("clocks and polls repeat exactly from run to run") {
  const auto rank_main = [](ProcessGroup& world) {
    std::mt19937 random(world.rank());
    int polls = 0;
    for (int step = 0; step < 20; ++step) {
      CommHandle handle = Batch(world)
                              .send(kilobytes(step), (world.rank() + 1) % world.size())
                              .recv(kilobytes(step), (world.rank() + 4) % world.size())
                              .submit();
      for (; !handle.test(); ++polls) world.elapse(std::chrono::nanoseconds(random() % 3 * 700));
    }
    return std::pair(polls, world.now());
  };
  const auto first = simulate(5, rank_main);
  for (int attempt = 0; attempt < 10; ++attempt) CHECK(simulate(5, rank_main) == first);
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

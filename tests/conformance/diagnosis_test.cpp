// These tests check that the backend that --backend names reports deadlocks and mismatches in the
// same words as the simulator, and that a timeout names the late ranks.

#include <atomic>
#include <future>
#include <rankwise/detail/group/host_only.hpp>

#include "testing.hpp"

namespace rankwise::test {
namespace {

/// Checks that each program fails with the simulator's error. Finding a deadlock takes a while on
/// TCP, so the programs run concurrently where ranks are threads.
template <class E>
void check_same_words(int size, const std::vector<RankMain>& programs) {
  if (chosen_backend().starts_with("sim")) return;
  std::vector<std::future<void>> checks;
  checks.reserve(programs.size());
  for (const RankMain& program : programs) {
    checks.push_back(std::async(std::launch::async, [&] {
      const Caught expected = caught<E>([&] { simulate(size, program); });
      const Caught error = caught<E>([&] { run(world_of(size), program); });
      CHECK(error.text == expected.text);
      CHECK(error.ranks == expected.ranks);
    }));
    if (!one_process()) checks.back().wait();
  }
}

TEST_CASE("a call that only one partner keeps on the host is a mismatch") {
  for (const bool transfer : {false, true}) {
    const Caught error = caught<MismatchError>([&] {
      run(world_of(2), [&](ProcessGroup& world) {
        const ProcessGroup group = world.rank() == 1 ? detail::host_only(world) : world;
        const Tensor data = Tensor::zeros({4});
        if (!transfer) return group.allreduce(data);
        world.rank() == 0 ? group.send(data, 1) : group.recv(data, 0);
      });
    });
    CHECK(error.text.find("about the device") != std::string::npos);
    CHECK(error.text.find("(on the host)") > error.text.find("rank 1"));
    CHECK(error.text.find("(on the host)") != std::string::npos);
  }
}

TEST_CASE("a deadlock is reported long before the timeout, in the simulator's words") {
  check_same_words<DeadlockError>(4, {[](ProcessGroup& world) {
                                        if (world.rank() < 2)
                                          world.send(Tensor::zeros({4'000'000}), 1 - world.rank());
                                        world.allreduce(Tensor::zeros({64}));
                                      },
                                      [](ProcessGroup& world) {
                                        for (int step = 0; step < 3; ++step) {
                                          const CommHandle got =
                                              world.irecv(tensor({0}), (world.rank() + 3) % 4);
                                          if (step < 2)
                                            world.send(tensor({step}), (world.rank() + 1) % 4);
                                        }
                                      },
                                      [](ProcessGroup& world) {
                                        const ProcessGroup twin = world.split(0, 0, "twin").value();
                                        // On NCCL, rank 0 may stay in the split for long, and the
                                        // others deadlock without it.
                                        twin.barrier();
                                        (world.rank() == 2 ? twin : world).barrier();
                                      }});
}

TEST_CASE("a mismatch shows every member, in the simulator's words") {
  // That backend's message shows only the two ranks that compared their calls.
  if (chosen_backend() == "mailbox") return;
  check_same_words<MismatchError>(
      5, {[](ProcessGroup& world) {
        world.allreduce(Tensor::zeros({world.rank() == 3 ? 409'600 : 409'598}));
      }});
}

TEST_CASE("a deadlock is found while other ranks talk on") {
  const Caught error = caught<DeadlockError>([] {
    run(world_of(4), [](ProcessGroup& world) {
      const ProcessGroup pair = world.split(world.rank() / 2).value();
      if (world.rank() >= 2) return pair.recv(Tensor(), 1 - pair.rank());
      for (;;) pair.barrier();
    });
  });
  CHECK(error.ranks == std::vector{2, 3});
}

TEST_CASE(
    "a slow rank is no error until the timeout, which names the missing and their last calls") {
  if (!one_process()) return;
  World config = world_of(4);
  // The timeout must outlast the first search for a deadlock, and the start-up of a real NCCL.
  config.timeout = gpus::installed() ? 1500ms : 30s;
  std::atomic<bool> timed_out = false;
  const Caught error = caught<TimeoutError>([&] {
    run(config, [&](ProcessGroup& world) {
      for (int step = 1; step < 5; ++step) world.allreduce(tensor({step}), ReduceOp::Sum, at(7));
      if (world.rank() % 2 == 1) has_virtual_clock(4) ? world.elapse(1min) : timed_out.wait(false);
      const auto go_on = [&] {
        world.allreduce(tensor({5}), ReduceOp::Sum, at(8));
        // The late ranks complete the data, which may reach a rank ahead of rank 0's error.
        if (world.rank() != 0) world.barrier();
      };
      CHECK_THROWS_AS(go_on(), TimeoutError);
      if (world.rank() == 0) timed_out = true;
      timed_out.notify_all();
    });
  });
  // That backend sees only the transfers of a collective's rounds, so its message differs.
  if (config.backend == "sim-transfers") return;
  CHECK_SAYS(error, "gave up on allreduce #5 (sum) at job.cpp:8, held up by ranks 1 and 3");
  CHECK_SAYS(error, "ranks 1, 3  silent since allreduce #4 (sum)  int32[1]  job.cpp:7");
  CHECK(error.ranks == std::vector{1, 3});
}

}  // namespace
}  // namespace rankwise::test

// Tests the simulator's race guard. Touching a buffer between a non-blocking call and its wait must
// give a RaceError or show poison, and correct uses of buffers must pass.

#include <algorithm>
#include <cmath>

#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("sim");

TEST_CASE("a send's buffer that is overwritten before the wait, however late") {
  for (const auto delay : {0ms, 10ms}) {
    const Caught error = caught<RaceError>([&] {
      simulate(2, [&](ProcessGroup& world) {
        std::vector values{1, 2, 3};
        const Tensor data = Tensor::wrap(std::span(values));
        if (world.rank() == 1) return world.recv(data, 0);
        CommHandle handle = world.isend(data, 1, CallSite("job.cpp", 7));
        world.elapse(delay);
        values[2] = 9;
        handle.wait();
      });
    });
    CHECK(error.text == R"(race: rank 0 wrote into a call's input before the wait
  rank 0  send to 1  int32[3]  job.cpp:7
hint: wait first, or give the call a clone)");
    CHECK(error.ranks == std::vector{0});
  }
}

TEST_CASE("an output that is written, behind a handle that is tested or dropped") {
  for (const bool tests : {false, true}) {
    CHECK_FAILS(RaceError, "rank 2 wrote into a call's output",
                simulate(3, [&](ProcessGroup& world) {
                  const Tensor data = tensor({1.0F});
                  CommHandle handle = world.iallreduce(data);
                  if (world.rank() == 2) data.values<float>()[0] = 1;
                  while (tests && !handle.test()) {
                  }
                }));
  }
}

TEST_CASE("an output holds poison until the wait, even long after the call has ended") {
  simulate(2, [](ProcessGroup& world) {
    for (const DType dtype : {DType::Float16, DType::BFloat16, DType::Float32, DType::Float64}) {
      const Tensor data = Tensor::full({1000}, 2).to(dtype);
      CommHandle handle = world.iallreduce(data);
      world.elapse(1s);
      world.barrier();
      CHECK(std::ranges::all_of(data.to(DType::Float64).to_vector<double>(),
                                [](double value) { return std::isnan(value); }));
      handle.wait();
      CHECK(same_bits(data, Tensor::full({1000}, 4).to(dtype)));
    }
    const Tensor data = tensor({5});
    const CommHandle handle = world.ibroadcast(data, 0);
    CHECK((data.values<int>()[0] == 5) == (world.rank() == 0));  // The root's is an input.
  });
}

TEST_CASE("two calls on one buffer, unless both only read it") {
  for (const bool blocking : {false, true}) {
    const Caught error = caught<RaceError>([&] {
      simulate(2, [&](ProcessGroup& world) {
        const Tensor data = tensor({1, 2, 3});
        const auto start = [&](const Tensor& part, int line) {
          const CallSite site("job.cpp", line);
          return world.rank() == 0 ? world.isend(part, 1, site) : world.irecv(part, 0, site);
        };
        const CommHandle first = start(data, 1);
        if (blocking && world.rank() == 1) return world.recv(data.slice(2, 3), 0, {"job.cpp", 2});
        start(data.slice(2, 3), 2).wait();
      });
    });
    CHECK_SAYS(error, "rank 1 has two calls on the same memory");
    CHECK_SAYS(error, "int32[3]  job.cpp:1  (not yet waited for)");
    CHECK_SAYS(error, "int32[1]  job.cpp:2");
  }
}

TEST_CASE("arithmetic on an output is a write, though it leaves a NaN") {
  const auto scales = [](auto one) {
    CHECK_FAILS(RaceError, "rank 0 wrote", simulate(2, [&](ProcessGroup& world) {
                  using T = decltype(one);
                  const Tensor data = Tensor::full({3}, one);
                  const CommHandle handle = world.iallreduce(data);
                  T& element = data.values<T>()[1];
                  element = T(element * 0.5F);
                }));
  };
  scales(1.0F);
  scales(1.0);
  scales(Float16(1));
  scales(BFloat16(1));
}

TEST_CASE("sorting or reversing an output is a write") {
  const auto reorders = [](std::int64_t count, auto zero, auto reorder) {
    CHECK_FAILS(RaceError, "rank 0 wrote", simulate(1, [&](ProcessGroup& world) {
                  const Tensor data = Tensor::full({count}, zero);
                  const CommHandle handle = world.iallreduce(data);
                  reorder(data.values<decltype(zero)>());
                }));
  };
  for (const std::int64_t count : {4, 61, 1000}) {
    reorders(count, 0, std::ranges::sort);
    reorders(count, std::uint8_t{0}, std::ranges::reverse);
    reorders(count, 0.0F, std::ranges::reverse);
  }
}

TEST_CASE("an output in flight passes neither require_same nor check_finite") {
  for (const DType dtype : all_dtypes()) {
    simulate(2, [&](ProcessGroup& world) {
      const Tensor data = Tensor::zeros({2}, dtype);
      const CommHandle handle = supports(ReduceOp::Max, dtype)
                                    ? world.iallreduce(data, ReduceOp::Max)
                                    : world.ialltoall(data, data);
      CHECK_FAILS(RaceError, "while a call still writes", require_same(world, data));
      CHECK_FAILS(MismatchError, "a missing wait", require_same(world, data.clone()));
    });
  }
  CHECK_FAILS(RaceError, "two calls on the same memory",
              simulate(Config{.world_size = 2, .check_finite = true}, [](ProcessGroup& world) {
                const Tensor data = Tensor::zeros({2});
                const CommHandle handle = world.iallreduce(data);
                world.allreduce(data);
              }));
}

TEST_CASE("a bool's poison follows the seed, so that exploring finds an early read") {
  for (const bool result : {false, true}) {
    CHECK_FAILS(Counterexample, "too early",
                explore({.world_sizes = {1}}, [&](ProcessGroup& world) {
                  const Tensor flag = Tensor::full({}, result);
                  const CommHandle handle = world.iallreduce(flag, ReduceOp::Or);
                  if (flag.values<bool>()[0] != result) throw Error("too early");
                }));
  }
}

TEST_CASE("a conflict is found among many calls in flight, and ends with the wait") {
  for (const bool waits : {false, true}) {
    const auto rank_main = [&](ProcessGroup& world) {
      const Tensor data = Tensor::zeros({600});
      std::vector<CommHandle> handles;
      handles.push_back(world.ibroadcast(data.slice(0, 300), 0, at(1)));
      for (int i = 0; i < 300; ++i)
        handles.push_back(world.iallreduce(data.slice(300 + i, 301 + i)));
      for (int i = 0; i < 9; ++i) {
        handles.push_back(
            world.ibroadcast(world.rank() == 0 ? data.slice(i, i + 1) : tensor({0.0F}), 0));
      }
      if (waits) handles.front().wait();
      world.allreduce(data.slice(299, 300));
    };
    if (waits) {
      simulate(2, rank_main);
    } else {
      CHECK_FAILS(RaceError, "job.cpp:1  ", simulate(2, rank_main));
    }
  }
}

TEST_CASE("ranks that capture one tensor may read it, but not write it") {
  const Tensor shared = tensor({1, 2});
  simulate(3, [&](ProcessGroup& world) { CHECK(world.allgather(shared).numel() == 6); });
  const Caught error = caught<RaceError>([&] {
    simulate(3, [&](ProcessGroup& world) { world.allreduce(shared, ReduceOp::Sum, at(3)); });
  });
  CHECK(error.text == R"(race: ranks 0 and 1 pass the same memory to a call that writes it
  ranks 0-1  allreduce #1 (sum)  int32[2]  job.cpp:3
hint: ranks are threads here; let each make its own tensor, in place of capturing one)");
  CHECK_FAILS(RaceError, "ranks 0 and 1 pass", simulate(2, [&](ProcessGroup& world) {
                world.rank() == 0 ? world.isend(shared, 1).wait() : world.recv(shared, 0);
              }));
  CHECK(shared.to_vector<int>() == std::vector{1, 2});
}

TEST_CASE("a handle that outlives its buffer and its rank writes nothing back") {
  std::vector<CommHandle> escaped(2);
  const Tensor data = Tensor::zeros({2}, DType::Int32);
  CHECK_THROWS_WITH(simulate(2,
                             [&](ProcessGroup& world) {
                               if (world.rank() == 0) throw std::logic_error("first");
                               escaped[1] = world.irecv(data, 0);
                               CHECK_THROWS_AS(world.barrier(), PeerError);
                               data.values<int>()[0] = 7;  // As its next owner would.
                               throw std::logic_error("second");
                             }),
                    "first");
  CHECK(data.values<int>()[0] == 7);
}

TEST_CASE("calls in place, and writes beside a buffer, are no race") {
  simulate(2, [](ProcessGroup& world) {
    const int r = world.rank();
    const Tensor data = tensor({r + 1, r + 3, 0});
    const Tensor both = data.slice(0, 2);
    CommHandle handle = world.ireduce_scatter(both, both.slice(r, r + 1));
    data.values<int>()[2] = 9;
    handle.wait();
    world.iallgather(both.slice(r, r + 1), both).wait();
    CHECK(data.to_vector<int>() == std::vector{3, 7, 9});
  });
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

// Tests the races that a virtual GPU finds, and the wording of their errors.

#include <thread>

#include "virtual_worlds.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("sim");

TEST_CASE("a race between two streams names both kernels and the missing wait") {
  const Caught race = error_on_both_gpus<RaceError>(1, [](ProcessGroup& world) {
    const Tensor x = gpu_floats(world, 8).named("x");
    writes(Stream::create(world.device(), at(1)), x, 2);
    world.elapse(1h);  // Time orders nothing.
    reads(Stream::current(world.device()), x.slice(7, 8), 3);
  });
  CHECK(
      race.text ==
      "race: on rank 0, nothing orders two accesses to the same memory\n"
      "  kernel \"writer\" at job.cpp:2  writes  float32[8] \"x\"  on stream 1, made at job.cpp:1\n"
      "  kernel \"reader\" at job.cpp:3  reads   float32[1] \"x\"  on the default stream\n"
      "hint: the default stream must wait for stream 1; record an event on stream 1 after "
      "job.cpp:2, and let the default stream wait for it before job.cpp:3");
  CHECK(race.ranks == std::vector{0});
}

TEST_CASE("a race after a wait for a stale event says what that wait covers") {
  on_both_gpus(1, [](ProcessGroup& world) {
    const Tensor x = gpu_floats(world, 8);
    const Stream a = Stream::create(world.device());
    const Stream b = Stream::create(world.device());
    const Event stale = Event::create(world.device());
    stale.record(a, at(1));
    writes(a, x, 2);
    b.wait(stale, at(3));
    CHECK_FAILS(RaceError, "the event of the wait at job.cpp:3 was last recorded at job.cpp:1",
                reads(b, x, 4));
    b.wait(Event::create(world.device()), at(5));
    CHECK_FAILS(RaceError, "the wait at job.cpp:5 had never been recorded", reads(b, x, 6));
  });
}

TEST_CASE("events, the host's waits and separate bytes avoid a race") {
  on_both_gpus(1, [](ProcessGroup& world) {
    const Tensor x = gpu_floats(world, 8);
    const Stream a = Stream::create(world.device());
    const Stream b = Stream::create(world.device());
    writes(a, x.slice(0, 4), 1);
    writes(b, x.slice(4, 8), 2);
    CHECK_FAILS(RaceError, "job.cpp:1", reads(b, x.slice(3, 5), 3));
    waits_for(b, a);
    reads(b, x, 4);
    reads(a, x.slice(0, 4), 5);
    CHECK_FAILS(RaceError, "job.cpp:4", writes(a, x.slice(0, 1), 6));
    b.synchronize();
    writes(a, x, 7);
    const Event event = Event::create(world.device());
    event.record(a);
    while (!event.done()) CHECK_THROWS_AS(reads(b, x, 8), RaceError);
    reads(b, x, 9);
  });
}

TEST_CASE("copies, conversions and folds are accesses with their own lines") {
  on_both_gpus(1, [](ProcessGroup& world) {
    const Tensor x = gpu_floats(world, 8);
    const Tensor y = gpu_floats(world, 8);
    writes(Stream::create(world.device()), x, 1);
    CHECK_FAILS(RaceError, "  copy at job.cpp:2", y.copy_from(x, at(2)));
    CHECK_FAILS(RaceError, "  copy at job.cpp:3", x.clone(at(3)));
    CHECK_FAILS(RaceError, "  convert at job.cpp:4", x.to(DType::Float16, at(4)));
    CHECK_FAILS(RaceError, "  copy to the host at job.cpp:5", x.to_vector<float>(at(5)));
    CHECK_FAILS(RaceError, "  copy from the host at job.cpp:6",
                x.copy_from(Tensor::zeros({8}), at(6)));
    CHECK_FAILS(RaceError, "  fold at job.cpp:7", fold(std::array{y, x}, y, ReduceOp::Sum, at(7)));
  });
}

TEST_CASE("the error of a race with a call says what is missing") {
  const auto race = [](const std::function<void(ProcessGroup&, const Tensor&, const Stream&)>& f) {
    return error_on_both_gpus<RaceError>(2, [&](ProcessGroup& world) {
      const Tensor x = gpu_floats(world, 8);
      if (world.rank() == 0) return f(world, x, Stream::create(world.device()));
      world.allreduce(x);
    });
  };
  CHECK_SAYS(race([](auto& world, auto& x, auto& stream) {
               const CommHandle sum = world.iallreduce(x, ReduceOp::Sum, at(1));
               reads(stream, x, 2);
             }),
             "stream 1 must wait for the call at job.cpp:1, but nothing has waited");
  CHECK_SAYS(race([](auto& world, auto& x, auto& stream) {
               world.iallreduce(x).wait(Stream::current(world.device()), at(3));
               reads(stream, x, 4);
             }),
             "only the event or the other stream at job.cpp:3 does");
  CHECK_SAYS(race([](auto& world, auto& x, auto& stream) {
               writes(stream, x, 5);
               world.allreduce(x, ReduceOp::Sum, at(6));
             }),
             "make stream 1 current at job.cpp:6 by a StreamScope");
  CHECK_SAYS(race([](auto& world, auto& x, auto& stream) {
               writes(stream, x, 7);
               world.after(Event::create(world.device())).allreduce(x, ReduceOp::Sum, at(8));
             }),
             "record the event that after() gets at job.cpp:8 after job.cpp:7, on stream 1");
}

TEST_CASE("a later wait on one group's stream does not count for a call that nothing waited for") {
  const Caught race = error_on_both_gpus<RaceError>(1, [](ProcessGroup& world) {
    const Tensor x = gpu_floats(world, 8);
    const CommHandle first = world.iallreduce(x, ReduceOp::Sum, at(1));
    world.allreduce(gpu_floats(world, 8));
    reads(Stream::current(world.device()), x, 2);
  });
  CHECK_SAYS(race, "nothing has waited for that call");
}

TEST_CASE("a handle orders the host and more streams after its first wait") {
  on_both_gpus(2, [](ProcessGroup& world) {
    const Tensor x = gpu_floats(world, 250);
    const Stream a = Stream::create(world.device());
    const Stream b = Stream::create(world.device());
    CommHandle sum = world.iallreduce(x);
    sum.wait(a);
    world.iallreduce(gpu_floats(world, 1)).wait(a);
    CHECK_THROWS_AS(reads(b, x, 1), RaceError);
    sum.wait(b);
    reads(b, x, 2);
    CHECK_FALSE(sum.test());
    sum.wait();
    CHECK(world.now() == 3ms);
    reads(Stream::current(world.device()), x, 3);
  });
}

TEST_CASE("strided accesses race only where their bytes meet") {
  on_both_gpus(1, [](ProcessGroup& world) {
    const Tensor matrix = gpu_floats(world, 40);  // It has 4 rows of 10.
    const auto columns = [&](std::int64_t first, std::int64_t count) {
      return Kernel{.strided = {{matrix.slice(first, 40), count * 4, {{4, 40}}, true}}};
    };
    const Stream a = Stream::create(world.device());
    const Stream b = Stream::create(world.device());
    a.launch(columns(0, 5), {}, at(1));
    b.launch(columns(5, 5), {}, at(2));
    reads(a, matrix.slice(20, 25), 3);
    CHECK_FAILS(RaceError, "job.cpp:2", reads(a, matrix.slice(20, 26), 4));
    CHECK_FAILS(RaceError, "job.cpp:3", b.launch(columns(4, 1), {}));
  });
}

TEST_CASE("a long run keeps old accesses, and among very many slices the recent ones") {
  rankwise::run(slow_gpus(1, "meta"), [](ProcessGroup& world) {
    constexpr std::int64_t kSlices = 34'000;
    const Tensor old = gpu_floats(world, 1);
    const Tensor rows = gpu_floats(world, kSlices);
    const Stream a = Stream::create(world.device());
    const Stream b = Stream::create(world.device());
    writes(a, old, 1);
    for (std::int64_t i = 0; i < 10'000; ++i) a.launch({.writes = {rows.slice(i, i + 1)}}, {});
    CHECK_THROWS_AS(reads(b, old, 2), RaceError);
    for (std::int64_t i = 10'000; i < kSlices; ++i)
      a.launch({.writes = {rows.slice(i, i + 1)}}, {});
    CHECK_THROWS_AS(reads(b, rows.slice(kSlices - 8000, kSlices - 7999), 3), RaceError);
    CHECK_NOTHROW(reads(b, rows.slice(0, 1), 4));
  });
}

TEST_CASE("freed memory has no races, whether it was Rankwise's or borrowed") {
  on_both_gpus(1, [](ProcessGroup& world) {
    std::array<float, 8> pool{};
    const auto take = [&] {
      return Tensor::wrap(pool.data(), {8}, DType::Float32, world.device(),
                          std::make_shared<int>());
    };
    for (int i = 0; i < 20; ++i) {
      writes(Stream::create(world.device()), gpu_floats(world, 8), 1);
      writes(Stream::create(world.device()), take(), 2);
    }
    // While an owner lives, every tensor that wraps its bytes is the same memory.
    const Tensor held = take();
    writes(Stream::create(world.device()), held, 3);
    CHECK_FAILS(RaceError, "job.cpp:3", reads(Stream::current(world.device()), take(), 4));
  });
}

TEST_CASE("a rank's threads may use its GPU, and other ranks may not") {
  std::array<Tensor, 2> tensors;
  rankwise::run(slow_gpus(2, "virtual"), [&](ProcessGroup& world) {
    std::jthread([&] {
      tensors.at(world.rank()) = tensor({world.rank()}).to(world.device());
    }).join();
    world.barrier();
    const Tensor& theirs = tensors.at(1 - world.rank());
    CHECK_FAILS(UsageError, "from another rank", theirs.to_vector<int>());
    CHECK_FAILS(UsageError, "the GPU of another rank", world.allreduce(theirs));
    world.barrier();
  });
  // The tensors outlive their world.
  tensors[0].copy_from(tensors[1]);
  CHECK(tensors[0].to_vector<int>() == std::vector{1});
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

// Tests the RaceErrors for a rank's own work on a tensor in flight, by fold() or by the library's
// helpers.

#include <future>

#include "rankwise/detail/local_access.hpp"
#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("sim");

TEST_CASE("a helper that reads an output in flight gets an error with both lines") {
  const Caught error = caught<RaceError>([] {
    simulate(2, [](ProcessGroup& world) {
      const Tensor shard = Tensor::zeros({2}).named("w");
      const CommHandle handle =
          world.ireduce_scatter(Tensor::zeros({4}), shard, ReduceOp::Sum, at(1));
      if (world.rank() == 1) detail::check_local_read(shard.slice(1, 2), "AdamW::step", at(2));
    });
  });
  CHECK(error.text ==
        "race: AdamW::step at job.cpp:2 on rank 1 reads float32[1] \"w\" while a call still writes "
        "that memory\n"
        "  rank 1  reduce_scatter #1 (sum)  float32[4]  job.cpp:1  (not yet waited for)\n"
        "hint: wait for the call first");
  CHECK(error.ranks == std::vector{1});
}

TEST_CASE("fold may read an input in flight, but not write it, and not touch an output") {
  simulate(2, [](ProcessGroup& world) {
    const Tensor in = tensor({1, 2});
    const Tensor out = Tensor::zeros({2, 2}, DType::Int32);
    const Tensor sum = tensor({0, 0});
    CommHandle handle = world.iallgather(in, out, at(1));
    fold(std::vector{in, in}, sum, ReduceOp::Sum);
    CHECK_FAILS(RaceError, "fold at job.cpp:2", fold(out.unbind(), sum, ReduceOp::Sum, at(2)));
    CHECK_FAILS(RaceError, "writes int32[2]", fold(std::vector{sum}, in, ReduceOp::Sum));
    handle.wait();
    fold(out.unbind(), in, ReduceOp::Sum);
    CHECK(in.to_vector<int>() == sum.to_vector<int>());
  });
}

TEST_CASE("the check follows a rank to its other threads, and past a nested world") {
  simulate(2, [](ProcessGroup& world) {
    const Tensor data = tensor({1});
    const auto reads = [&] { detail::check_local_read(data, "step", at(2)); };
    CommHandle handle;
    std::async(std::launch::async, [&] {
      handle = world.iallreduce(data);
      CHECK_THROWS_AS(reads(), RaceError);
    }).get();
    std::async(std::launch::async, [&] {
      const this_rank::Scope scope(world);
      CHECK_THROWS_AS(reads(), RaceError);
    }).get();
    std::async(std::launch::async, [&] {
      CHECK_THROWS_AS(reads(), RaceError);
      CHECK_THROWS_AS(fold(std::vector{data}, tensor({0}), ReduceOp::Sum), RaceError);
      CHECK_NOTHROW(fold(std::vector{tensor({1})}, tensor({0}), ReduceOp::Sum));
    }).get();
    simulate(1, [](ProcessGroup& inner) { inner.iallreduce(tensor({1})).wait(); });
    CHECK_THROWS_AS(reads(), RaceError);
    while (!handle.test()) {
    }
    CHECK_NOTHROW(reads());
  });
}

TEST_CASE("symmetric memory does not copy a tensor in flight, on the host or on a GPU") {
  using Use = std::function<void(const SymmetricMemory&)>;
  const std::vector<Use> uses{
      [](const SymmetricMemory& memory) { (void)memory.clone(at(2)); },
      [](const SymmetricMemory& memory) { memory.put(memory.tensor(), 0, 0, at(2)); },
      [](const SymmetricMemory& memory) { memory.get(memory.tensor(), 0, 0, at(2)); }};
  for (const Device& device : {Device::cpu(), Device::cuda(0)}) {
    for (const Use& use : uses) {
      const Caught error = caught<RaceError>([&] {
        simulate(1, [&](ProcessGroup& world) {
          const SymmetricMemory memory(world, {2}, DType::Float32, {.device = device});
          const CommHandle handle = world.iallreduce(memory.tensor(), ReduceOp::Sum, at(1));
          use(memory);
        });
      });
      CHECK_SAYS(error, "job.cpp:1");
      CHECK_SAYS(error, "job.cpp:2");
    }
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

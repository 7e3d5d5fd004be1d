// These tests check that the two ends of a transfer compare their tensors' names where both have
// one. They run on the backend that --backend names.

#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_CASE("two named transfers that meet in the wrong order are a mismatch") {
  for (const bool on_gpus : {false, true}) {
    const Caught error = caught<MismatchError>([&] {
      run(on_gpus ? gpu_world(2) : world_of(2), [](ProcessGroup& world) {
        const Tensor keys = Tensor::zeros({4}, DType::Float32, world.device()).named("keys");
        const Tensor values = keys.clone().named("values");
        Batch batch(world);
        if (world.rank() == 0) batch.send(keys, 1, at(3)).send(values, 1, at(4));
        if (world.rank() == 1) batch.recv(values, 0, at(5)).recv(keys, 0, at(6));
        batch.submit().wait();
      });
    });
    for (const char* part : {"the name of their transfer #1", "\"keys\"", "\"values\"", "job.cpp:3",
                             "job.cpp:5", "look for a swap"})
      CHECK_SAYS(error, part);
    CHECK(error.ranks == std::vector{0, 1});
  }
}

TEST_CASE("a transfer passes if its ends have one name, or either has none") {
  run(world_of(2), [](ProcessGroup& world) {
    for (const auto& [sent, received] : {std::pair{"x", "x"}, {"x", ""}, {"", "y"}}) {
      const Tensor data = tensor({world.rank() + 7});
      world.rank() == 0 ? world.send(data.named(sent), 1) : world.recv(data.named(received), 0);
      CHECK(data.to_vector<int>() == std::vector{7});
    }
  });
}

TEST_CASE("shift, exchange and symmetric memory take tensors of any names") {
  run(world_of(2), [](ProcessGroup& world) {
    const int other = 1 - world.rank();
    const Tensor own = tensor({world.rank()}).named("block " + std::to_string(world.rank()));
    const Tensor next = tensor({-1}).named("next block");
    shift(world, own, next, 1, Ends::Wrap);
    CHECK(next.to_vector<int>() == std::vector{other});
    CHECK(exchange(world, own, other).to_vector<int>() == std::vector{other});

    const SymmetricMemory memory(world, {1}, DType::Int32, {.name = "mailbox"});
    memory.put(own, other);
    memory.signal(other);
    memory.wait(other);
    memory.get(next, other);
    CHECK(memory.tensor().to_vector<int>() == std::vector{other});
    world.barrier();
  });
}

}  // namespace
}  // namespace rankwise::test

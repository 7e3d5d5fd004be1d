// Tests how a virtual GPU counts its memory.

#include "heap.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "virtual_worlds.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("sim");

TEST_CASE("memory_use counts each rank's own tensors, and views once") {
  on_both_gpus(2, [](ProcessGroup& world) {
    const std::int64_t count = 100 * (std::int64_t{1} + world.rank());
    Tensor view = gpu_floats(world, count).slice(0, 1);
    gpu_floats(world, 50);
    CHECK(memory_use(world.device()).bytes == 4 * count);
    CHECK(memory_use(world.device()).peak_bytes == 4 * count + 200);
    view = Tensor();
    CHECK(memory_use(world.device()).bytes == 0);
  });
}

TEST_CASE("a call holds no memory after a stream's wait, but still finds its data") {
  on_both_gpus(2, [](ProcessGroup& world) {
    const Tensor all = gpu_floats(world, 2);
    world.iallgather(tensor({5.0F + static_cast<float>(world.rank())}).to(world.device()), all)
        .wait(Stream::current(world.device()));
    CHECK(memory_use(world.device()).bytes == 8);
    if (detail::has_values(world.device()))
      CHECK(all.to_vector<float>() == std::vector{5.0F, 6.0F});
  });
}

TEST_CASE("running out of memory lists the largest tensors and their lines") {
  on_both_gpus(2, [](ProcessGroup& world) {
    const auto bytes = [&](std::int64_t count, int line) {
      return Tensor::zeros({count}, DType::UInt8, world.device(), at(line));
    };
    const std::array held{bytes(300'000, 1).named("weights"), bytes(200'000, 2), bytes(200'000, 2)};
    const Caught error = caught<OutOfMemoryError>([&] { bytes(300'001, 3); });
    CHECK(error.text ==
          "out of memory on " + to_string(world.device()) +
              ": uint8[300001] at job.cpp:3 needs 293 KiB, and tensors already take "
              "684 KiB of the GPU's 977 KiB\n"
              "the largest tensors:\n"
              "    391 KiB  uint8[200000] and 1 more of that shape, made at job.cpp:2\n"
              "    293 KiB  uint8[300000] \"weights\", made at job.cpp:1");
    CHECK(error.ranks == std::vector{world.rank()});
    world.allreduce(bytes(300'000, 4));  // The world goes on, and the memory can be used in full.
  });
}

TEST_CASE("without values, tensors take none of the host's memory, and views keep their offsets") {
  Config config = slow_gpus(2, "meta");
  config.sim.cluster.gpu.memory = std::int64_t{1} << 50;
  config.timeout = 10000h;
  rankwise::run(config, [](ProcessGroup& world) {
    const Tensor huge = gpu_floats(world, std::int64_t{1} << 40);
    CHECK(detail::overlap(huge.slice(5, 9), huge.slice(8, 10)));
    CHECK_FALSE(detail::overlap(huge.slice(5, 9), huge.slice(9, 10)));
    world.allreduce(huge);
  });
}

TEST_CASE("a call refuses a host tensor that wraps the GPU's memory") {
  const Caught error = error_on_both_gpus<UsageError>(2, [](ProcessGroup& world) {
    const Tensor x = gpu_floats(world, 4);
    world.iallreduce(Tensor::wrap(std::span(static_cast<float*>(x.data()), 4))).wait();
  });
  CHECK_SAYS(error, "as a tensor of the host, but its memory is on virtual:");
}

TEST_CASE("without values, Device::meta() stands for the host in a copy") {
  Config config = slow_gpus(1, "meta");
  config.sim.cluster.gpu.host_bandwidth = 1e6;
  rankwise::run(config, [](ProcessGroup& world) {
    gpu_floats(world, 250).to(Device::meta()).to(world.device());
    CHECK(world.now() == 2ms);
  });
}

TEST_CASE("calls that host events record keep no memory") {
  simulate(1, [](ProcessGroup& world) {
    const Tensor x = kilobytes(100);
    const Event event = Event::create(Device::cpu());
    const auto before = heap_bytes();
    for (int step = 0; step < 50; ++step) world.iallreduce(x).record(event);
    CHECK(heap_bytes() < before + 5 * x.bytes());
  });
}

TEST_CASE("memory_use counts the tensors of a real GPU") {
  const Device gpu = Device::cuda(0);
  const std::int64_t before = memory_use(gpu).bytes;
  {
    const Tensor x = Tensor::zeros({100}, DType::Float32, gpu);
    CHECK(memory_use(gpu).bytes == before + 400);
    CHECK(memory_use(gpu).peak_bytes >= before + 400);
  }
  CHECK(memory_use(gpu).bytes == before);
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

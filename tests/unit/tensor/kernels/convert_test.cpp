// Tests convert(): its results, its refusals, and its races with calls and with other streams.

#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("tensor");

TEST_CASE("convert writes what to() returns, and nothing beside it") {
  for (const DType from : all_dtypes()) {
    const Tensor in = sample(from, {37}, 1);
    for (const DType to : all_dtypes()) {
      const Tensor around = sample(to, {39}, 2);
      const Tensor expected = concatenated({around.slice(0, 1), in.to(to), around.slice(38, 39)});
      convert(in, around.slice(1, 38));
      CHECK_MESSAGE(same_bits(around, expected), from, " to ", to);
    }
  }
}

TEST_CASE("convert works in place between dtypes of one size") {
  const Tensor halves = sample(DType::Int8, {100}, 1).to(DType::Float16);
  const Tensor expected = halves.to(DType::BFloat16);
  const Tensor out = Tensor::wrap(halves.data(), {100}, DType::BFloat16, Device::cpu());
  convert(halves, out);
  CHECK(same_bits(out, expected));
}

TEST_CASE("convert refuses an output that does not fit, and leaves it alone") {
  const Tensor in = Tensor::full({4}, 1.0F);
  const Tensor out = Tensor::zeros({2, 2}, DType::BFloat16);
  CHECK_FAILS(UsageError, "cannot convert float32[4] into bfloat16[2, 2]: their shapes differ",
              convert(in, out));
  CHECK_FAILS(UsageError, "their devices differ",
              convert(in, Tensor::zeros({4}, DType::Float16, Device::meta())));
  const void* fixed = out.data();
  CHECK_FAILS(UsageError, "const memory",
              convert(in, Tensor::wrap(fixed, {4}, out.dtype(), Device::cpu())));
  CHECK_FAILS(UsageError, "they overlap",
              convert(in, Tensor::wrap(in.data(), {4}, DType::Float16, Device::cpu())));
  CHECK(same_bits(in, Tensor::full({4}, 1.0F)));
  CHECK(same_bits(out, Tensor::zeros({2, 2}, DType::BFloat16)));
  CHECK_NOTHROW(convert(in.to(Device::meta()), Tensor::zeros({4}, DType::Int8, Device::meta())));
}

TEST_CASE("convert races with a call in flight") {
  simulate(2, [](ProcessGroup& world) {
    const Tensor data = Tensor::zeros({4});
    const Tensor other = Tensor::zeros({4}, DType::BFloat16);
    const CommHandle handle = world.iallreduce(data, ReduceOp::Sum, at(7));
    const Caught error = caught<RaceError>([&] { convert(data, other, at(8)); });
    CHECK_SAYS(error, "job.cpp:7");
    CHECK_SAYS(error, "job.cpp:8");
    CHECK_FAILS(RaceError, "convert", convert(other, data));
    CHECK_FAILS(RaceError, "convert", convert(Tensor::zeros({4}), data));
  });
}

TEST_CASE("convert runs on the current stream of a virtual GPU") {
  const auto program = [](bool waits) {
    run(world_of("sim-virtual", 1), [&](ProcessGroup& world) {
      const Tensor in = Tensor::full({4}, 1.5F).to(world.device());
      const Tensor out = Tensor::zeros({4}, DType::Float8E5M2, world.device());
      const Stream other = Stream::create(world.device());
      {
        const StreamScope scope(other);
        convert(in, out, at(9));
      }
      if (waits) other.synchronize();
      const std::vector values = out.to(DType::Float32).to_vector<float>();
      CHECK(values == std::vector(4, 1.5F));
    });
  };
  program(true);
  CHECK_FAILS(RaceError, "job.cpp:9", program(false));
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

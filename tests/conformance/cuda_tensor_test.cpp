// These tests check tensors, streams, events and kernels on one GPU, and compare the
// kernels' results with the host's. They form the "kernels" suite, which runs on the GPU
// double, on a real GPU, or on a virtual one.

#include <dlpack/dlpack.h>

#include <cmath>
#include <rankwise/detail/order_keys.hpp>
#include <rankwise/detail/tensor_support.hpp>
#include <rankwise/dlpack.hpp>

#include "testing.hpp"

namespace rankwise::test {
namespace {

Config one_gpu_world() { return {.world_size = 1, .device = virtual_gpus() ? "virtual" : "cuda"}; }

/// A virtual GPU goes on computing after its world has ended.
Device one_gpu() {
  return simulate(one_gpu_world(), [](ProcessGroup& world) { return world.device(); }).front();
}

constexpr std::array kFloatDTypes{DType::Float16, DType::BFloat16, DType::Float32, DType::Float64};

/// Calls `write` with a view of `size` elements at `offset` of a tensor on the GPU, and checks that
/// it leaves `expected` there, and changes nothing around it.
template <class Write>
bool writes_exactly(const Device& gpu, const Tensor& expected, int offset, Write write) {
  const Tensor around = sample(expected.dtype(), {offset + expected.numel() + 9}, 99);
  const Tensor on_gpu = around.to(gpu);
  write(on_gpu.slice(offset, offset + expected.numel()));
  around.slice(offset, offset + expected.numel()).copy_from(expected);
  return same_bits(on_gpu.to(Device::cpu()), around);
}

/// The norm as squares.hpp defines it, one digit at a time.
double norm_by_digits(const Tensor& floats) {
  const std::vector<double> values = floats.to(DType::Float64).to_vector<double>();
  double largest = 0;
  for (const double value : values) largest = std::max(largest, std::abs(value));
  int exponent = 0;
  std::frexp(largest, &exponent);
  exponent += exponent & 1;
  std::array<std::uint64_t, 4> sums{};
  for (const double value : values) {
    double rest = std::ldexp(value, -exponent) * std::ldexp(value, -exponent);
    for (std::uint64_t& sum : sums) {
      double digit = 0;
      rest = std::modf(std::ldexp(rest, 24), &digit);
      sum += static_cast<std::uint64_t>(digit);
    }
  }
  double total = 0;
  for (int k = 3; k >= 0; --k) total = std::ldexp(total + static_cast<double>(sums[k]), -24);
  return std::ldexp(std::sqrt(total), exponent);
}

TEST_SUITE_BEGIN("kernels");

TEST_CASE("a GPU's tensors start as zeros, and are viewed, wrapped, copied and lent") {
  const Device gpu = one_gpu();
  const Tensor data = Tensor::zeros({3, 2}, DType::Int32, gpu).named("w");
  CHECK(data.to_vector<int>() == std::vector(6, 0));
  data.slice(1, 3).copy_from(tensor({1, 2, 3, 4}).reshape({2, 2}));
  const Tensor copy = data.clone();
  data.slice(0, 2).copy_from(data.slice(1, 3));  // The source and the target overlap.
  CHECK(Tensor::wrap(data.data(), {6}, DType::Int32, gpu).to_vector<int>() ==
        std::vector{1, 2, 3, 4, 3, 4});
  CHECK(to_string(copy) == "int32[3, 2] \"w\" on " + to_string(gpu));
  CHECK(data.to(gpu).data() == data.data());
  CHECK(Tensor::zeros({0, 4}, DType::Bool, gpu).to(Device::cpu()).shape() == Shape{0, 4});

  if (virtual_gpus()) return;  // DLPack has no such device, and the rest is about CUDA's.
  const Device last = Device::cuda(cuda_device_count() - 1);
  DLManagedTensor* lent = to_dlpack(copy.to(last));
  CHECK(lent->dl_tensor.device.device_type == kDLCUDA);
  const Tensor back = from_dlpack(lent);
  CHECK(back.device() == last);
  CHECK(back.to_vector<int>() == std::vector{0, 0, 1, 2, 3, 4});
}

TEST_CASE("a norm has the same bits on the host and on a GPU, however its elements are cut") {
  simulate(one_gpu_world(), [&](ProcessGroup& world) {
    const Device gpu = world.device();
    const Tensor out = Tensor::zeros({}, DType::Float64, gpu);
    Random random;
    for (const DType dtype : kFloatDTypes) {
      for (const double scale : {1.0, 3e-6, 1e-40, 1e-310, 1e305}) {
        if (scale > 1 && dtype != DType::Float64) continue;
        std::vector<double> values(9000);
        for (double& value : values) value = scale * std::pow(random.normal(), 3);
        const Tensor host = Tensor::from(values).to(dtype);
        const Tensor on_gpu = host.to(gpu);
        std::vector<Tensor> pieces{on_gpu.slice(4000, 9000)};  // More than one launch lists.
        for (int first = 0, i = 0; first < 4000; first += i++ % 41)
          pieces.push_back(on_gpu.slice(first, std::min(first + i % 41, 4000)));
        global_norm(world, pieces, out);
        const double expected = norm_by_digits(host);
        CHECK(out.to_vector<double>()[0] == expected);
        CHECK(global_norm(world, {host}) == expected);
        CHECK(global_norm(world, {host.slice(0, 77), on_gpu.slice(77, 9000)}) == expected);
      }
      global_norm(world, {tensor<double>({1, -INFINITY}).to(dtype).to(gpu)}, out);
      CHECK(out.to_vector<double>()[0] == INFINITY);
      global_norm(world, {tensor<double>({INFINITY, -NAN, 1}).to(dtype).to(gpu)}, out);
      CHECK(std::isnan(out.to_vector<double>()[0]));
    }
    CHECK_FAILS(UsageError, "one writable float64", global_norm(world, {out}, Tensor::zeros({})));
  });
}

TEST_CASE("mistakes with a GPU's tensors, streams and events") {
  const Device gpu = one_gpu();
  const Tensor data = Tensor::zeros({2}, DType::Float32, gpu);
  CHECK_FAILS(UsageError,
              virtual_gpus() ? "use to_vector() or to(Device::cpu())" : "use to(Device::cpu())",
              data.values<float>());
  CHECK_FAILS(UsageError, "but out is float32[2] on " + to_string(gpu),
              fold(std::array{Tensor::zeros({2})}, data, ReduceOp::Sum));
  for (const int index : {-1, cuda_device_count()}) {
    const Device absent = Device::cuda(index);
    CHECK_FAILS(BackendError, "this process sees", Tensor::zeros({1}, DType::Bool, absent));
    CHECK_FAILS(BackendError, "cannot use " + to_string(absent), Stream::create(absent));
  }
  CHECK_FAILS(UsageError, "cannot record a stream on cpu", Event::create(gpu).record(Stream()));
  CHECK_FAILS(UsageError, "a null pointer", Event::wrap(nullptr, gpu));
  CHECK_FAILS(UsageError, "cannot be on cpu", Stream::wrap(nullptr, Device::cpu()));
}

TEST_CASE("scopes nest, and borrowed streams and events are the same ones") {
  if (virtual_gpus()) return;  // Only real CUDA has native streams and events.
  const Device gpu = one_gpu();
  const Stream stream = Stream::create(gpu);
  const Event event = Event::create(gpu);
  CHECK(event.done());
  {
    const StreamScope outer(Stream::wrap(stream.native(), gpu));
    const StreamScope inner{Stream()};
    CHECK(Stream::current(gpu).native() == stream.native());
    Event::wrap(event.native(), gpu).record(Stream::current(gpu));
  }
  CHECK(Stream::current(gpu).native() == nullptr);
  stream.synchronize();
  CHECK(event.done());
}

TEST_CASE("the fold kernel gives the serial result for each op and dtype") {
  const Device gpu = one_gpu();
  for (const int count : {1, 2, 7, 13}) {
    for (const ReduceOp op : all_ops()) {
      for (const DType dtype : all_dtypes()) {
        if (!is_defined(op, dtype)) continue;
        const std::vector<Tensor> inputs = samples(count, dtype, {300});
        const std::vector<Tensor> rows =
            concatenated(inputs).reshape({count, 300}).to(gpu).unbind();
        fold(rows, rows.back(), op);
        CHECK_MESSAGE(same_bits(rows.back().to(Device::cpu()), serial_fold(inputs, op)), op, " of ",
                      dtype);
      }
    }
  }
}

TEST_CASE("the fold kernel takes more scattered inputs than one launch lists") {
  const Device gpu = one_gpu();
  for (const auto& [count, elements] : {std::pair{150, 9}, std::pair{2, 11'000}}) {
    std::vector<Tensor> inputs = samples(count, DType::BFloat16, {elements});
    std::vector<Tensor> rows = concatenated(inputs).reshape({count, elements}).to(gpu).unbind();
    for (int i = 0; i + 3 < count; i += 4) {
      std::swap(inputs[i + 1], inputs[i + 2]), std::swap(inputs[i + 1], inputs[i + 3]);
      std::swap(rows[i + 1], rows[i + 2]), std::swap(rows[i + 1], rows[i + 3]);
    }
    const Tensor out = Tensor::zeros({elements}, DType::BFloat16, gpu);
    fold(rows, out, ReduceOp::Avg);
    CHECK(same_bits(out.to(Device::cpu()), serial_fold(inputs, ReduceOp::Avg)));
  }
}

TEST_CASE("a GPU converts between all dtypes as the host does") {
  // The bits of other NaNs depend on the processor. An 8-bit float only ever gets the canonical
  // one.
  const auto make_nans_canonical = [](const Tensor& data) {
    if (supports(ReduceOp::Max, data.dtype())) fold(std::array{data}, data, ReduceOp::Max);
  };
  const Device gpu = one_gpu();
  for (const DType from : all_dtypes()) {
    const Tensor host = sample(from, {300}, 1);
    make_nans_canonical(host);
    for (const DType to : all_dtypes()) {
      const Tensor converted = host.to(gpu).to(to);
      make_nans_canonical(converted);
      CHECK_MESSAGE(same_bits(converted.to(Device::cpu()), host.to(to)), from, " to ", to);
    }
  }
}

TEST_CASE("the fold kernel takes any number of inputs, of any size and alignment") {
  const Device gpu = one_gpu();
  for (const DType dtype : kFloatDTypes) {
    for (int count = 1; count <= 37; ++count) {
      const int size = std::array{1, 7, 8, 9, 16, 31, 320, 333}[count % 8];
      const std::vector<Tensor> inputs = samples(count, dtype, {size}, count);
      const std::vector<Tensor> rows = concatenated(inputs).reshape({count, size}).to(gpu).unbind();
      for (const ReduceOp op : {ReduceOp::Avg, ReduceOp::Max}) {
        CHECK_MESSAGE(writes_exactly(gpu, serial_fold(inputs, op), count % 3 == 0 ? 0 : count % 9,
                                     [&](const Tensor& out) { fold(rows, out, op); }),
                      op, " of ", count, " ", dtype);
      }
    }
  }
}

TEST_CASE("a GPU converts between floats at any size and alignment") {
  const Device gpu = one_gpu();
  for (const DType from : kFloatDTypes) {
    const Tensor host = sample(DType::Int16, {400}, 1).to(from);
    const Tensor on_gpu = host.to(gpu);
    for (const DType to : kFloatDTypes) {
      for (int i = 0; i < 27; ++i) {
        const int first = i % 3;
        const int end = first + (i < 18 ? i : 360 + i);
        const auto write = [&](const Tensor& out) { convert(on_gpu.slice(first, end), out); };
        CHECK_MESSAGE(writes_exactly(gpu, host.slice(first, end).to(to), i % 4, write), from, to,
                      i);
      }
    }
  }
}

TEST_CASE("a GPU widens every float16, and rounds at and around every tie, as the host does") {
  const Device gpu = one_gpu();
  const Tensor halves = Tensor::zeros({1 << 16}, DType::Float16);
  std::uint16_t bits = 0;
  for (Float16& half : halves.values<Float16>()) half.bits = bits++;
  const Tensor wide = halves.to(DType::Float32);
  CHECK(same_bits(halves.to(gpu).to(DType::Float32).to(Device::cpu()), wide));
  const Tensor folded = halves.to(gpu);
  fold(std::array{folded}, folded, ReduceOp::Sum);
  CHECK(same_bits(folded.to(Device::cpu()), serial_fold({halves}, ReduceOp::Sum)));

  std::vector<float> near_ties{65520, std::nextafter(65520.0F, 0.0F), 1e30F, 1e-45F};
  const std::span<const float> exact = wide.values<const float>();
  for (std::size_t i = 1; i < exact.size(); ++i) {
    const float tie = (exact[i - 1] + exact[i]) / 2;
    near_ties.insert(near_ties.end(), {std::nextafter(tie, -1e9F), tie, std::nextafter(tie, 1e9F)});
  }
  const Tensor floats = Tensor::from(near_ties);
  CHECK(same_bits(floats.to(gpu).to(DType::Float16).to(Device::cpu()), floats.to(DType::Float16)));
}

TEST_CASE("tensors with more packs than a grid has threads") {
  const int side = gpus::installed() || virtual_gpus() ? 60 : 6000;  // Those run few threads.
  simulate(one_gpu_world(), [&](ProcessGroup& world) {
    const Tensor ones = Tensor::full({side * side}, 1.0).to(world.device());
    const Tensor sums = ones.to(DType::Float32);
    fold(std::array{sums, sums}, sums, ReduceOp::Sum);
    CHECK(std::ranges::count(sums.to_vector<float>(), 2.0F) == ones.numel());
    CHECK(global_norm(world, {ones}) == side);
  });
}

TEST_CASE("the integer Max and Min of order keys have the bits of the floats' fold") {
  if (virtual_gpus()) return;  // Only NCCL uses these kernels, on real CUDA.
  const Device gpu = one_gpu();
  const Tensor edges = tensor<double>({0.0, -0.0, NAN, -NAN, INFINITY, -INFINITY, 1e-7, -1e-7, 1});
  for (const DType dtype : kFloatDTypes) {
    // The inputs begin with all pairs of the edge cases, and their rows are not all aligned.
    const std::vector<Tensor> inputs = samples(2, dtype, {1001});
    for (int i = 0; i < 81; ++i) {
      inputs[0].slice(i, i + 1).copy_from(edges.slice(i / 9, i / 9 + 1).to(dtype));
      inputs[1].slice(i, i + 1).copy_from(edges.slice(i % 9, i % 9 + 1).to(dtype));
    }
    const DType key = detail::order_key_dtype(dtype);
    for (const ReduceOp op : {ReduceOp::Max, ReduceOp::Min}) {
      const Tensor floats = concatenated(inputs).reshape({2, 1001}).to(gpu);
      const std::vector<Tensor> rows = floats.unbind();
      const std::vector<Tensor> keys =
          (size_of(key) == size_of(dtype) ? Tensor::wrap(floats.data(), {2, 1001}, key, gpu)
                                          : Tensor::zeros({2, 1001}, key, gpu))
              .unbind();
      for (const int i : {0, 1}) detail::to_order_keys(rows[i], keys[i], op);
      fold(keys, keys[1], op);
      detail::from_order_keys(keys[1], rows[1], op);
      CHECK_MESSAGE(same_bits(rows[1].to(Device::cpu()), serial_fold(inputs, op)), op, " ", dtype);
    }
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

// Tests the exchange of tensors through DLPack: round trips without a copy, ownership, and the
// layouts and types that are refused.

#include <rankwise/dlpack.hpp>

#include "../../../tensor/src/dlpack_versioned.hpp"
#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("tensor");

/// Imitates another library that exports an int32 tensor holding the numbers 0 to 5.
struct Producer {
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  std::vector<int> storage{0, 1, 2, 3, 4, 5};
  int deletions = 0;
  DLManagedTensor managed{.dl_tensor = {.data = storage.data(),
                                        .device = {kDLCPU, 0},
                                        .ndim = static_cast<int>(shape.size()),
                                        .dtype = {kDLInt, 32, 1},
                                        .shape = shape.data(),
                                        .strides = strides.empty() ? nullptr : strides.data()},
                          .manager_ctx = this,
                          .deleter = [](DLManagedTensor* self) {
                            ++static_cast<Producer*>(self->manager_ctx)->deletions;
                          }};
};

TEST_CASE("every dtype goes out and comes back without a copy") {
  for (const DType dtype : all_dtypes()) {
    DLManagedTensor* lent = to_dlpack(sample(dtype, {2, 3}, 1));
    CHECK(lent->dl_tensor.strides[0] == 3);
    CHECK(lent->dl_tensor.strides[1] == 1);
    if (dtype == DType::Bool) CHECK(lent->dl_tensor.dtype.code == 6);
    if (dtype == DType::BFloat16) CHECK(lent->dl_tensor.dtype.code == kDLBfloat);
    if (dtype == DType::Float8E4M3) CHECK(lent->dl_tensor.dtype.code == 10);
    if (dtype == DType::Float8E5M2) CHECK(lent->dl_tensor.dtype.code == 12);
    const Tensor back = from_dlpack(lent);
    CHECK(back.data() == lent->dl_tensor.data);
    CHECK(same_bits(back, sample(dtype, {2, 3}, 1)));
  }
}

TEST_CASE("the producer's deleter runs once, after the last view") {
  Producer producer{.shape = {1, 4}, .strides = {99, 1}};
  producer.managed.dl_tensor.byte_offset = 8;
  {
    const Tensor row = from_dlpack(&producer.managed).unbind()[0];
    CHECK(row.to_vector<int>() == std::vector{2, 3, 4, 5});
    CHECK(producer.deletions == 0);
  }
  CHECK(producer.deletions == 1);
}

TEST_CASE("strided and transposed tensors are refused, and stay the caller's") {
  Producer strided{.shape = {3}, .strides = {2}};
  CHECK_FAILS(UsageError, "strides [2] is not contiguous", from_dlpack(&strided.managed));
  Producer transposed{.shape = {2, 2}, .strides = {1, 2}};
  CHECK_FAILS(UsageError, "not contiguous", from_dlpack(&transposed.managed));
  CHECK(strided.deletions + transposed.deletions == 0);
}

TEST_CASE("what DLPack or Rankwise cannot express is refused") {
  Producer producer{.shape = {2}};
  producer.managed.dl_tensor.dtype = {kDLUInt, 16, 1};
  CHECK_FAILS(UsageError, "16 bits", from_dlpack(&producer.managed));
  producer.managed.dl_tensor.ndim = -1;
  CHECK_FAILS(UsageError, "-1 dimensions", from_dlpack(&producer.managed));
  CHECK_FAILS(UsageError, "no writable memory",
              (void)to_dlpack(Tensor::wrap(std::span<const int>(producer.storage))));
}

TEST_CASE("the versioned form keeps the read-only flag, in both directions") {
  std::vector<int> storage{1, 2, 3};
  DLManagedTensorVersioned* constant =
      to_dlpack_versioned(Tensor::wrap(std::span<const int>(storage)));
  CHECK(constant->version.major == 1);
  CHECK(constant->flags == 1);
  const Tensor back = from_dlpack(constant);
  CHECK(back.data() == storage.data());
  CHECK(back.slice(1, 2).read_only());
  CHECK_FAILS(UsageError, "const memory", back.copy_from(Tensor::from<int>({4, 5, 6})));

  DLManagedTensorVersioned* writable = to_dlpack_versioned(Tensor::wrap(std::span(storage)));
  CHECK(writable->flags == 0);
  writable->flags = 2;  // The producer made a copy.
  writable->version.minor = 9;
  from_dlpack(writable).values<int>()[0] = 7;
  CHECK(storage[0] == 7);
}

TEST_CASE("another major version of DLPack is refused, and stays the caller's") {
  DLManagedTensorVersioned* newer = to_dlpack_versioned(Tensor::zeros({2}));
  newer->version = {2, 1};
  CHECK_FAILS(UsageError, "DLPack 2.1", from_dlpack(newer));
  newer->deleter(newer);
}

TEST_CASE("managed memory is on a GPU, and pinned memory is on the host") {
  Producer producer{.shape = {6}};
  producer.managed.dl_tensor.device = {kDLCUDAManaged, 1};
  CHECK(from_dlpack(&producer.managed).device() == Device::cuda(1));
  producer.managed.dl_tensor.device = {kDLCUDAHost, 0};
  CHECK(from_dlpack(&producer.managed).device() == Device::cpu());
  producer.managed.dl_tensor.device = {kDLOpenCL, 0};
  CHECK_FAILS(UsageError, "neither the host nor CUDA", from_dlpack(&producer.managed));
}

TEST_CASE("managed memory that names no GPU is on each rank's own") {
  Config config = world_of("sim", 3);
  config.device = "cuda";
  run(config, [](ProcessGroup& world) {
    Producer producer{.shape = {6}};
    producer.managed.dl_tensor.device = {kDLCUDAManaged, 0};
    CHECK(from_dlpack(&producer.managed).device() == world.device());
    producer.managed.dl_tensor.device = {kDLCUDA, 0};
    CHECK(from_dlpack(&producer.managed).device() == Device::cuda(0));
  });
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

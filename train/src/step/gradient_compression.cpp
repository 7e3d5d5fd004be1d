// Implements GradientCompression with conversions, and for float16 with two exact scalings.

#include "step/gradient_compression.hpp"

#include <fmt/format.h>

#include <bit>

#include "optimizers/scaling.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::train {

void require_gradient_dtype(std::optional<DType> dtype, bool tree_order) {
  if (!dtype) return;
  if (*dtype != DType::Float16 && *dtype != DType::BFloat16) {
    throw UsageError(fmt::format("gradient_dtype is {}, but must be float16, bfloat16 or empty",
                                 to_string(*dtype)));
  }
  if (tree_order) {
    throw UsageError(
        "gradient_dtype rounds each member's sum, so the bits would depend on the number of "
        "members, which tree_order rules out; set only one of the two");
  }
}

GradientCompression::GradientCompression(std::optional<DType> dtype, const ProcessGroup& group,
                                         std::int64_t terms, detail::CollectiveMemory memory)
    : dtype_(group.size() > 1 ? dtype : std::nullopt), pool_(std::move(memory)) {
  if (dtype_ == DType::Float16)
    divisor_ = static_cast<double>(std::bit_ceil(static_cast<std::uint64_t>(terms)));
}

BufferPool::Allocation GradientCompression::compress(const Tensor& sum, const CallSite& site) {
  if (!dtype_) return {sum};
  if (divisor_ != 1) scale_gradients({&sum, 1}, Tensor::full({}, 1 / divisor_), site);
  BufferPool::Allocation narrow = pool_.acquire(sum.shape(), *dtype_, sum.device(), site);
  convert(sum, narrow.tensor, site);
  narrow.tensor = narrow.tensor.named(sum.name());
  return narrow;
}

void GradientCompression::decompress(const Tensor& reduced, const Tensor& sum,
                                     const CallSite& site) const {
  if (!dtype_) return;
  convert(reduced, sum, site);
  if (divisor_ != 1) scale_gradients({&sum, 1}, Tensor::full({}, divisor_), site);
}

}  // namespace rankwise::train

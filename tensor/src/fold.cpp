#include <fmt/format.h>

#include <vector>

#include "float_mode.hpp"
#include "fold_kernel.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise {

void detail::fold_unchecked(std::span<const Tensor> inputs, const Tensor& out, ReduceOp op,
                            std::int64_t terms, InstructionSet set) {
  if (out.device() == Device::meta()) return;
  std::vector<const void*> arrays;
  arrays.reserve(inputs.size());
  for (const Tensor& input : inputs) arrays.push_back(input.data());

  const FoldKernel kernel = fold_kernel(out.dtype(), op, set);
  const DefaultFloatMode mode;
  kernel({.inputs = arrays,
          .out = out.data(),
          .count = static_cast<std::size_t>(out.numel()),
          .divisor = op == ReduceOp::Avg ? terms : 1});
}

void fold(std::span<const Tensor> inputs, const Tensor& out, ReduceOp op) {
  if (inputs.empty()) throw UsageError("fold needs at least one input");
  if (out.read_only()) throw UsageError("fold: out wraps const memory");
  if (!supports(op, out.dtype())) throw UsageError(detail::why_unsupported(op, out.dtype()));
  detail::require_no_cuda(out.device());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Tensor& input = inputs[i];
    if (input.shape() != out.shape() || input.dtype() != out.dtype() ||
        input.device() != out.device()) {
      throw UsageError(
          fmt::format("fold: input {} is {}, but out is {}", i, to_string(input), to_string(out)));
    }
    if (detail::overlap(input, out) && input.data() != out.data()) {
      throw UsageError(fmt::format("fold: out overlaps a part of input {}", i));
    }
  }
  detail::fold_unchecked(inputs, out, op, std::ssize(inputs));
}

}  // namespace rankwise

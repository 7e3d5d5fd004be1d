// Lets a GradientGuard hand its factor to the optimizers that hold a 16-bit gradient. Scaling such
// a gradient in place would round it again, and turn small values into zeros. The guard and an
// optimizer may share nothing but the gradient's memory, so the factor is looked up by address.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "rankwise/tensor.hpp"

namespace rankwise::detail {

/// Returns whether a guard leaves the scaling of this gradient to the optimizer.
inline bool is_scaled_by_optimizer(const Tensor& gradient) {
  return gradient.dtype() == DType::Float16 || gradient.dtype() == DType::BFloat16;
}

/// An optimizer owns one of these for each of its 16-bit gradients.
struct GradientFactor {
  /// The gradient, without its padding.
  Tensor gradient;
  /// A Float64 scalar. The optimizer's next step multiplies the gradient by it, and sets it to 1.
  Tensor factor;
  /// It is alive while the guard that sets the factor is.
  std::weak_ptr<const void> guard;
};

/// Each thread has a table of the optimizers that it has made. Any thread may call its functions.
class GradientFactorTable {
 public:
  static const std::shared_ptr<GradientFactorTable>& of_this_thread();

  /// The entry is listed for as long as it lives.
  void add(const std::shared_ptr<GradientFactor>& entry);
  /// Returns the entries for exactly this memory, from this table and the calling thread's.
  std::vector<std::shared_ptr<GradientFactor>> find(const Tensor& gradient) const;

 private:
  void find_here(const Tensor& gradient, std::vector<std::shared_ptr<GradientFactor>>& found) const;

  mutable std::mutex mutex_;
  std::multimap<const void*, std::weak_ptr<GradientFactor>> entries_;
  std::size_t prune_at_ = 1;
};

}  // namespace rankwise::detail

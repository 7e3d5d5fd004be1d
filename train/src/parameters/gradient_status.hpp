// Passes facts about a gradient from a step to the optimizers and the gradient guard, and from the
// guard to the optimizers. A program may give each a list of Parameters of its own making, so they
// may share nothing but the tensors' memory. The facts are therefore looked up by address.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "rankwise/call_site.hpp"
#include "rankwise/train/parameter.hpp"

namespace rankwise::detail {

/// The gradient of a tied weight, as the step has left it.
struct TiedGradient {
  /// The number of pipeline stages over which the step has summed it.
  int stages = 1;
  /// A copy of its values.
  Tensor copy;
  /// The number of elements in those of the rank's calls since then that could have carried it.
  std::atomic<std::int64_t> exchanged = 0;
};

/// What the last step has found out about a gradient.
struct GradientStatus {
  /// Whether the gradient waits for an enclosing step to count the samples.
  bool unfinished = false;
  std::weak_ptr<const TiedGradient> tied;
  /// If only the GPU knows whether the step used the parameter, its count of uses there.
  Tensor uses;
};

/// Returns whether a guard leaves the scaling of this gradient to the optimizer. Scaling a 16-bit
/// gradient in place would round it again, and turn small values into zeros.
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

/// An optimizer has no group by which it could find its rank, so each thread has a table. An object
/// keeps the table of the thread that made it. Any thread may call these functions, which then use
/// that thread's own table as well.
class GradientStatusTable {
 public:
  static const std::shared_ptr<GradientStatusTable>& of_this_thread();

  /// Records the status, and the flag `used`, for the memory of the parameter's gradient. The
  /// record lasts until the next one for that memory, or until the last copy of the flag is
  /// destroyed.
  void set(const train::Parameter& parameter, const GradientStatus& status);

  /// Throws a UsageError if the gradient is unfinished, or if the program has summed it over the
  /// stages a second time. `what` is the function that was called at `site`.
  void require_final(const Tensor& gradient, std::string_view what, const CallSite& site) const;

  /// Returns false if the host knows that an optimizer must skip the parameter. Throws a UsageError
  /// if its gradient covers the memory of both used and unused parameters, or if it has no single
  /// use_count().
  bool is_used(const train::Parameter& parameter, std::string_view what,
               const CallSite& site) const;
  /// After a queued step, returns an Int64 scalar on the gradient's GPU, which is 0 if an optimizer
  /// must skip the parameter. Returns an empty tensor if is_used() has the whole answer.
  Tensor use_count(const Tensor& gradient) const;

  /// Lists an optimizer's factor in this table, for as long as the factor lives.
  void add_factor(const std::shared_ptr<GradientFactor>& factor);
  /// Returns the factors of the optimizers that hold exactly this memory as a gradient.
  std::vector<std::shared_ptr<GradientFactor>> factors_of(const Tensor& gradient) const;

 private:
  struct Entry {
    std::uintptr_t begin;
    std::uintptr_t end;
    std::weak_ptr<bool> used;
    GradientStatus status;
    std::string name;
  };

  void set_here(const train::Parameter& parameter, const GradientStatus& status);
  /// These two return the live entries that overlap the gradient, cut to its range.
  std::vector<Entry> find(const Tensor& gradient) const;
  std::vector<Entry> find_here(const Tensor& gradient) const;

  mutable std::mutex mutex_;
  // The key is the end of the entry's range, and no two ranges overlap. CUDA gives the host and all
  // GPUs one address space.
  std::map<std::uintptr_t, Entry> entries_;
  std::size_t prune_at_ = 1;
  std::multimap<const void*, std::weak_ptr<GradientFactor>> factors_;  // By the gradient's address.
  std::size_t prune_factors_at_ = 1;
};

}  // namespace rankwise::detail

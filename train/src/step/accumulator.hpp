// Gradient accumulation over the micro-batches of one member. DataParallel and ShardedUnit use it
// before or after they reduce the gradients over the members.
#pragma once

#include <vector>

#include "rankwise/tensor.hpp"

namespace rankwise::train {

/// Sums one gradient over a member's micro-batches, either from left to right or in the tree order
/// of fold().
class Accumulator {
 public:
  /// Prepares to add `terms` tensors into `sum` in each step.
  Accumulator(Tensor sum, int terms, bool tree_order, const CallSite& site);

  /// Adds term number `index`. The terms must come in order, and term 0 starts a new sum. sum()
  /// holds the result after the last term. The terms have the sum's dtype, but a single one may
  /// have another, or be sum() itself.
  void add(const Tensor& term, int index, const CallSite& site) const;
  const Tensor& sum() const { return sum_; }
  /// Returns the size of the accumulator's own buffers, without the sum.
  std::size_t bytes() const { return subtrees_.size() * sum_.bytes(); }

 private:
  Tensor sum_;
  int terms_;
  bool tree_order_;
  std::vector<Tensor> subtrees_;  // Entry k holds a sum of 2^k terms that waits for its sibling.
};

}  // namespace rankwise::train

// Implements Accumulator. In tree order, it keeps one partial sum for each level of the tree.

#include "step/accumulator.hpp"

#include <array>
#include <bit>

#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::train {

Accumulator::Accumulator(Tensor sum, int terms, bool tree_order, const CallSite& site)
    : sum_(std::move(sum)), terms_(terms), tree_order_(tree_order) {
  for (std::int64_t size = 1; tree_order && size < terms; size *= 2) {
    subtrees_.push_back(detail::zeros_like(sum_, site));
  }
}

void Accumulator::add(const Tensor& term, int index, const CallSite& site) const {
  if (terms_ == 1) {
    if (!detail::same_memory(term, sum_)) convert(term, sum_, site);
    return;
  }
  Tensor right = term;
  if (!tree_order_) {
    return index == 0 ? sum_.copy_from(right, site)
                      : fold(std::array{sum_, right}, sum_, ReduceOp::Sum, site);
  }
  // This works like a binary counter. The set bits of `index` are the subtrees that wait for a
  // sibling. The new term joins those that a carry would clear, and the last term joins them all.
  const auto waiting = static_cast<unsigned>(index);
  const bool last = index == terms_ - 1;
  const int levels = last ? static_cast<int>(std::bit_width(waiting)) : std::countr_one(waiting);
  const Tensor& destination = last ? sum_ : subtrees_[levels];
  for (int level = 0; level < levels; ++level) {
    if ((waiting >> level & 1U) == 0) continue;
    fold(std::array{subtrees_[level], right}, destination, ReduceOp::Sum, site);
    right = destination;
  }
  destination.copy_from(right, site);
}

}  // namespace rankwise::train

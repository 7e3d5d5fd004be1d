// Implements GradientFactorTable.

#include "optimizers/gradient_factors.hpp"

#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::detail {

const std::shared_ptr<GradientFactorTable>& GradientFactorTable::of_this_thread() {
  thread_local const auto table = std::make_shared<GradientFactorTable>();
  return table;
}

void GradientFactorTable::add(const std::shared_ptr<GradientFactor>& entry) {
  const std::scoped_lock lock(mutex_);
  entries_.emplace(entry->gradient.data(), entry);
  if (entries_.size() < prune_at_) return;
  std::erase_if(entries_, [](const auto& other) { return other.second.expired(); });
  prune_at_ = 2 * entries_.size() + 1;
}

std::vector<std::shared_ptr<GradientFactor>> GradientFactorTable::find(
    const Tensor& gradient) const {
  std::vector<std::shared_ptr<GradientFactor>> found;
  find_here(gradient, found);
  if (of_this_thread().get() != this) of_this_thread()->find_here(gradient, found);
  return found;
}

void GradientFactorTable::find_here(const Tensor& gradient,
                                    std::vector<std::shared_ptr<GradientFactor>>& found) const {
  const std::scoped_lock lock(mutex_);
  const auto [begin, end] = entries_.equal_range(gradient.data());
  for (auto listed = begin; listed != end; ++listed) {
    const std::shared_ptr<GradientFactor> entry = listed->second.lock();
    if (entry && same_memory(entry->gradient, gradient)) found.push_back(entry);
  }
}

}  // namespace rankwise::detail

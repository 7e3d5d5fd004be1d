#pragma once

// Collectives that give one number, with the same bits on every member and every backend. A `name`
// is compared as a tensor's is, so that a loss cannot meet an accuracy.

#include <initializer_list>
#include <source_location>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>

#include "rankwise/process_group.hpp"

namespace rankwise {

namespace detail {
void reduce_scalar(const ProcessGroup& group, const Tensor& value, ReduceOp op,
                   std::string_view name, const CallSite& site);

template <class T>
T reduced(const ProcessGroup& group, T value, ReduceOp op, std::string_view name,
          const CallSite& site) {
  reduce_scalar(group, Tensor::wrap(&value, {}, dtype_of<T>(), Device::cpu()), op, name, site);
  return value;
}
}  // namespace detail

/// The sum of the members' numbers, in the type that `+` would give: bools are counted.
template <class T>
[[nodiscard]] auto sum_across(const ProcessGroup& group, T value,
                              std::string_view name = "sum_across",
                              CallSite site = std::source_location::current()) {
  return detail::reduced<decltype(value + value)>(group, value, ReduceOp::Sum, name, site);
}

/// Their mean, in which each member counts once. That of integers is a double.
template <class T>
[[nodiscard]] auto mean_across(const ProcessGroup& group, T value,
                               std::string_view name = "mean_across",
                               CallSite site = std::source_location::current()) {
  using Mean = std::conditional_t<std::is_integral_v<T>, double, T>;
  return detail::reduced(group, static_cast<Mean>(value), ReduceOp::Avg, name, site);
}

/// The largest, or NaN if any is.
template <class T>
[[nodiscard]] T max_across(const ProcessGroup& group, T value, std::string_view name = "max_across",
                           CallSite site = std::source_location::current()) {
  return detail::reduced(group, value, ReduceOp::Max, name, site);
}

/// The L2 norm of all elements of all members' `shards`, which are floats on any devices. Pass each
/// element on one member only; a member may have none.
///
/// The bits do not depend on how the elements are ordered or shared out, and no square overflows or
/// underflows. It is NaN if any element is, else infinite if any is. Meta tensors count as zeros.
[[nodiscard]] double global_norm(const ProcessGroup& group, std::span<const Tensor> shards,
                                 CallSite site = std::source_location::current());
[[nodiscard]] inline double global_norm(const ProcessGroup& group,
                                        std::initializer_list<Tensor> shards,
                                        CallSite site = std::source_location::current()) {
  return global_norm(group, std::span(shards), std::move(site));
}
[[nodiscard]] inline double global_norm(const ProcessGroup& group, const Tensor& shard,
                                        CallSite site = std::source_location::current()) {
  return global_norm(group, std::span(&shard, 1), std::move(site));
}

}  // namespace rankwise

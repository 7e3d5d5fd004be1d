// Implements the checks of a user's parameters: their names, parts, dtypes and memory.

#include "parameters/trainable.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <set>

#include "parameters/parts.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"

namespace rankwise::train {
namespace {

[[noreturn]] void refuse(const Parameter& parameter, std::string_view reason) {
  throw UsageError(fmt::format("parameter {}: {}", detail::quote(parameter.name), reason));
}

/// Refuses parameters that share memory. Tied weights that are listed twice would be reduced and
/// updated twice.
void require_no_overlap(const Parameters& parameters) {
  std::vector<std::pair<const Tensor*, const Parameter*>> tensors;
  for (const Parameter& parameter : parameters) {
    if (parameter.value.numel() == 0) continue;
    tensors.emplace_back(&parameter.value, &parameter);
    if (!is_frozen(parameter)) tensors.emplace_back(&parameter.gradient, &parameter);
  }
  std::ranges::stable_sort(tensors, std::less(),
                           [](const auto& entry) { return entry.first->data(); });
  for (std::size_t i = 1; i < tensors.size(); ++i) {
    if (detail::overlap(*tensors[i - 1].first, *tensors[i].first)) {
      refuse(*tensors[i].second, fmt::format("it shares memory with {}; list tied weights once",
                                             detail::quote(tensors[i - 1].second->name)));
    }
  }
}

}  // namespace

bool is_frozen(const Parameter& parameter) {
  return parameter.gradient.shape() == Shape{0} && parameter.value.shape() != Shape{0};
}

Parameters trainable(const Parameters& parameters) {
  Parameters result;
  std::set<std::string_view> names;
  std::set<const bool*> flags;
  for (const Parameter& parameter : parameters) {
    const auto& [name, value, gradient, part, used, working_value] = parameter;
    if (!names.insert(name).second) refuse(parameter, "the name stands twice");
    if (const std::string reason = why_invalid(piece_of(value, part)); !reason.empty())
      refuse(parameter, reason);
    if (is_frozen(parameter)) continue;
    if (!used) refuse(parameter, "its flag `used` is null");
    if (!flags.insert(used.get()).second)
      refuse(parameter, "it shares its flag `used` with another; do not make it from a copy");
    if (gradient.shape() != value.shape() || gradient.dtype() != value.dtype() ||
        gradient.device() != value.device()) {
      refuse(parameter, fmt::format("its value is {}, but its gradient is {}", to_string(value),
                                    to_string(gradient)));
    }
    if (!detail::is_float(value.dtype())) refuse(parameter, "only floats have gradients");
    if (value.read_only() || gradient.read_only()) refuse(parameter, "it wraps const memory");
    result.push_back(parameter);
  }
  require_no_overlap(parameters);
  return result;
}

Parameters steppable(const Parameters& parameters) {
  Parameters result = trainable(parameters);
  for (const Parameter& parameter : result) {
    const DType dtype = parameter.value.dtype();
    if (detail::accumulator_of(dtype) == dtype) continue;
    refuse(parameter, fmt::format("it is {}, but only float32 and float64 are stepped; "
                                  "ShardedDataParallel keeps float32 masters",
                                  to_string(dtype)));
  }
  return result;
}

std::string position_text(const Part& part) {
  std::string text;
  if (std::ranges::any_of(part.corner, [](std::int64_t index) { return index != 0; }))
    text = " at " + to_string(part.corner);
  if (part.first != 0) text += fmt::format(" from {}", part.first);
  return text;
}

}  // namespace rankwise::train

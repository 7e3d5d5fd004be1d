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
    if (has_working_value(parameter)) tensors.emplace_back(&parameter.working_value, &parameter);
  }
  std::ranges::stable_sort(tensors, std::less(),
                           [](const auto& entry) { return entry.first->data(); });
  for (std::size_t i = 1; i < tensors.size(); ++i) {
    const auto [before, other] = tensors[i - 1];
    const auto [tensor, parameter] = tensors[i];
    if (!detail::overlap(*before, *tensor)) continue;
    if (other == parameter && has_working_value(*parameter))
      refuse(*parameter, "its value, gradient and working_value must not share memory");
    refuse(*parameter, fmt::format("it shares memory with {}; list tied weights once",
                                   detail::quote(other->name)));
  }
}

void check_working_value(const Parameter& parameter) {
  const Tensor& value = parameter.value;
  const Tensor& working = parameter.working_value;
  const auto require = [&](bool holds, std::string_view rule) {
    if (holds) return;
    refuse(parameter, fmt::format("its value is {} and its working_value is {}, but {}",
                                  to_string(value), to_string(working), rule));
  };
  require(value.dtype() == DType::Float32 &&
              (working.dtype() == DType::Float16 || working.dtype() == DType::BFloat16),
          "the first must be float32, and the second float16 or bfloat16");
  require(working.shape() == value.shape() && working.device() == value.device(),
          "they need one shape and device");
}

void check_gradient(const Parameter& parameter) {
  const Tensor& value = parameter.value;
  const Tensor& gradient = parameter.gradient;
  const bool has_master = has_working_value(parameter);
  const DType other_dtype = has_master ? parameter.working_value.dtype() : value.dtype();
  if (gradient.shape() == value.shape() && gradient.device() == value.device() &&
      (gradient.dtype() == value.dtype() || gradient.dtype() == other_dtype))
    return;
  std::string reason = fmt::format("its value is {}", to_string(value));
  if (has_master) reason += fmt::format(" and its working_value is {}", to_string(other_dtype));
  reason += fmt::format(", but its gradient is {}", to_string(gradient));
  if (!has_master && value.dtype() == DType::Float32 &&
      detail::accumulator_of(gradient.dtype()) != gradient.dtype())
    reason += "\nhint: a 16-bit gradient needs the 16-bit weights as the working_value";
  refuse(parameter, reason);
}

}  // namespace

bool is_frozen(const Parameter& parameter) {
  return parameter.gradient.shape() == Shape{0} && parameter.value.shape() != Shape{0};
}

bool has_working_value(const Parameter& parameter) {
  const Tensor& working = parameter.working_value;
  return working.shape() != Shape{0} || working.dtype() != DType::Float32;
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
    if (has_working_value(parameter)) check_working_value(parameter);
    if (is_frozen(parameter)) continue;
    if (!used) refuse(parameter, "its flag `used` is null");
    if (!flags.insert(used.get()).second)
      refuse(parameter, "it shares its flag `used` with another; do not make it from a copy");
    check_gradient(parameter);
    if (detail::is_float8(value.dtype()))
      refuse(parameter, "8-bit floats cannot be trained; leave its gradient empty to freeze it");
    if (!detail::is_float(value.dtype())) refuse(parameter, "only floats have gradients");
    if (value.read_only() || gradient.read_only() || working_value.read_only())
      refuse(parameter, "it wraps const memory");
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
    refuse(
        parameter,
        fmt::format("it is {}, but only float32 and float64 are stepped\n"
                    "hint: set DataParallelOptions::master_weights, or use ShardedDataParallel, "
                    "and pass on their parameters(); or make the value a float32 copy, and these "
                    "weights its working_value",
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

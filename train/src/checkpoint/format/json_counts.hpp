// Takes counts and shapes out of JSON that may be damaged. The readers of manifests and of
// safetensors headers use it. Each function throws a UsageError or an exception of nlohmann::json.
#pragma once

#include <cstdint>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "rankwise/errors.hpp"
#include "rankwise/shape.hpp"

namespace rankwise::train {

/// Returns a whole number that is not negative, and fits into an Integer.
template <class Integer = std::int64_t>
Integer count_in(const nlohmann::json& json) {
  if (!json.is_number_unsigned() ||
      std::cmp_greater(json.get<std::uint64_t>(), std::numeric_limits<Integer>::max())) {
    throw UsageError("a number in it is no count");
  }
  return json.get<Integer>();
}

/// Returns a list of such numbers.
inline Shape shape_in(const nlohmann::json& json) {
  std::vector<std::int64_t> extents;
  for (const nlohmann::json& extent : json.get_ref<const nlohmann::json::array_t&>())
    extents.push_back(count_in(extent));
  return extents;
}

}  // namespace rankwise::train

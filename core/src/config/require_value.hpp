// Builds the standard error for a setting whose value is not allowed. Code in core that validates a
// setting may use it.
#pragma once

#include <fmt/format.h>

#include <string_view>

#include "rankwise/detail/text.hpp"
#include "rankwise/errors.hpp"

namespace rankwise::detail {

/// Unless `holds` is true, throws a ConfigError of the form `"key" is value, but must be expected`.
template <class Value>
void require_value(bool holds, std::string_view key, const Value& value,
                   std::string_view expected) {
  if (!holds) {
    throw ConfigError(fmt::format("{} is {}, but must be {}", quote(key), value, expected));
  }
}

/// Does the same for a number, which must be from `min` to `max`. A NaN is not.
template <class Number>
void require_range(std::string_view key, Number value, Number min, Number max) {
  require_value(value >= min && value <= max, key, value, fmt::format("from {} to {}", min, max));
}

}  // namespace rankwise::detail

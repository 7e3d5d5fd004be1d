// Looks at a host tensor's elements, for checks and their messages.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "element.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "visit.hpp"

namespace rankwise::detail {

std::uint64_t fingerprint(const Tensor& tensor) {
  if (tensor.data() == nullptr || tensor.numel() == 0) return 0;
  return std::hash<std::string_view>()({static_cast<const char*>(tensor.data()), tensor.bytes()});
}

std::optional<std::int64_t> first_non_finite(const Tensor& tensor) {
  if (!is_float(tensor.dtype()) || tensor.data() == nullptr) return std::nullopt;
  const std::int64_t index = visit(tensor.dtype(), [&]<class T>(std::type_identity<T>) {
    const T* values = static_cast<const T*>(tensor.data());
    return std::find_if(values, values + tensor.numel(),
                        [](T value) { return !std::isfinite(widen(value)); }) -
           values;
  });
  return index < tensor.numel() ? std::optional(index) : std::nullopt;
}

std::string element_text(const Tensor& tensor, std::int64_t index) {
  return visit(tensor.dtype(), [&]<class T>(std::type_identity<T>) {
    const auto value = widen(static_cast<const T*>(tensor.data())[index]);
    return std::isnan(value) ? std::string("NaN") : fmt::format("{}", value);
  });
}

}  // namespace rankwise::detail

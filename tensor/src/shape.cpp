#include "rankwise/shape.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <ostream>

#include "rankwise/errors.hpp"

namespace rankwise {

std::int64_t Shape::operator[](std::size_t dimension) const {
  if (dimension >= size()) {
    throw UsageError(fmt::format("shape {} has no dimension {}", to_string(*this), dimension));
  }
  return extents_[dimension];
}

Shape Shape::row() const {
  if (extents_.empty()) throw UsageError("a scalar has no rows");
  return std::vector<std::int64_t>(begin() + 1, end());
}

Shape Shape::stacked(std::int64_t count) const {
  std::vector<std::int64_t> extents(size() + 1, count);
  std::copy(begin(), end(), extents.begin() + 1);
  return extents;
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  return stream << to_string(shape);
}

}  // namespace rankwise

#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <utility>
#include <vector>

namespace rankwise {

/// A tensor's extents, outermost first: `{2, 3}`. `{}` is a scalar.
class Shape {
 public:
  static constexpr std::size_t kMaxDimensions = 64;

  Shape() = default;
  template <std::integral... Extent>
  Shape(Extent... extents) : extents_{static_cast<std::int64_t>(extents)...} {}
  Shape(std::vector<std::int64_t> extents) : extents_(std::move(extents)) {}

  std::size_t size() const { return extents_.size(); }
  /// Throws a UsageError past the last dimension.
  std::int64_t operator[](std::size_t dimension) const;
  auto begin() const { return extents_.begin(); }
  auto end() const { return extents_.end(); }

  /// The shape of one row: all but the first extent.
  Shape row() const;
  /// The shape of `count` rows that each have this shape.
  Shape stacked(std::int64_t count) const;

  bool operator==(const Shape&) const = default;

 private:
  std::vector<std::int64_t> extents_;
};

/// "[2, 3]"
std::string to_string(const Shape& shape);
std::ostream& operator<<(std::ostream& stream, const Shape& shape);

}  // namespace rankwise

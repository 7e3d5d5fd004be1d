#pragma once

#include <array>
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
  /// More are a UsageError.
  static constexpr std::size_t kMaxDimensions = 64;

  Shape() = default;
  template <std::integral... Extent>
  Shape(Extent... extents) {
    (append(static_cast<std::int64_t>(extents)), ...);
  }
  Shape(const std::vector<std::int64_t>& extents);

  /// The number of dimensions.
  std::size_t size() const { return many_.empty() ? few_size_ : many_.size(); }
  /// Throws a UsageError past the last dimension.
  std::int64_t operator[](std::size_t dimension) const;
  /// The extents, for a range-based for.
  const std::int64_t* begin() const { return many_.empty() ? few_.data() : many_.data(); }
  const std::int64_t* end() const { return begin() + size(); }

  /// The shape of one row: all but the first extent.
  Shape row() const;
  /// The shape of `count` rows that each have this shape.
  Shape stacked(std::int64_t count) const;

  bool operator==(const Shape&) const = default;

 private:
  void append(std::int64_t extent);

  // Tensors are copied on every call, which for most shapes so allocates nothing.
  std::array<std::int64_t, 3> few_{};
  std::size_t few_size_ = 0;
  std::vector<std::int64_t> many_;  // All of them, if they do not fit there.
};

/// "[2, 3]"
std::string to_string(const Shape& shape);
std::ostream& operator<<(std::ostream& stream, const Shape& shape);

}  // namespace rankwise

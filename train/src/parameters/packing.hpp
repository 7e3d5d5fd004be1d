// Serializes numbers, names and pieces for the messages that the code in train/ sends between the
// members of a group. No checkpoint holds these bytes, so their layout may change freely.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "parameters/parts.hpp"
#include "rankwise/errors.hpp"

namespace rankwise::train {

/// Appends values to `bytes`.
struct Packer {
  Packer& number(std::int64_t value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }
  Packer& text(std::string_view value) {
    number(std::ssize(value)).bytes += value;
    return *this;
  }
  Packer& shape(const Shape& value) {
    number(std::ssize(value));
    for (const std::int64_t extent : value) number(extent);
    return *this;
  }
  Packer& piece(const Piece& value) {
    const Part& part = value.part;
    shape(part.whole).shape(part.corner).shape(part.block);
    return number(part.first).shape(part.stored_shape).number(value.count);
  }

  std::string bytes;
};

/// Removes from the front of `bytes` the values that a Packer wrote, in the same order.
struct Unpacker {
  std::int64_t number() {
    std::int64_t value = 0;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  std::string text() { return std::string(take(number())); }
  Shape shape() {
    std::vector<std::int64_t> extents(number());
    for (std::int64_t& extent : extents) extent = number();
    return extents;
  }
  Piece piece() { return {{shape(), shape(), shape(), number(), shape()}, number()}; }

  std::string_view take(std::size_t count) {
    if (count > bytes.size()) throw UsageError("the members run different releases of Rankwise");
    const std::string_view taken = bytes.substr(0, count);
    bytes.remove_prefix(count);
    return taken;
  }

  std::string_view bytes;
};

}  // namespace rankwise::train

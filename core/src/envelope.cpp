// A Signature as bytes: its fields in order, each number as 8 little-endian bytes, and each text or
// shape as its length and then its contents.

#include <array>
#include <bit>
#include <cstring>
#include <tuple>

#include "rankwise/detail/diagnosis.hpp"
#include "rankwise/detail/signature.hpp"
#include "rankwise/primitive.hpp"

namespace rankwise {
namespace {

static_assert(std::endian::native == std::endian::little, "Rankwise needs a little-endian host");

template <class Archive>
void each_field(detail::Signature& s, Archive&& archive) {
  std::apply([&](auto&... field) { (archive.pass(field), ...); },
             std::tie(s.kind, s.uneven, s.meta, s.number, s.batch_size, s.op, s.peer, s.dtype,
                      s.shape, s.rows, s.name, s.rank, s.group, s.file, s.line));
}

struct Writer {
  std::string& bytes;

  template <class Number>
  void pass(const Number& number) {
    bytes.append(std::bit_cast<std::array<char, 8>>(static_cast<std::int64_t>(number)).data(), 8);
  }
  void pass(const std::string& text) {
    pass(text.size());
    bytes += text;
  }
  void pass(const Shape& shape) {
    pass(shape.size());
    for (const std::int64_t extent : shape) pass(extent);
  }
};

struct Reader {
  std::string_view& bytes;

  static void require(bool holds) {
    if (!holds) throw BackendError("received a malformed envelope");
  }
  std::string_view take(std::size_t count) {
    require(count <= bytes.size());
    const std::string_view front = bytes.substr(0, count);
    bytes.remove_prefix(count);
    return front;
  }
  std::int64_t number() {
    std::int64_t value = 0;
    std::memcpy(&value, take(8).data(), 8);
    return value;
  }

  template <class Number>
  void pass(Number& field) {
    field = static_cast<Number>(number());
  }
  void pass(std::string& text) { text = take(number()); }
  void pass(Shape& shape) {
    const auto dimensions = static_cast<std::size_t>(number());
    require(dimensions <= Shape::kMaxDimensions);
    std::vector<std::int64_t> extents(dimensions);
    for (std::int64_t& extent : extents) extent = number();
    shape = std::move(extents);
  }
};

}  // namespace

std::string envelope(const Operation& send) {
  detail::Signature signature = detail::signature_of(send);
  std::string bytes;
  bytes.reserve(256);
  each_field(signature, Writer{bytes});
  return bytes;
}

detail::Signature detail::open_envelope(std::string_view envelope) {
  Signature signature;
  each_field(signature, Reader{envelope});
  Reader::require(envelope.empty() && signature.kind >= CallKind::Send &&
                  signature.kind <= CallKind::Split);
  return signature;
}

void check_envelope(std::string_view sent, const Operation& recv) {
  const std::array calls{detail::open_envelope(sent), detail::signature_of(recv)};
  if (detail::difference(calls[0], calls[1])) throw detail::mismatch_error(calls);
}

}  // namespace rankwise

// This header defines the wire format of the data connections. Link builds and interprets
// frames, and a Transport moves their bytes. A change here also needs a new protocol version
// in handshake/handshake.cpp.

#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>

namespace rankwise::tcp {

/// The values travel on the wire, so they must not change.
enum class FrameKind : std::uint32_t {
  Eager = 0,    ///< Carries a send's envelope and its data.
  Offer = 1,    ///< Carries only a send's envelope, and asks to send the data.
  Accept = 2,   ///< Says that the receive for an offer is posted.
  Data = 3,     ///< Carries the data of an accepted offer.
  Goodbye = 4,  ///< Says that the rank has finished, and will post no more sends or receives.
};

/// The first 64 bytes of every frame, in little-endian order. The envelope, which holds the send's
/// encoded arguments, follows the header. The data comes last.
struct Header {
  FrameKind kind = FrameKind::Goodbye;
  std::uint32_t envelope_bytes = 0;
  std::uint64_t channel = 0;
  /// The size of the send's data, whether or not this frame carries it.
  std::uint64_t bytes = 0;
  /// The number that ties an Offer to its Accept and its Data.
  std::uint64_t offer = 0;
  /// The credit that this frame returns: the bytes of Eager frames that its sender has consumed
  /// since its previous frame.
  std::uint64_t credit = 0;
  std::array<std::uint64_t, 3> reserved{};
};
static_assert(sizeof(Header) == 64);

/// Copies `bytes` to `place`, and returns the end of the copy. In libstdc++ 12, std::ranges::copy
/// would copy byte by byte.
inline std::byte* copy_bytes(std::span<const std::byte> bytes, std::byte* place) {
  return std::copy(bytes.data(), bytes.data() + bytes.size(), place);
}

/// A frame that is queued for writing.
struct Frame {
  Header header;
  std::string_view envelope;
  std::span<std::byte> data;  ///< Points into the send's tensor, or is empty.

  /// Copies the header and the envelope to `place`, and returns their end.
  std::byte* copy_head(std::byte* place) const {
    std::memcpy(place, &header, sizeof(Header));
    return copy_bytes(std::as_bytes(std::span(envelope)), place + sizeof(Header));
  }
};

}  // namespace rankwise::tcp

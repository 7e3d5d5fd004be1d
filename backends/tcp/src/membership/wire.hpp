// This header defines how the membership protocol looks on a socket: its messages as JSON, and the
// text of a process's address. Any thread may call these functions.

#pragma once

#include <cstdint>
#include <string>

#include "rankwise/detail/membership/messages.hpp"
#include "socket/message.hpp"

namespace rankwise::tcp {

/// The parts of a detail::Peer::address.
struct MemberAddress {
  std::string host;              ///< An IP address, or the name of the rendezvous's host.
  std::uint16_t port = 0;        ///< It takes the messages of the protocol.
  std::uint16_t world_port = 0;  ///< A world whose rank 0 is this process meets there.
  int process = -1;              ///< The number that `rankwise run` has given it, if any.
  std::string token;             ///< It tells the process from a later one with the same port.

  std::string text() const;
  /// Reverses text(). A malformed text gives an empty host.
  static MemberAddress parse(const std::string& text);
};

Json encode_membership(const detail::MembershipMessage& message);
/// Throws a JSON exception if the message is malformed.
detail::MembershipMessage decode_membership(const Json& json);

}  // namespace rankwise::tcp

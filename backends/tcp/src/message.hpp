#pragma once

// The rendezvous and the control connections speak in messages: a JSON object behind its length,
// which is 4 bytes, little-endian. They are few and small, and so favour plainness over speed.

#include <cstddef>
#include <functional>
#include <nlohmann/json.hpp>

#include "asio.hpp"

namespace rankwise::tcp {

using Json = nlohmann::json;

/// For a message from a rank, and for one from a connection that has yet to prove that it is one.
constexpr std::size_t kMaxMessageBytes = std::size_t{4} << 20;
constexpr std::size_t kMaxGreetingBytes = 1024;

/// Blocks only if the peer has left megabytes unread. A failure shows when the socket is next read.
void write_message(Socket& socket, const Json& message);

/// Reads one message, and not a byte more. One that is too long or no JSON object is an error.
/// `socket` must stay in its place until `done` is called.
void read_message(Socket& socket, std::size_t limit,
                  std::function<void(const ErrorCode&, const Json&)> done);

}  // namespace rankwise::tcp

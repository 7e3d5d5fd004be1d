// This header defines the messages of the bootstrap and of the control connections. A message is a
// 4-byte little-endian length followed by a JSON object. Messages are few and small, so the format
// favours simplicity over speed. Data connections carry frames instead (data/frame.hpp).

#pragma once

#include <cstddef>
#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "socket/asio.hpp"

namespace rankwise::tcp {

using Json = nlohmann::json;

/// Returns the message's bytes, including the length.
std::string encode_message(const Json& message);
/// Parses a message's text. Returns nothing unless it is a JSON object of modest depth whose
/// numbers are all integers.
std::optional<Json> parse_message(std::string_view text);

/// Writes one message. It blocks only if the peer has left megabytes unread. A failure is not
/// reported here, but shows when the socket is next read.
void write_message(Socket& socket, const Json& message);

/// Reads exactly one message asynchronously, and passes it to `done`. A message that is longer than
/// 4 MiB, or that parse_message() refuses, is an error. `socket` must not be moved or destroyed
/// until `done` is called.
void read_message(Socket& socket, std::function<void(const ErrorCode&, const Json&)> done);

}  // namespace rankwise::tcp

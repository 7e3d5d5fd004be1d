// This file implements message.hpp. It checks a message's length before it allocates the buffer.

#include "socket/message.hpp"

#include <boost/asio/read.hpp>
#include <cstdint>
#include <memory>
#include <string>

#include "socket/sockets.hpp"

namespace rankwise::tcp {

std::string encode_message(const Json& message) {
  // An exception's text need not be valid UTF-8, so invalid bytes are replaced.
  const std::string text = message.dump(-1, ' ', false, Json::error_handler_t::replace);
  const auto length = static_cast<std::uint32_t>(text.size());
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text;
}

std::optional<Json> parse_message(std::string_view text) {
  constexpr int kMaxDepth = 8;
  bool valid = true;
  const auto keep = [&](int depth, Json::parse_event_t, const Json& value) {
    // Floats are refused because the JSON library would cast one to any integer type that is asked
    // for, however large the value is.
    return valid = valid && depth <= kMaxDepth && !value.is_number_float();
  };
  Json message = Json::parse(text, keep, /*allow_exceptions=*/false);
  return valid && message.is_object() ? std::optional(std::move(message)) : std::nullopt;
}

void write_message(Socket& socket, const Json& message) {
  write_bytes(socket, encode_message(message));
}

void read_message(Socket& socket, std::function<void(const ErrorCode&, const Json&)> done) {
  constexpr std::size_t kMaxMessageBytes = std::size_t{4} << 20;
  struct ReadState {
    std::function<void(const ErrorCode&, const Json&)> done;
    std::uint32_t length = 0;
    std::string text;
  };
  const auto state = std::make_shared<ReadState>(ReadState{.done = std::move(done)});

  const auto on_text = [state](const ErrorCode& error, std::size_t) {
    if (error) return state->done(error, {});
    const std::optional<Json> message = parse_message(state->text);
    if (!message) return state->done(make_error_code(boost::system::errc::bad_message), {});
    state->done({}, *message);
  };
  asio::async_read(socket, asio::buffer(&state->length, sizeof(state->length)),
                   [&socket, state, on_text](const ErrorCode& error, std::size_t) {
                     if (error) return state->done(error, {});
                     if (state->length > kMaxMessageBytes)
                       return state->done(asio::error::message_size, {});
                     state->text.resize(state->length);
                     asio::async_read(socket, asio::buffer(state->text), on_text);
                   });
}

}  // namespace rankwise::tcp

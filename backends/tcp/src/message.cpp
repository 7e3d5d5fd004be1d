#include "message.hpp"

#include <array>
#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>
#include <cstdint>
#include <memory>
#include <string>

namespace rankwise::tcp {

void write_message(Socket& socket, const Json& message) {
  // An exception's text need not be valid UTF-8.
  const std::string text = message.dump(-1, ' ', false, Json::error_handler_t::replace);
  const auto length = static_cast<std::uint32_t>(text.size());
  const std::array<asio::const_buffer, 2> parts{asio::buffer(&length, sizeof(length)),
                                                asio::buffer(text)};
  ErrorCode ignored;
  asio::write(socket, parts, ignored);
}

void read_message(Socket& socket, std::size_t limit,
                  std::function<void(const ErrorCode&, const Json&)> done) {
  struct Reading {
    std::function<void(const ErrorCode&, const Json&)> done;
    std::uint32_t length = 0;
    std::string text;
  };
  const auto reading = std::make_shared<Reading>(Reading{.done = std::move(done)});

  const auto on_text = [reading](const ErrorCode& error, std::size_t) {
    if (error) return reading->done(error, {});
    const Json message = Json::parse(reading->text, nullptr, /*allow_exceptions=*/false);
    if (!message.is_object())
      return reading->done(make_error_code(boost::system::errc::bad_message), {});
    reading->done({}, message);
  };
  asio::async_read(socket, asio::buffer(&reading->length, sizeof(reading->length)),
                   [&socket, limit, reading, on_text](const ErrorCode& error, std::size_t) {
                     if (error) return reading->done(error, {});
                     if (reading->length > limit)
                       return reading->done(asio::error::message_size, {});
                     reading->text.resize(reading->length);
                     asio::async_read(socket, asio::buffer(reading->text), on_text);
                   });
}

}  // namespace rankwise::tcp

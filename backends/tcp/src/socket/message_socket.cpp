// This file implements message_socket.hpp. One read is pending until the first error, and bytes
// that the socket cannot take yet wait in a buffer.

#include "socket/message_socket.hpp"

#include <boost/asio/post.hpp>

#include "socket/message.hpp"

namespace rankwise::tcp {

MessageSocket::MessageSocket(Socket socket, Handler handler)
    : socket_(std::move(socket)), handler_(std::move(handler)) {
  socket_.non_blocking(true);
  read_next();
}

void MessageSocket::read_next() {
  read_message(socket_, [this](const ErrorCode& error, const Json& message) {
    handler_(error, message);
    if (!error) read_next();
  });
}

void MessageSocket::send(const Json& message) {
  const bool idle = unsent_.empty();
  unsent_ += encode_message(message);
  if (idle) flush();
}

void MessageSocket::flush() {
  ErrorCode error;
  unsent_.erase(0, socket_.write_some(asio::buffer(unsent_), error));
  if (error && error != asio::error::would_block) unsent_.clear();
  if (!unsent_.empty())
    socket_.async_wait(Socket::wait_write, [this](const ErrorCode&) { flush(); });
}

void close_later(std::shared_ptr<MessageSocket> socket) {
  ErrorCode ignored;
  socket->socket().close(ignored);
  const auto executor = socket->socket().get_executor();
  asio::post(executor, [socket = std::move(socket)] {});
}

}  // namespace rankwise::tcp

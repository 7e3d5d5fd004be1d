// This header declares MessageSocket, one end of a connection that carries JSON messages. The
// control connections and the membership protocol use it. Only the thread that is running the
// socket's io_context may touch it.

#pragma once

#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "socket/asio.hpp"

namespace rankwise::tcp {

/// Sends and receives JSON messages on one socket. It never blocks, because the process at the
/// other end may be frozen.
class MessageSocket {
 public:
  /// Is called with each message that arrives, and after those with at most one error.
  using Handler = std::function<void(const ErrorCode&, const nlohmann::json&)>;

  MessageSocket(Socket socket, Handler handler);
  MessageSocket(const MessageSocket&) = delete;
  MessageSocket& operator=(const MessageSocket&) = delete;

  /// Writes as much as the socket takes now, and the rest later. A failure is not reported here,
  /// but reaches the handler when the socket is next read.
  void send(const nlohmann::json& message);

  Socket& socket() { return socket_; }

 private:
  void read_next();
  void flush();

  Socket socket_;
  Handler handler_;
  std::string unsent_;
};

/// Closes a socket whose handler has got its error, and destroys it once nothing refers to it. The
/// handler itself may call this.
void close_later(std::shared_ptr<MessageSocket> socket);

}  // namespace rankwise::tcp

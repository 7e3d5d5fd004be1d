// This header declares MemberConnection, the connection on which one process sends the messages of
// the membership protocol to another. Only the thread that runs its io_context may use it.

#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "handshake/handshake.hpp"
#include "socket/message.hpp"
#include "socket/message_socket.hpp"

namespace rankwise::tcp {

/// Connects when there is something to send, and again after the connection has ended. It never
/// blocks, and drops what it cannot deliver, because the protocol repeats its messages. While its
/// io_context runs, it may be destroyed only if is_idle().
class MemberConnection {
 public:
  struct DialFailure {
    /// Whether every endpoint refused, or belongs to another job. The process is then not there.
    bool refused = true;
    /// Whether the process is there, but has another secret or another version.
    bool incompatible = false;
    std::string reasons;
  };

  struct Target {
    /// Returns the endpoints to try, in order.
    std::function<std::vector<Endpoint>()> endpoints;
    Credentials credentials;
    std::chrono::nanoseconds timeout;
    /// Is called when no endpoint has answered. If it returns true, they are tried again at once.
    std::function<bool(const DialFailure&)> on_failure;
  };

  MemberConnection(asio::io_context& io, Target target) : target_(std::move(target)), socket_(io) {}
  MemberConnection(const MemberConnection&) = delete;
  MemberConnection& operator=(const MemberConnection&) = delete;

  void send(Json message);
  /// Returns whether messages wait for the connection.
  bool is_dialling() const { return !waiting_.empty(); }
  bool is_idle() const { return !is_dialling() && !connection_; }

 private:
  void dial();
  void try_next_endpoint();
  void on_joined(const ErrorCode& connect_error, const HandshakeResult& result);

  Target target_;
  Socket socket_;
  std::deque<Endpoint> untried_;
  DialFailure failure_;
  std::deque<Json> waiting_;
  std::shared_ptr<MessageSocket> connection_;
};

}  // namespace rankwise::tcp

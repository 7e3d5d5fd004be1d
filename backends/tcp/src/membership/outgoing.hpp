// This header declares Outgoing, the connection on which one process sends the messages of the
// membership protocol to another. Only the thread that runs its io_context may use it.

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
class Outgoing {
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

  Outgoing(asio::io_context& io, Target target)
      : target_(std::move(target)), socket_(io), time_limit_(io) {}
  Outgoing(const Outgoing&) = delete;
  Outgoing& operator=(const Outgoing&) = delete;

  void send(Json message);
  /// Returns whether messages wait for the connection.
  bool is_dialling() const { return !waiting_.empty(); }
  bool is_idle() const { return !is_dialling() && !connection_; }

 private:
  void dial();
  void try_next_endpoint();
  void on_connected(ErrorCode error);
  void on_handshake(const HandshakeResult& result);
  void skip_endpoint(bool refused, const std::string& reason);
  /// Closes the socket after `limit`, which ends the step that is pending on it.
  void limit_step(std::chrono::nanoseconds limit);

  Target target_;
  Socket socket_;
  Timer time_limit_;
  // The time limit of a step holds a weak pointer to this, and does nothing once it has expired.
  std::shared_ptr<bool> step_;
  std::deque<Endpoint> untried_;
  DialFailure failure_;
  std::deque<Json> waiting_;
  std::shared_ptr<MessageSocket> connection_;
};

}  // namespace rankwise::tcp

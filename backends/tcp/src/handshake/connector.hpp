// This header declares the client side of a job's TCP connections, in a blocking and an
// asynchronous form. Processes start in any order, and names and routes may appear late, so callers
// repeat their attempts. Only the thread that runs the io_context may use it.

#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "handshake/handshake.hpp"

namespace rankwise::tcp {

/// The pause between attempts doubles from 1 ms up to this.
constexpr std::chrono::milliseconds kLongestPause{200};

/// Makes attempts to connect, and keeps the reasons why they failed. Its functions block, and run
/// the io_context while they wait.
class Connector {
 public:
  Connector(asio::io_context& io, Deadline deadline) : io_(io), deadline_(deadline) {}

  /// Calls `attempt` until it returns true, with growing pauses. Returns false if the deadline
  /// comes first.
  bool retry(const std::function<bool()>& attempt);

  /// Tries once to connect `socket`, without a handshake.
  bool connect(Socket& socket, const Endpoint& endpoint);
  /// Tries once to connect `socket` and to complete the handshake.
  HandshakeResult join(Socket& socket, const Endpoint& endpoint, const Credentials& credentials);

  /// Adds a reason why the current attempt fails. connect() and join() add their own.
  void note(std::string failure) { failures_.push_back(std::move(failure)); }
  /// Returns the reasons why the last attempt failed.
  std::string failures() const;

 private:
  asio::io_context& io_;
  Deadline deadline_;
  std::vector<std::string> failures_;
};

/// `connect_error` is set if the attempt has not got as far as the handshake.
using JoinHandler = std::function<void(const ErrorCode& connect_error, const HandshakeResult&)>;

/// Starts what Connector::join() does on a closed socket, and later passes the result to `done`.
/// `socket` must not be moved or destroyed until then, and closing it ends the attempt. `timeout`
/// is the job's, for limit_retransmission_delay().
void async_join(Socket& socket, const Endpoint& endpoint, Credentials credentials,
                std::chrono::nanoseconds timeout, JoinHandler done);

}  // namespace rankwise::tcp

// This header declares Connector, the client side of the bootstrap's ports. Processes start in any
// order, and names and routes may appear late, so every connection is retried until the timeout.
// Only the thread that starts the rank uses it.

#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "handshake/handshake.hpp"

namespace rankwise::tcp {

/// The time limits of one attempt. The kernel answers a connection, but a handshake needs a process
/// that may be busy.
constexpr std::chrono::seconds kConnectLimit{2};
constexpr std::chrono::seconds kHandshakeLimit{10};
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

}  // namespace rankwise::tcp

// This header declares OutgoingDial, the dialling side of one data connection between processes.
// Only the process's Dialer uses it. After the handshake, the two sides exchange this:
//
//   dialler    The message {"from": RANK, "to": RANK}, which is called the request. On a Unix
//              socket one byte follows, which may carry the descriptor of a segment.
//   acceptor   One byte, a DialAnswer. To refuse the request, it disconnects instead.

#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dial/dialer.hpp"
#include "handshake/handshake.hpp"

namespace rankwise::tcp {

/// The values travel on the wire, so they must not change.
enum class DialAnswer : char {
  SocketOnly = 0,
  WithSegment = 1,  ///< The acceptor has mapped the segment.
};

/// Tries a peer's addresses in turn, again and again, until the peer accepts a connection. It is
/// held by a shared_ptr, which its pending operations share.
class OutgoingDial : public std::enable_shared_from_this<OutgoingDial> {
 public:
  struct Plan {
    int rank;
    int peer;
    Credentials credentials;
    std::uint64_t unix_id;            ///< The peer's Unix socket, which is tried first, or 0.
    std::vector<Endpoint> endpoints;  ///< Its TCP addresses. There is at least one.
    asio::ip::address own_address;    ///< Names this rank's host until a route is known.
    std::size_t ring_size;            ///< It is 0 if the rank offers no segment.
    std::chrono::nanoseconds timeout;
  };

  OutgoingDial(asio::io_context& io, Plan plan, Dialer::Handler done);

  /// Starts a round of attempts, with the first address.
  void start();
  /// Starts no further round.
  void stop() { stopped_ = true; }
  /// Closes the socket. The handler is then never called.
  void cancel();

  /// Returns true while the request is sent and unanswered. The peer may have accepted it.
  bool awaits_answer() const { return awaits_answer_; }
  StalledLink stalled() const;

 private:
  void try_endpoint(std::size_t index);
  void on_handshake(const HandshakeResult& result);
  void send_request();
  void finish();
  /// Records why the current address has failed, and ends the attempt.
  void note_failure(const std::string& reason);
  void end_attempt();
  void try_next_endpoint();
  void pause_and_restart();

  Plan plan_;
  Dialer::Handler done_;
  Socket socket_;
  Timer pause_timer_;
  std::chrono::milliseconds pause_{1};
  std::optional<std::size_t> current_;  // The endpoint being tried, or none for the Unix socket.
  std::vector<std::string> failures_;   // For each endpoint, why its last attempt failed.
  std::shared_ptr<SharedSegment> segment_;
  DialAnswer answer_ = DialAnswer::SocketOnly;
  bool awaits_answer_ = false;
  bool stopped_ = false;
  bool cancelled_ = false;
};

}  // namespace rankwise::tcp

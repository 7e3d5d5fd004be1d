// This header declares HandshakeAcceptor, the server side of a listening socket. Rank 0 uses one
// for the enrolment, and every rank uses one or two for its data connections. It works only while
// its io_context runs, and only that thread may touch it.

#pragma once

#include <functional>
#include <list>
#include <memory>
#include <string>

#include "handshake/handshake.hpp"
#include "socket/message.hpp"

namespace rankwise::tcp {

/// Accepts connections, runs the handshake on each, and reads its first message. Clients are served
/// concurrently, so one that stays silent blocks no other.
class HandshakeAcceptor {
 public:
  /// Is called for each authenticated client, and keeps the connection by moving from `socket`. If
  /// it throws a JSON exception because the message is malformed, the client is disconnected.
  using Handler = std::function<void(const Json& first_message, Socket& socket)>;

  /// `expected` is the number of clients that should connect. When that many and 64 more have yet
  /// to send their first message, each new connection displaces the oldest.
  HandshakeAcceptor(Acceptor& acceptor, Credentials credentials, int expected, Handler handler);
  HandshakeAcceptor(const HandshakeAcceptor&) = delete;
  HandshakeAcceptor& operator=(const HandshakeAcceptor&) = delete;
  /// Closes the acceptor, and disconnects the clients that have not sent their first message.
  ~HandshakeAcceptor();

  /// Says which process of Rankwise was last refused, and why. It is empty if none was.
  const std::string& last_refusal() const { return last_refusal_; }

 private:
  using Client = std::shared_ptr<Socket>;

  void await_client();
  void accept();
  void authenticate(const Client& client);
  void read_first_message(const Client& client);
  void drop(Client client);

  Acceptor& acceptor_;
  Credentials credentials_;
  std::size_t max_pending_;
  Handler handler_;
  std::string last_refusal_;
  std::list<Client> pending_;  // Clients that have yet to send their first message, oldest first.
  // The destructor sets this to false, for the handlers that outlive this object.
  std::shared_ptr<bool> open_ = std::make_shared<bool>(true);
};

}  // namespace rankwise::tcp

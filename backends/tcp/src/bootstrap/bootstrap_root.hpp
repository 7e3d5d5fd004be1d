// This header declares BootstrapRoot, the port on rank 0 that every other process connects to
// first. Only rendezvous.cpp uses it, on the thread that starts the rank. Its calls block, and run
// the io_context while they wait.

#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "bootstrap/addresses.hpp"
#include "handshake/connector.hpp"

namespace rankwise::tcp {

/// Opens that port on rank 0, and finds it from the other ranks. It is the first free one of the
/// rendezvous's ports. Where torchrun's store has the rendezvous's port, rank 0 opens any free port
/// and publishes it in the store.
class BootstrapRoot {
 public:
  BootstrapRoot(asio::io_context& io, detail::RendezvousInfo rendezvous, Network network,
                std::chrono::nanoseconds timeout);

  /// Opens the port, on rank 0. Returns nothing if another rank 0 of this job already listens
  /// there. `socket` is then connected to that one. If another job has the port, it waits until
  /// that job has started and closed the port.
  std::optional<Acceptor> listen(Socket& socket);
  /// Connects `socket` to rank 0 and completes the handshake, on any other rank. It retries until
  /// the timeout.
  void connect(Socket& socket, int rank);

  /// Returns the credentials for this port. They are valid after listen() or connect().
  const Credentials& credentials() const { return credentials_; }
  const std::string& host() const { return host_; }
  std::string address() const;

 private:
  Acceptor listen_and_publish(const Ip& own);
  /// Finds out what holds a port of this host. For Accepted, `socket` is connected to it.
  HandshakeResult::Kind probe(Socket& socket, const Endpoint& taken);
  /// Repeats `attempt` until it succeeds. At the deadline, it throws a TimeoutError that lists the
  /// failures of the last attempt.
  void retry(int rank, std::string_view target, const std::function<bool()>& attempt);
  std::vector<Ip> resolve(const std::string& host);
  Socket connect_to_store(int rank);
  bool try_published_port(Socket& socket, const std::string& published);
  bool try_port(Socket& socket, const std::vector<Ip>& addresses, std::uint16_t port);

  asio::io_context& io_;
  detail::RendezvousInfo rendezvous_;
  Network network_;
  std::chrono::nanoseconds timeout_;
  Deadline deadline_;
  Connector connector_;
  std::string host_;
  Credentials credentials_;
};

}  // namespace rankwise::tcp

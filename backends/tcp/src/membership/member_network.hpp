// This header declares MemberNetwork, which carries the messages of the membership protocol between
// the processes of an elastic job. After its construction, only the thread that runs its io_context
// may use it.

#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>

#include "bootstrap/addresses.hpp"
#include "handshake/handshake_acceptor.hpp"
#include "membership/member_connection.hpp"
#include "membership/wire.hpp"

namespace rankwise::tcp {

/// Each process listens on a port of its own for life. One process on each host also holds the
/// rendezvous's port, through which founders and newcomers find the job. When that process is lost,
/// another takes the port. A frozen one keeps it, so a founder that hears nothing for half of the
/// timeout also tries spare ports, which are derived from the job's id.
class MemberNetwork {
 public:
  struct Handlers {
    std::function<void(const detail::MembershipMessage&)> receive;
    std::function<void(const std::string& address)> refused;
    std::function<bool()> may_hold_rendezvous;
  };

  /// Blocks until the rendezvous's host resolves and has a route, for at most the config's timeout.
  MemberNetwork(asio::io_context& io, const Config& job, detail::RendezvousInfo rendezvous,
                int process, Handlers handlers);

  /// Any thread may call it.
  const MemberAddress& own_address() const { return own_; }
  /// A later failure is thrown from the io_context: a ConfigError if the rendezvous's holder has
  /// another secret or version, and a system_error if the process runs out of descriptors.
  void send(const std::string& address, const detail::MembershipMessage& message);
  /// Returns whether a message waits for its connection.
  bool is_dialling() const;

  /// Takes the rendezvous's first port, if it is free and this process holds none.
  void hold_rendezvous() { hold_port(rendezvous_.ports.front()); }
  void release_rendezvous() { rendezvous_listener_.reset(); }
  /// Says why the rendezvous was not reached. It is empty once the job has answered.
  const std::string& rendezvous_failure() const { return rendezvous_failure_; }

 private:
  struct Listener {
    Acceptor acceptor;
    std::optional<HandshakeAcceptor> handshakes;
  };

  std::unique_ptr<Listener> listen(const Endpoint& endpoint, const std::string& token);
  void keep_reading(Socket& socket);
  void deliver(const Json& message);
  /// Returns whether this call has taken the port.
  bool hold_port(std::uint16_t port);
  Credentials credentials(const std::string& token) const;
  std::vector<Endpoint> endpoints(const std::string& host,
                                  const std::vector<std::uint16_t>& ports) const;
  MemberConnection::Target target_of_member(const std::string& address);
  /// Frees the connection to a dead process.
  void forget(const std::string& address);
  MemberConnection::Target target_of_rendezvous(const std::vector<std::uint16_t>& ports);

  asio::io_context& io_;
  detail::RendezvousInfo rendezvous_;
  std::chrono::nanoseconds timeout_;
  int size_;
  Handlers handlers_;
  Network network_ = system_network();
  std::string host_ = host_of_rank_zero(rendezvous_);
  Ip rendezvous_ip_ = address_of_rank_zero(host_, network_);
  MemberAddress own_;
  /// It is bound but does not listen, which reserves MemberAddress::world_port.
  Socket world_port_{io_};
  std::unique_ptr<Listener> own_listener_;
  std::unique_ptr<Listener> rendezvous_listener_;
  std::list<std::shared_ptr<MessageSocket>> incoming_;
  std::map<std::string, MemberConnection> to_members_;
  MemberConnection to_rendezvous_{io_, target_of_rendezvous(rendezvous_.ports)};
  std::optional<MemberConnection> to_spare_ports_;
  Clock::time_point last_message_ = Clock::now();
  std::string rendezvous_failure_;
};

}  // namespace rankwise::tcp

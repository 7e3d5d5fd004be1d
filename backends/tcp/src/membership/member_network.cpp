// This file implements member_network.hpp. A process sends on the connections that it has made, and
// receives on those that it has accepted.

#include "membership/member_network.hpp"

#include <fmt/format.h>

#include <boost/asio/ip/udp.hpp>
#include <boost/asio/post.hpp>

#include "handshake/connector.hpp"
#include "rankwise/detail/membership/membership.hpp"
#include "rankwise/detail/util/units.hpp"
#include "rankwise/errors.hpp"
#include "socket/close_on_fork.hpp"

namespace rankwise::tcp {
namespace {

/// Returns the address from which this host reaches `host`. Connecting a UDP socket chooses the
/// route and sends nothing, so nobody need listen there yet.
Ip local_address_towards(asio::io_context& io, const std::string& host, std::uint16_t port,
                         const Network& network, std::chrono::nanoseconds timeout) {
  Connector connector(io, Clock::now() + timeout);
  Ip local;
  const auto has_route = [&](const Ip& address) {
    ErrorCode error;
    asio::ip::udp::socket socket(io);
    socket.connect({address, port}, error);
    if (!error) local = socket.local_endpoint(error).address();
    if (error) connector.note(fmt::format("{}: {}", address.to_string(), error.message()));
    return !error;
  };
  const bool found = connector.retry([&] {
    ErrorCode error;
    const std::vector<Ip> addresses = network.resolve(host, error);
    if (error) connector.note(fmt::format("cannot resolve it: {}", error.message()));
    return std::ranges::any_of(addresses, has_route);
  });
  if (found) return local;
  throw TimeoutError(fmt::format("timeout: found no route to the rendezvous at {} within {} ({})",
                                 host, detail::format_duration(timeout), connector.failures()));
}

}  // namespace

MemberNetwork::MemberNetwork(asio::io_context& io, const Config& job,
                             detail::RendezvousInfo rendezvous, int process, Handlers handlers)
    : io_(io),
      rendezvous_(std::move(rendezvous)),
      timeout_(job.timeout),
      size_(job.world_size.value()),
      handlers_(std::move(handlers)) {
  std::optional<Ip> ip = address_of_interface(job.tcp.interface, network_);
  if (rendezvous_ip_.is_loopback() && (!ip || rendezvous_.one_host)) ip = rendezvous_ip_;
  if (!ip) {
    const Ip local = local_address_towards(io, host_, rendezvous_.ports[0], network_, timeout_);
    ip = address_for_peers(local, host_, network_);
  }
  world_port_.open(Endpoint(*ip, 0).protocol());
  close_on_fork(world_port_.native_handle());
  world_port_.set_option(Socket::reuse_address(true));
  world_port_.bind({*ip, 0});

  own_ = {.host = ip->is_unspecified() ? host_ : ip->to_string(),
          .world_port = world_port_.local_endpoint().port(),
          .process = process,
          .token = random_token()};
  own_listener_ = listen({*ip, 0}, own_.token);
  own_.port = own_listener_->acceptor.local_endpoint().port();
}

void MemberNetwork::send(const std::string& address, const detail::MembershipMessage& message) {
  const Json json = encode_membership(message);
  if (address != detail::kRendezvous) {
    auto connection = to_members_.find(address);
    if (connection == to_members_.end())
      connection = to_members_.try_emplace(address, io_, target_of_member(address)).first;
    return connection->second.send(json);
  }
  to_rendezvous_.send(json);
  if (!to_spare_ports_ && Clock::now() - last_message_ > timeout_ / 2) {
    const std::string name = fmt::format("{} {}", rendezvous_.job, rendezvous_.ports.front());
    to_spare_ports_.emplace(io_, target_of_rendezvous(detail::ports_for_job(name)));
  }
  if (to_spare_ports_) to_spare_ports_->send(json);
}

bool MemberNetwork::is_dialling() const {
  return std::ranges::any_of(to_members_,
                             [](const auto& entry) { return entry.second.is_dialling(); });
}

std::unique_ptr<MemberNetwork::Listener> MemberNetwork::listen(const Endpoint& endpoint,
                                                               const std::string& token) {
  auto listener = std::make_unique<Listener>(listen_at(io_, endpoint), std::nullopt);
  listener->handshakes.emplace(listener->acceptor, credentials(token), size_,
                               [this](const Json& first_message, Socket& socket) {
                                 keep_reading(socket);
                                 deliver(first_message);
                               });
  return listener;
}

void MemberNetwork::keep_reading(Socket& socket) {
  const auto entry = incoming_.emplace(incoming_.end());
  *entry = std::make_shared<MessageSocket>(
      std::move(socket), [this, entry](const ErrorCode& error, const Json& message) {
        if (!error) return deliver(message);
        close_later(*entry);
        incoming_.erase(entry);
      });
}

// A malformed message is dropped, as a lost one would be.
void MemberNetwork::deliver(const Json& message) {
  detail::MembershipMessage decoded;
  try {
    decoded = decode_membership(message);
  } catch (const Json::exception&) {
    return;
  }
  rendezvous_failure_.clear();
  last_message_ = Clock::now();
  handlers_.receive(decoded);
}

bool MemberNetwork::hold_port(std::uint16_t port) {
  if (rendezvous_listener_) return false;
  try {
    rendezvous_listener_ = listen({rendezvous_ip_, port}, /*token=*/"");
    return true;
  } catch (const BackendError&) {  // Another process has it.
    return false;
  }
}

// The word "elastic" keeps out a job under run() that has the same id and port. The port keeps two
// jobs without an id apart, because their spare ports can coincide.
Credentials MemberNetwork::credentials(const std::string& token) const {
  return {rendezvous_.secret,
          fmt::format("{} elastic {} {}", rendezvous_.job, rendezvous_.ports.front(), token)};
}

std::vector<Endpoint> MemberNetwork::endpoints(const std::string& host,
                                               const std::vector<std::uint16_t>& ports) const {
  ErrorCode ignored;
  const std::vector<Ip> addresses = network_.resolve(host, ignored);
  std::vector<Endpoint> all;
  for (const std::uint16_t port : ports) {
    for (const Ip& address : addresses) all.emplace_back(address, port);
  }
  return all;
}

MemberConnection::Target MemberNetwork::target_of_member(const std::string& address) {
  const MemberAddress peer = MemberAddress::parse(address);
  return {[this, peer] { return endpoints(peer.host, {peer.port}); }, credentials(peer.token),
          timeout_,
          [this, address](const MemberConnection::DialFailure& failure) {
            if (!failure.refused) return false;
            handlers_.refused(address);
            asio::post(io_, [this, address] { forget(address); });
            return false;
          }};
}

void MemberNetwork::forget(const std::string& address) {
  const auto connection = to_members_.find(address);
  if (connection != to_members_.end() && connection->second.is_idle())
    to_members_.erase(connection);
}

// All processes try the ports in one order, so they reach the same holder even if several of them
// take a port at once.
MemberConnection::Target MemberNetwork::target_of_rendezvous(
    const std::vector<std::uint16_t>& ports) {
  const auto on_failure = [this, ports](const MemberConnection::DialFailure& failure) {
    // A guessed port may well belong to another job, which has another version.
    if (failure.incompatible && ports.size() == 1)
      throw ConfigError(fmt::format("cannot join the job at {}", failure.reasons));
    if (ports == rendezvous_.ports) rendezvous_failure_ = failure.reasons;
    return handlers_.may_hold_rendezvous() &&
           std::ranges::any_of(ports, std::bind_front(&MemberNetwork::hold_port, this));
  };
  return {[this, ports] { return endpoints(host_, ports); }, credentials(""), timeout_, on_failure};
}

}  // namespace rankwise::tcp

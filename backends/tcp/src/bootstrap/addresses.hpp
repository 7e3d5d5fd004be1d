// This header chooses the addresses on which a rank listens, and those that it tells other ranks to
// connect to. The functions learn about the host only
// through a Network, so tests can supply a made-up one.

#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "rankwise/detail/config/launcher.hpp"
#include "socket/asio.hpp"

namespace rankwise::tcp {

using Ip = asio::ip::address;

struct Interface {
  std::string name;
  Ip address;
};

/// The host's name resolver and its network interfaces.
struct Network {
  std::function<std::vector<Ip>(const std::string& host, ErrorCode& error)> resolve;
  /// Returns one entry for each address, so an interface may appear more than once.
  std::function<std::vector<Interface>()> interfaces;
};

Network system_network();

/// Returns the host that ranks connect to in order to reach rank 0. If the whole job runs on one
/// host, that is loopback, whatever name the rendezvous gives.
std::string host_of_rank_zero(const detail::RendezvousInfo& rendezvous);

/// Returns the address on which rank 0 listens. "localhost" and an address of this host are used as
/// given. For anything else, rank 0 listens on all interfaces. A name is not even resolved: it may
/// resolve late, or to 127.0.1.1, or like a foreign address belong to a service that forwards here.
Ip address_of_rank_zero(const std::string& host, const Network& network);

/// Returns an address of the named interface, IPv4 if it has one, or nothing for an empty name. If
/// no usable interface has this name, it throws a ConfigError that lists those that exist.
std::optional<Ip> address_of_interface(const std::string& name, const Network& network);

/// Returns the address on which a rank listens for its peers, and which it advertises to them. That
/// is normally `local`, the address from which it reached rank 0's `host`. If `local` is loopback
/// only because of how a name resolved, peers on other hosts may connect too, so the rank listens
/// on all interfaces.
Ip address_for_peers(const Ip& local, const std::string& host, const Network& network);

/// Returns the addresses at which to try rank 0's host, in order. `given` are those that its name
/// leads to. They may belong to a service that forwards only one port, so `own` comes first, which
/// is the address that rank 0 sees as its own. It is left out if it is of no use to another host.
std::vector<Ip> addresses_of_rank_zero(const Ip& own, std::vector<Ip> given);

/// Returns the addresses at which to try a peer. A peer that listens on all interfaces shares rank
/// 0's host, so it is reached at rank 0's addresses.
std::vector<Ip> peer_addresses(const Ip& advertised, const std::vector<Ip>& rank_zero);

}  // namespace rankwise::tcp

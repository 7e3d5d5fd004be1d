// This file implements addresses.hpp. Only the functions behind system_network() query the system.

#include "bootstrap/addresses.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <ifaddrs.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <set>

#include "rankwise/detail/text.hpp"
#include "socket/sockets.hpp"

namespace rankwise::tcp {
namespace {

std::optional<Ip> parse_literal(const std::string& host) {
  if (host == "localhost") return asio::ip::address_v4::loopback();
  ErrorCode is_name;
  const Ip address = asio::ip::make_address(host, is_name);
  return is_name ? std::nullopt : std::optional(address);
}

/// A link-local address is of no use to another host.
bool is_link_local(const Ip& address) { return address.is_v6() && address.to_v6().is_link_local(); }

/// Returns the wildcard address. IPv6's also serves IPv4, but only a host with IPv6 can listen
/// on it.
Ip any_address(const Network& network) {
  const bool has_v6 = std::ranges::any_of(network.interfaces(),
                                          [](const Interface& one) { return one.address.is_v6(); });
  return has_v6 ? Ip(asio::ip::address_v6::any()) : Ip(asio::ip::address_v4::any());
}

std::vector<Ip> resolve_by_system(const std::string& host, ErrorCode& error) {
  asio::io_context io;
  std::vector<Ip> addresses;
  for (const auto& entry : asio::ip::tcp::resolver(io).resolve(
           host, "0", asio::ip::tcp::resolver::numeric_service, error)) {
    addresses.push_back(entry.endpoint().address());
  }
  return addresses;
}

std::vector<Interface> interfaces_of_system() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0)
    throw boost::system::system_error(errno, boost::system::system_category());
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, freeifaddrs);
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr == nullptr ? AF_UNSPEC : entry->ifa_addr->sa_family;
    if (family != AF_INET && family != AF_INET6) continue;
    Endpoint endpoint;
    std::memcpy(endpoint.data(), entry->ifa_addr,
                family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
    interfaces.push_back({entry->ifa_name, endpoint.address()});
  }
  return interfaces;
}

}  // namespace

Network system_network() { return {resolve_by_system, interfaces_of_system}; }

std::string host_of_rank_zero(const detail::RendezvousInfo& rendezvous) {
  const std::optional<Ip> address = parse_literal(rendezvous.host);
  return rendezvous.one_host && !(address && address->is_loopback()) ? "127.0.0.1"
                                                                     : rendezvous.host;
}

Ip address_of_rank_zero(const std::string& host, const Network& network) {
  const std::optional<Ip> address = parse_literal(host);
  if (!address) return any_address(network);
  const bool owned = address->is_loopback() || address->is_unspecified() ||
                     std::ranges::count(network.interfaces(), *address, &Interface::address) > 0;
  return owned ? *address : any_address(network);
}

std::optional<Ip> address_of_interface(const std::string& name, const Network& network) {
  if (name.empty()) return std::nullopt;
  std::optional<Ip> found;
  std::set<std::string> usable;
  for (const auto& [candidate, address] : network.interfaces()) {
    if (is_link_local(address)) continue;
    usable.insert(candidate);
    if (candidate == name && (!found || (found->is_v6() && address.is_v4()))) found = address;
  }
  if (!found) {
    throw ConfigError(
        fmt::format("\"tcp.interface\" is {}, but those with an address on this host are {}",
                    detail::quote(name), fmt::join(usable, ", ")));
  }
  return found;
}

Ip address_for_peers(const Ip& local, const std::string& host, const Network& network) {
  return local.is_loopback() && !parse_literal(host) ? any_address(network) : local;
}

std::vector<Ip> addresses_of_rank_zero(const Ip& own, std::vector<Ip> given) {
  const Ip plain = unmapped(own);
  const bool useful = !plain.is_loopback() && !plain.is_unspecified() && !is_link_local(plain);
  if (useful && std::ranges::count(given, plain) == 0) given.insert(given.begin(), plain);
  return given;
}

std::vector<Ip> peer_addresses(const Ip& advertised, const std::vector<Ip>& rank_zero) {
  return advertised.is_unspecified() ? rank_zero : std::vector{advertised};
}

}  // namespace rankwise::tcp

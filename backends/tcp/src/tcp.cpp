// This file implements tcp.hpp and connect_host_transports(). It raises the process's limit on file
// descriptors, and then bootstraps the ranks as threads or as processes.

#include "rankwise/detail/tcp.hpp"

#include <fmt/format.h>

#include <bit>

#include "bootstrap/rank_connections.hpp"
#include "handshake/secret_file.hpp"
#include "rankwise/detail/util/descriptor_limit.hpp"
#include "tcp_rank.hpp"

namespace rankwise::tcp {
namespace {

/// Estimates how many file descriptors this process needs if each rank talks to `peers` others. A
/// rank has a data socket for each of them, and three descriptors for Asio. Each control connection
/// has two ends, one on rank 0. A process also has two listeners, and a segment that is being set
/// up.
std::int64_t descriptors_for(const Config& config, std::int64_t peers) {
  const std::int64_t size = config.world_size.value_or(1);
  if (!config.rank) return size * (peers + 5);
  return peers + 6 + (*config.rank == 0 ? size - 1 : 1);
}

/// Every job needs about as many peers as a barrier has: two for each of its log2 n rounds.
std::int64_t descriptors_needed(const Config& config) {
  const unsigned others = config.world_size.value_or(1) - 1;
  return descriptors_for(config, std::min<std::int64_t>(others, 2 * std::bit_width(others)));
}

std::string descriptor_shortage(const Config& config, rlim_t limit) {
  return fmt::format(
      "a TCP world of {} ranks needs about {} file descriptors in this process, whose limit is {}; "
      "raise the hard limit, which `ulimit -Hn` shows",
      config.world_size.value_or(1), descriptors_needed(config), limit);
}

std::vector<RankConnections> connect_ranks(const Config& config) {
  const int size = config.world_size.value_or(1);
  if (!config.rank || size == 1) return connect_threads(config);
  detail::RendezvousInfo rendezvous = detail::find_rendezvous(config);
  if (rendezvous.secret.empty()) rendezvous.secret = read_secret_file();
  std::vector<RankConnections> ranks;
  ranks.push_back(connect_process(config, rendezvous, system_network()));
  return ranks;
}

}  // namespace

std::vector<HostTransport> connect_host_transports(const Config& config) {
  // The limit is raised for the worst case, in which every rank talks to every other.
  const rlim_t limit =
      detail::raise_descriptor_limit(descriptors_for(config, config.world_size.value_or(1) - 1));
  if (std::cmp_greater(descriptors_needed(config), limit)) {
    throw BackendError(descriptor_shortage(config, limit));
  }
  try {
    std::vector<HostTransport> transports;
    for (RankConnections& connections : connect_ranks(config))
      transports.push_back(make_host_transport(std::move(connections)));
    return transports;
  } catch (const boost::system::system_error& error) {
    throw BackendError(error.code() == asio::error::no_descriptors
                           ? descriptor_shortage(config, limit)
                           : fmt::format("cannot connect the ranks: {}", error.what()));
  }
}

Primitives connect(const Config& config) {
  Primitives ranks;
  for (HostTransport& transport : connect_host_transports(config))
    ranks.push_back(make_rank(std::move(transport)));
  return ranks;
}

}  // namespace rankwise::tcp

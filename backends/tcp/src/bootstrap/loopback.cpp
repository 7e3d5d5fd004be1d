// This file implements connect_threads(), the bootstrap for ranks that are threads of one process.
// They need no rendezvous and no handshake, because one thread connects both ends of every control
// connection.

#include "bootstrap/rank_connections.hpp"
#include "dial/thread_dialer.hpp"
#include "socket/sockets.hpp"

namespace rankwise::tcp {
namespace {

void connect_controls(std::vector<RankConnections>& ranks, const Config& config) {
  asio::io_context io;
  Acceptor acceptor = listen_at(io, {asio::ip::address_v4::loopback(), 0});
  std::map<int, Socket> root_sockets;
  for (int rank = 1; rank < std::ssize(ranks); ++rank) {
    std::map<int, Socket> to_root;
    connect_loopback_pair(acceptor, to_root.emplace(0, *ranks[rank].io).first->second,
                          root_sockets.emplace(rank, *ranks[0].io).first->second);
    ranks[rank].control = std::make_unique<Control>(*ranks[rank].io, rank, config.timeout,
                                                    config.intervals, std::move(to_root));
  }
  ranks[0].control = std::make_unique<Control>(*ranks[0].io, 0, config.timeout, config.intervals,
                                               std::move(root_sockets));
}

}  // namespace

std::vector<RankConnections> connect_threads(const Config& config) {
  std::vector<int> hosts(config.world_size.value_or(1));
  for (int rank = 0; rank < std::ssize(hosts) && config.tcp.threads_per_host > 0; ++rank)
    hosts[rank] = rank / config.tcp.threads_per_host;
  const auto shared_hosts = std::make_shared<const std::vector<int>>(hosts);
  std::vector<RankConnections> ranks;
  std::vector<asio::io_context*> contexts;
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    ranks.push_back(
        {.rank = rank, .hosts = shared_hosts, .host_shares_memory = config.tcp.shared_memory});
    contexts.push_back(ranks.back().io.get());
  }
  connect_controls(ranks, config);
  if (config.generation) ranks.front().control->set_elastic();  // A generation of one member.
  std::vector<std::unique_ptr<Dialer>> dialers =
      make_thread_dialers(contexts, hosts, config.tcp.shared_memory, config.timeout);
  for (RankConnections& rank : ranks) rank.dialer = std::move(dialers[rank.rank]);
  return ranks;
}

}  // namespace rankwise::tcp

// Ranks that are threads need no rendezvous: one thread connects both ends of every pair.

#include <array>

#include "cpus.hpp"
#include "mesh.hpp"
#include "sockets.hpp"

namespace rankwise::tcp {
namespace {

void connect_pair(Acceptor& acceptor, Socket& dialer, Socket& listener) {
  dialer.connect(acceptor.local_endpoint());
  prepare(dialer);
  for (Endpoint caller; caller != dialer.local_endpoint();) {  // Anyone else is a stray.
    listener.close();
    acceptor.accept(listener, caller);
  }
  prepare(listener);
}

}  // namespace

std::vector<Mesh> connect_threads(int size, std::chrono::nanoseconds timeout) {
  const bool has_own_core = std::cmp_less_equal(size, count_cpus(std::array{own_cpus()}));
  std::vector<Mesh> meshes;
  asio::io_context io;
  Acceptor acceptor = listen_at(io, {asio::ip::address_v4::loopback(), 0});
  std::map<int, Socket> hub;  // Rank 0's control connections.
  for (int rank = 0; rank < size; ++rank) {
    Mesh& mesh = meshes.emplace_back(Mesh{.rank = rank, .has_own_core = has_own_core});
    const auto join = [&](std::map<int, Socket>& own, int peer, std::map<int, Socket>& theirs) {
      connect_pair(acceptor, own.emplace(peer, *mesh.io).first->second,
                   theirs.emplace(rank, *meshes[peer].io).first->second);
    };
    for (int peer = 0; peer < rank; ++peer) join(mesh.data, peer, meshes[peer].data);
    if (rank == 0) continue;
    std::map<int, Socket> spoke;
    join(spoke, 0, hub);
    mesh.control = std::make_unique<Control>(*mesh.io, rank, timeout, std::move(spoke));
  }
  meshes[0].control = std::make_unique<Control>(*meshes[0].io, 0, timeout, std::move(hub));
  return meshes;
}

}  // namespace rankwise::tcp

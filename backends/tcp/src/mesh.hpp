#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <vector>

#include "asio.hpp"
#include "control.hpp"
#include "rankwise/detail/config_support.hpp"

namespace rankwise::tcp {

/// One rank's connections.
struct Mesh {
  int rank = 0;
  int ranks_on_host = 1;
  std::unique_ptr<asio::io_context> io = std::make_unique<asio::io_context>(1);
  std::map<int, Socket> data;  ///< To every other rank.
  std::unique_ptr<Control> control;
};

/// All ranks' meshes, within this process.
std::vector<Mesh> connect_threads(int size);

/// One rank's mesh, after meeting the other processes at rank 0's address.
Mesh connect_process(int rank, int size, const detail::Address& address,
                     std::chrono::nanoseconds timeout);

}  // namespace rankwise::tcp

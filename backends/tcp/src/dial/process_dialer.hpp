// This header connects a rank that is a process to its peers. The rank listens for as long as it
// lives, and every connection opens with the handshake that proves the job's secret.

#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <vector>

#include "bootstrap/addresses.hpp"
#include "bootstrap/roster.hpp"
#include "dial/dialer.hpp"
#include "handshake/handshake.hpp"

namespace rankwise::tcp {

/// What the rendezvous has set up and found out for one rank.
struct ProcessDialerSetup {
  int rank;
  Roster roster;
  /// The addresses at which to try rank 0's host. There is at least one.
  std::vector<Ip> rank_zero;
  Credentials credentials;
  std::chrono::nanoseconds timeout;
  Acceptor tcp_listener;
  std::optional<Acceptor> unix_listener;  ///< Only a rank that may share memory has one.
};

/// The dialer must be destroyed before `io`.
std::unique_ptr<Dialer> make_process_dialer(asio::io_context& io, ProcessDialerSetup setup);

}  // namespace rankwise::tcp

// This header declares the step of the bootstrap in which rank 0 waits for all other ranks to join.
// Only rendezvous.cpp and the tests use it, on the thread that starts the rank.

#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <string>

#include "bootstrap/roster.hpp"
#include "handshake/handshake.hpp"
#include "socket/sockets.hpp"

namespace rankwise::tcp {

/// Accepts the other ranks' connections on rank 0, and checks that each rank fits the job.
class Enrolment {
 public:
  /// `restarts_overlap` says that ranks of the next attempt may reach this port, as they do through
  /// torchrun's store.
  Enrolment(const RankInfo& own, bool restarts_overlap)
      : size_(own.size), restarts_overlap_(restarts_overlap), infos_{{0, own}} {}

  /// Runs the io_context until all ranks have joined. It throws a TimeoutError that names the
  /// missing ranks, a PeerError if a rank disconnects, or a ConfigError if a rank does not fit the
  /// job. Every rank that has joined is sent the same error. `address` is only for error messages.
  void run(asio::io_context& io, Acceptor& acceptor, const Credentials& credentials,
           std::chrono::nanoseconds timeout, const std::string& address);

  Roster roster() const { return make_roster(infos_); }
  /// Returns the connections by rank. They go on to serve as the control connections.
  std::map<int, Socket>& sockets() { return sockets_; }

 private:
  void admit(const RankInfo& info, Socket& socket);
  std::vector<int> missing_ranks() const;
  void compare_settings();
  void fail(std::exception_ptr cause);

  int size_;
  bool restarts_overlap_;
  std::map<int, RankInfo> infos_;
  std::map<int, Socket> sockets_;
  int arrivals_ = 1;
  std::exception_ptr failure_;
  // Handlers that outlive run() hold a weak pointer to this, and do nothing once it has expired.
  std::shared_ptr<bool> running_ = std::make_shared<bool>();
};

}  // namespace rankwise::tcp

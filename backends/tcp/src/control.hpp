#pragma once

#include <boost/asio/steady_timer.hpp>
#include <exception>
#include <map>
#include <nlohmann/json_fwd.hpp>

#include "asio.hpp"

namespace rankwise::tcp {

/// How the ranks agree on the world's end, over connections from each to rank 0. No data travels on
/// them, so news never queues behind a large transfer.
///
/// Each rank reports once: that it has finished, or why it cannot. Rank 0 answers all with the
/// verdict: success when all have finished, or else the first failure that it heard of. A rank that
/// finds an error waits for the verdict too, which is how all come to name the same cause.
class Control {
 public:
  /// `sockets`, by peer, lead to every other rank from rank 0, and to rank 0 from any other.
  Control(asio::io_context& io, int rank, std::map<int, Socket> sockets);
  Control(const Control&) = delete;
  Control& operator=(const Control&) = delete;

  void report_finished();
  void report_failure(const std::exception_ptr& cause);

  bool has_verdict() const { return has_verdict_; }
  /// The world's first cause, or null.
  const std::exception_ptr& failure() const { return failure_; }

 private:
  void listen(int peer);
  void handle(const nlohmann::json& message);
  void count_finished();
  void decide(const std::exception_ptr& failure);

  int rank_;
  std::map<int, Socket> sockets_;
  asio::steady_timer patience_;
  std::size_t finished_ = 0;
  bool has_verdict_ = false;
  std::exception_ptr failure_;
};

}  // namespace rankwise::tcp

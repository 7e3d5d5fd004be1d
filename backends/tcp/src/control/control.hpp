// This header declares Control, each rank's end of the control connections. The bootstrap creates
// it, and TcpRank then owns it. It is not thread-safe: once the rank's ProgressEngine has started,
// only the holder of that engine's lock may use it.

#pragma once

#include <exception>
#include <functional>
#include <map>
#include <optional>

#include "control/coordinator.hpp"
#include "socket/message_socket.hpp"

namespace rankwise::tcp {

/// Connects a rank to the Coordinator, and on rank 0 also owns the Coordinator.
///
/// Control connections carry no data, so a report never queues behind a large transfer. A rank that
/// finds an error waits for the coordinator's outcome like any other, so that all ranks name the
/// same cause. If rank 0 does not answer in time, the rank sets an outcome by itself.
class Control {
 public:
  /// `sockets` holds the control connections by peer. Rank 0 has one to every other rank, and every
  /// other rank has one to rank 0.
  Control(asio::io_context& io, int rank, std::chrono::nanoseconds timeout,
          const detail::Intervals& intervals, std::map<int, Socket>&& sockets);
  Control(const Control&) = delete;
  Control& operator=(const Control&) = delete;

  /// Sets the function that answers the coordinator's surveys. Until then, answers are empty.
  void set_status_provider(std::function<Status()> status) { status_provider_ = std::move(status); }

  /// Says that the world is a generation of an elastic job, where a timeout is the loss of a rank.
  void set_elastic();

  std::chrono::nanoseconds timeout() const { return timeout_; }

  /// Reports that all of this rank's traffic is done.
  void report_finished();
  /// Reports that this rank cannot go on.
  void report_failure(const std::exception_ptr& error);
  /// Reports that this rank is blocked. Call it once in every report_interval() while that lasts.
  void report_waiting();
  std::chrono::nanoseconds report_interval() const { return intervals_.report; }
  /// Reports that this rank has waited the whole timeout for `call`.
  void report_overdue(const std::string& call);

  /// Implements CoordinatorClient::acknowledge_failure(), whose result `done` gets.
  void acknowledge_failure(std::function<void(bool)> done);

  /// Returns true once this rank knows how the world ended, whether well or in failure.
  bool has_outcome() const { return has_outcome_; }
  /// Returns the error that ended the world, or null if there is none so far.
  const std::exception_ptr& failure() const { return failure_; }
  /// Returns true on rank 0 while another host has yet to acknowledge a message from it.
  bool has_undelivered_messages();

 private:
  void receive(int peer, const ErrorCode& error, const nlohmann::json& message);
  void handle_coordinator_message(const nlohmann::json& message);
  /// Implements Coordinator::CutOffRanks.
  std::vector<int> cut_off_ranks();
  void send_to_coordinator(const nlohmann::json& message);
  /// Makes `fallback` the outcome if none arrives within `limit`. Only the first call counts, and
  /// it does nothing on rank 0.
  void expect_outcome(std::chrono::nanoseconds limit, const std::exception_ptr& fallback);
  /// Records the outcome, unless there already is one. A null `failure` means success.
  void set_outcome(const std::exception_ptr& failure);
  void end_acknowledgement(bool all_answer);

  int rank_;
  std::chrono::nanoseconds timeout_;
  detail::Intervals intervals_;
  std::map<int, MessageSocket> sockets_;
  std::optional<Coordinator> coordinator_;  // Only rank 0 has one.
  std::function<Status()> status_provider_ = [] { return Status(); };
  // This timer never expires. While it is pending, the io_context keeps the running clock going.
  Timer ticker_;
  Timer outcome_timer_;
  bool elastic_ = false;
  bool expects_outcome_ = false;
  // When this rank sent the oldest "waiting" report that the coordinator has not answered.
  std::optional<Clock::time_point> unanswered_since_;
  bool has_outcome_ = false;
  std::exception_ptr failure_;
  bool coordinator_lost_ = false;
  std::function<void(bool)> on_acknowledged_;
  Timer acknowledgement_timer_;
};

}  // namespace rankwise::tcp

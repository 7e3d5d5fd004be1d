// This header declares the Coordinator, which runs on rank 0 and decides how the world ends. Rank
// 0's Control owns it and passes it every rank's messages. It is not thread-safe, and its timers
// run on rank 0's io_context.

#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <map>
#include <optional>
#include <set>

#include "control/survey.hpp"
#include "rankwise/config.hpp"
#include "socket/asio.hpp"

namespace rankwise::tcp {

/// Collects the ranks' reports, and sends all ranks the same outcome. A rank may send:
///
///     {"finished": true}     All its traffic is done.
///     {"failure": ERROR}     It cannot go on.
///     {"waiting": true}      It has been blocked for a while. The answer is {"noted": true}.
///     {"overdue": CALL}      It has waited the whole timeout for this call.
///     {"status": STATUS}     This is its answer to {"survey": true}.
///     {"knows": ERROR}       It has prepared its GPU for the failure. Once all ranks have, but for
///                            lost and frozen ones, each gets {"all_know": NONE_IS_FROZEN}.
///
/// The outcome is {"finished": true} once all ranks have finished, or else the first {"failure":
/// ERROR}. A report of a wait, a timeout, a mismatch, a deadlock or a BackendError first leads to a
/// survey, in which the coordinator asks every rank for its Status. The answers let it find and
/// describe the fault as the simulator would.
class Coordinator {
 public:
  using Send = std::function<void(int rank, const nlohmann::json& message)>;
  /// Returns the ranks on rank 0's host if there are several other hosts, and none of them
  /// acknowledges what rank 0 sends. Otherwise it returns no ranks.
  using CutOffRanks = std::function<std::vector<int>()>;

  /// A rank counts as frozen once it has left a survey unanswered for `timeout`, or for
  /// `intervals.silence` if that is longer.
  Coordinator(asio::io_context& io, int size, std::chrono::nanoseconds timeout,
              const detail::Intervals& intervals, Send send, CutOffRanks cut_off_ranks = nullptr);

  /// From now on, a BackendError while some ranks are silent is the loss of those ranks. NCCL may
  /// notice a host without power long before the timeout.
  void set_elastic() { elastic_ = true; }

  /// Handles a message from `rank`. Throws if the message is malformed.
  void receive(int rank, const nlohmann::json& message);
  /// Works as fail() does, for a rank whose control connection has ended. That also replaces a
  /// BackendError which is waiting for its survey, since NCCL may notice a dead peer first.
  void lose(int rank, const std::exception_ptr& cause);

 private:
  /// A reported failure that is not announced until a survey has had the chance to explain it.
  struct PendingFailure {
    std::exception_ptr cause;  // Null for a timeout.
    int rank;                  // The rank that reported it.
    std::string call;          // For a timeout, the call that the rank gave up on.
    Clock::time_point since = Clock::now();
  };

  /// Ends the world with `cause`, unless an earlier failure is decided or is waiting for
  /// its survey.
  void fail(const std::exception_ptr& cause);
  /// Starts a survey for `failure`, unless another failure is already pending.
  void defer_failure(PendingFailure failure);
  void begin_survey();
  void end_survey();
  /// Picks the error for the pending failure. A mismatch comes first, then a deadlock, and then the
  /// reported error or a timeout.
  void decide_pending_failure(const Survey& survey);
  /// Ends the world if the survey shows a mismatch, a deadlock, a frozen rank or a hung shutdown.
  void check_for_hang(const Survey& survey);
  /// Ends the world with `error`, unless rank 0's own host is the one that is cut off. That host is
  /// then blamed instead, in an error that begins with `symptom`.
  void decide_timeout(const TimeoutError& error, std::string_view symptom);
  /// Runs `step` after `delay`, in place of any step that was scheduled before.
  void schedule(Clock::duration delay, void (Coordinator::*step)());
  /// Sends the outcome to all ranks, once. A null `failure` means success.
  void decide(const std::exception_ptr& failure);
  /// Counts a rank that knows of the failure or is lost.
  void add_informed(int rank);

  int size_;
  std::chrono::nanoseconds survey_interval_;
  std::chrono::nanoseconds silence_limit_;
  Send send_;
  CutOffRanks cut_off_ranks_;
  Timer timer_;
  // Identifies the latest scheduled step. An earlier timer may have fired before it was replaced.
  std::uint64_t timer_generation_ = 0;
  std::set<int> finished_;
  std::optional<Survey> survey_;  // The survey in progress, if any.
  Clock::time_point last_survey_;
  // For each rank that owes an answer to a survey, the time at which it was asked.
  std::map<int, Clock::time_point> unanswered_since_;
  std::optional<Clock::time_point> all_finished_since_;
  std::optional<PendingFailure> pending_;
  bool elastic_ = false;
  bool decided_ = false;
  std::set<int> informed_;
  bool has_frozen_ = false;
  bool awaits_informed_ = false;
};

}  // namespace rankwise::tcp

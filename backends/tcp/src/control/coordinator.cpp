// This file implements the Coordinator's state machine. The analysis of a survey's answers is
// in survey.cpp.

#include "control/coordinator.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "rankwise/detail/diagnosis/call_errors.hpp"
#include "socket/failure.hpp"
#include "socket/message.hpp"

namespace rankwise::tcp {

using namespace std::chrono_literals;

Coordinator::Coordinator(asio::io_context& io, int size, std::chrono::nanoseconds timeout,
                         const detail::Intervals& intervals, Send send, CutOffRanks cut_off_ranks)
    : size_(size),
      survey_interval_(intervals.survey),
      silence_limit_(std::max(timeout, intervals.silence)),
      send_(std::move(send)),
      cut_off_ranks_(std::move(cut_off_ranks)),
      timer_(io) {}

void Coordinator::receive(int rank, const Json& message) {
  if (message.contains("knows")) {
    // If rank 0 was frozen, the rank has given up on it, and may have stopped its kernels.
    if (!decided_) decide(decode_error(message["knows"]));
    awaits_informed_ = true;
    return add_informed(rank);
  }
  if (decided_) return;
  if (message.contains("failure")) {
    const std::exception_ptr cause = decode_error(message["failure"]);
    const bool deferred = detail::holds<MismatchError>(cause) ||
                          detail::holds<DeadlockError>(cause) || detail::holds<BackendError>(cause);
    deferred ? defer_failure({cause, rank}) : fail(cause);
  } else if (message.contains("overdue")) {
    defer_failure({nullptr, rank, message["overdue"]});
  } else if (message.contains("waiting")) {
    send_(rank, {{"noted", true}});
    if (!survey_ && !pending_ && Clock::now() - last_survey_ > survey_interval_) begin_survey();
  } else if (message.contains("status")) {
    unanswered_since_.erase(rank);
    if (!survey_) return;
    survey_->add(rank, message["status"]);
    if (survey_->complete()) schedule(0s, &Coordinator::end_survey);
  } else if (message.at("finished") == true) {
    finished_.insert(rank);
    if (std::ssize(finished_) == size_ && !pending_) decide(nullptr);
  }
}

void Coordinator::fail(const std::exception_ptr& cause) {
  if (!pending_) decide(cause);
}

void Coordinator::lose(int rank, const std::exception_ptr& cause) {
  if (!pending_ || (detail::holds<BackendError>(pending_->cause) && pending_->rank != rank))
    decide(cause);
  add_informed(rank);
}

void Coordinator::add_informed(int rank) {
  informed_.insert(rank);
  if (std::ssize(informed_) < size_ || !std::exchange(awaits_informed_, false)) return;
  for (int to = size_ - 1; to >= 0; --to) send_(to, {{"all_know", !has_frozen_}});
}

void Coordinator::defer_failure(PendingFailure failure) {
  if (pending_) return;
  pending_ = std::move(failure);
  begin_survey();
}

void Coordinator::begin_survey() {
  survey_.emplace(size_);
  last_survey_ = Clock::now();
  schedule(survey_interval_, &Coordinator::end_survey);
  for (int rank = 0; rank < size_; ++rank) {
    if (unanswered_since_.try_emplace(rank, last_survey_).second) send_(rank, {{"survey", true}});
  }
}

void Coordinator::end_survey() {
  const Survey survey = std::exchange(survey_, std::nullopt).value();
  try {
    pending_ ? decide_pending_failure(survey) : check_for_hang(survey);
  } catch (const std::exception&) {  // The ranks' snapshots contradict each other.
    decide(pending_ && pending_->cause ? pending_->cause : std::current_exception());
  }
}

void Coordinator::decide_pending_failure(const Survey& survey) {
  if (const std::optional<detail::CollectiveMismatch> found = survey.mismatch()) {
    // Some members have yet to make the call. They get one survey interval to do so, so that the
    // error can describe their calls too.
    if (!found->all_members && Clock::now() - pending_->since < survey_interval_)
      return schedule(10ms, &Coordinator::begin_survey);
    return decide(std::make_exception_ptr(found->error));
  }
  if (elastic_ && detail::holds<BackendError>(pending_->cause) && !survey.complete()) {
    const std::vector<int> silent = survey.silent_ranks();
    return decide(std::make_exception_ptr(
        detail::MembershipChange(fmt::format("rank {} was lost: it does not answer, and {}",
                                             silent.front(), detail::text_of(pending_->cause)),
                                 silent)));
  }
  if (detail::holds<MismatchError>(pending_->cause) || detail::holds<BackendError>(pending_->cause))
    return decide(pending_->cause);
  if (const std::optional<DeadlockError> error = survey.deadlock())
    return decide(survey.blame_exits(std::make_exception_ptr(*error)));
  if (pending_->cause) return decide(survey.blame_exits(pending_->cause));
  decide_timeout(survey.timeout(pending_->rank, pending_->call),
                 fmt::format("rank {} gave up on {}", pending_->rank, pending_->call));
}

void Coordinator::check_for_hang(const Survey& survey) {
  if (const std::optional<detail::CollectiveMismatch> found = survey.mismatch())
    return decide(std::make_exception_ptr(found->error));
  if (const std::optional<DeadlockError> error = survey.deadlock())
    return decide(survey.blame_exits(std::make_exception_ptr(*error)));

  // Ranks that have finished wait without a deadline of their own, so the coordinator must time out
  // for them.
  const Clock::time_point now = Clock::now();
  std::vector<int> silent;
  for (const auto& [rank, since] : unanswered_since_) {
    if (now - since > silence_limit_) silent.push_back(rank);
  }
  if (!all_finished_since_ && survey.all_finished()) all_finished_since_ = now;
  if (!silent.empty() || now - all_finished_since_.value_or(now) > silence_limit_)
    decide_timeout(survey.shutdown_timeout(silent), "the world cannot end");
}

void Coordinator::decide_timeout(const TimeoutError& error, std::string_view symptom) {
  const std::vector<int> own = cut_off_ranks_ ? cut_off_ranks_() : std::vector<int>();
  // Bytes are also unacknowledged for a moment on a healthy link, but its rank then has answered.
  if (own.empty() || std::ssize(unanswered_since_) + std::ssize(own) < size_)
    return decide(std::make_exception_ptr(error));
  decide(std::make_exception_ptr(
      TimeoutError(fmt::format("timeout: {}, as the host of {} is cut off\n"
                               "note: no other host acknowledges what rank 0 sends",
                               symptom, detail::name_ranks(own)),
                   own)));
}

void Coordinator::schedule(Clock::duration delay, void (Coordinator::*step)()) {
  timer_.expires_after(delay);
  timer_.async_wait([this, step, generation = ++timer_generation_](const ErrorCode&) {
    if (generation == timer_generation_ && !decided_) (this->*step)();
  });
}

void Coordinator::decide(const std::exception_ptr& failure) {
  if (std::exchange(decided_, true)) return;
  for (const auto& [rank, since] : unanswered_since_) {
    if (Clock::now() - since >= survey_interval_ && informed_.insert(rank).second)
      has_frozen_ = true;
  }
  const Json outcome =
      failure ? Json{{"failure", encode_error(failure, 0)}} : Json{{"finished", true}};
  // Rank 0 is told last, because its process may then exit at once.
  for (int rank = size_ - 1; rank >= 0; --rank) send_(rank, outcome);
}

}  // namespace rankwise::tcp

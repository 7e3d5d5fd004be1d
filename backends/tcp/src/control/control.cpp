// This file implements control.hpp. Rank 0 exchanges the same messages with its own Coordinator as
// the other ranks do, but by direct calls.

#include "control/control.hpp"

#include <fmt/format.h>

#include "rankwise/detail/config/launcher.hpp"
#include "rankwise/detail/config/launcher_files.hpp"
#include "rankwise/detail/diagnosis/call_errors.hpp"
#include "socket/failure.hpp"
#include "socket/message.hpp"
#include "socket/sockets.hpp"

namespace rankwise::tcp {
namespace {

std::exception_ptr silent_coordinator_error(std::string_view context) {
  return std::make_exception_ptr(TimeoutError(
      fmt::format("timeout: rank 0 does not answer, so it is frozen or cut off; {}", context),
      {0}));
}

}  // namespace

Control::Control(asio::io_context& io, int rank, std::chrono::nanoseconds timeout,
                 const detail::Intervals& intervals, std::map<int, Socket>&& sockets)
    : rank_(rank),
      timeout_(timeout),
      intervals_(intervals),
      ticker_(io, Clock::time_point::max()),
      outcome_timer_(io),
      acknowledgement_timer_(io) {
  ticker_.async_wait([](const ErrorCode&) {});
  if (rank == 0) {
    const auto send = [this](int to, const Json& message) {
      to == 0 ? handle_coordinator_message(message) : sockets_.at(to).send(message);
    };
    coordinator_.emplace(io, sockets.size() + 1, timeout, intervals, send,
                         [this] { return cut_off_ranks(); });
  }
  for (auto& entry : sockets) {
    limit_retransmission_delay(entry.second, timeout);
    sockets_.try_emplace(entry.first, std::move(entry.second),
                         [this, peer = entry.first](const ErrorCode& error, const Json& message) {
                           receive(peer, error, message);
                         });
  }
}

void Control::set_elastic() {
  elastic_ = true;
  if (coordinator_) coordinator_->set_elastic();
}

void Control::receive(int peer, const ErrorCode& error, const Json& message) {
  std::exception_ptr cause;
  try {
    if (!error)
      return coordinator_ ? coordinator_->receive(peer, message)
                          : handle_coordinator_message(message);
    cause = std::make_exception_ptr(lost_peer_error(peer, error));
  } catch (const std::exception&) {
    cause = std::make_exception_ptr(protocol_error(peer, "a malformed control message"));
  }
  if (coordinator_) return coordinator_->lose(peer, cause);
  coordinator_lost_ = true;
  set_outcome(cause);
}

void Control::handle_coordinator_message(const Json& message) {
  unanswered_since_.reset();
  if (message.contains("survey")) {
    send_to_coordinator({{"status", encode_status(status_provider_())}});
  } else if (message.contains("all_know")) {
    end_acknowledgement(message["all_know"]);
  } else if (!message.contains("noted")) {
    set_outcome(message.contains("finished") ? nullptr : decode_error(message.at("failure")));
  }
}

// The kernel of a frozen process still acknowledges what it is sent, so unacknowledged bytes show a
// cut. With only one other host, nothing tells which of the two is cut off.
std::vector<int> Control::cut_off_ranks() {
  std::vector<int> own{0};
  std::set<asio::ip::address> other_hosts;
  for (auto& [peer, connection] : sockets_) {
    Socket& socket = connection.socket();
    if (is_local(socket)) {
      own.push_back(peer);
      continue;
    }
    ErrorCode error;
    other_hosts.insert(socket.remote_endpoint(error).address());
    if (error || !has_unacknowledged_bytes(socket)) return {};
  }
  return other_hosts.size() > 1 ? own : std::vector<int>();
}

bool Control::has_undelivered_messages() {
  if (!coordinator_) return false;
  for (auto& [peer, connection] : sockets_) {
    Socket& socket = connection.socket();
    ErrorCode closed;
    socket.remote_endpoint(closed);
    if (!closed && !is_local(socket) && has_unacknowledged_bytes(socket)) return true;
  }
  return false;
}

void Control::send_to_coordinator(const Json& message) {
  coordinator_ ? coordinator_->receive(0, message) : sockets_.at(0).send(message);
}

void Control::report_finished() { send_to_coordinator({{"finished", true}}); }

void Control::report_failure(const std::exception_ptr& error) {
  const std::exception_ptr cause = as_backend_error(error, rank_);
  const Json encoded = encode_error(cause, rank_);
  send_to_coordinator({{"failure", encoded}});
  // If no outcome arrives, a peer that seems lost has most likely given up on rank 0 before this
  // rank did. The fallback then blames rank 0 instead of that peer.
  const bool blames_other_rank =
      detail::holds<PeerError>(cause) && !detail::is_failure_of(rank_, cause);
  // In an elastic job, an error of the network is taken for a sign of rank 0's loss too.
  const bool may_show_loss = elastic_ && detail::holds<BackendError>(cause);
  expect_outcome(intervals_.silence,
                 blames_other_rank || may_show_loss
                     ? silent_coordinator_error("and " + encoded["text"].get<std::string>())
                     : decode_error(encoded));
}

void Control::report_waiting() {
  const Clock::time_point now = Clock::now();
  if (!unanswered_since_) {
    unanswered_since_ = now;
  } else if (!coordinator_ && now - *unanswered_since_ > std::max(timeout_, intervals_.silence)) {
    return set_outcome(silent_coordinator_error(fmt::format("rank {} gave up waiting", rank_)));
  }
  send_to_coordinator({{"waiting", true}});
}

void Control::report_overdue(const std::string& call) {
  send_to_coordinator({{"overdue", call}});
  expect_outcome(3 * intervals_.survey,
                 silent_coordinator_error(fmt::format("rank {} gave up on {}", rank_, call)));
}

// If rank 0 is lost, nobody collects the answers. Every rank then sees its connection end, and the
// time limit lets that happen on all of them.
void Control::acknowledge_failure(std::function<void(bool)> done) {
  on_acknowledged_ = std::move(done);
  acknowledgement_timer_.expires_after(intervals_.survey);
  acknowledgement_timer_.async_wait(
      [this](const ErrorCode&) { end_acknowledgement(coordinator_lost_); });
  send_to_coordinator({{"knows", encode_error(failure_, rank_)}});
}

void Control::end_acknowledgement(bool all_answer) {
  if (on_acknowledged_) std::exchange(on_acknowledged_, nullptr)(all_answer);
}

void Control::expect_outcome(std::chrono::nanoseconds limit, const std::exception_ptr& fallback) {
  if (coordinator_ || std::exchange(expects_outcome_, true)) return;
  outcome_timer_.expires_after(limit);
  outcome_timer_.async_wait([this, fallback](const ErrorCode&) { set_outcome(fallback); });
}

void Control::set_outcome(const std::exception_ptr& failure) {
  if (std::exchange(has_outcome_, true)) return;
  failure_ = elastic_ ? detail::timeout_as_loss(failure) : detail::loss_as_peer_error(failure);
  if (elastic_) return;  // The launcher does not know the ranks of a generation.
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const PeerError& error) {
    if (!error.ranks().empty()) detail::blame_process(error.ranks().front());
  } catch (...) {  // NOLINT(bugprone-empty-catch): only a PeerError names a rank that has failed.
  }
}

}  // namespace rankwise::tcp

// This file implements enrolment.hpp. The first failure is sent to all ranks that have joined, and
// to those that join shortly after it.

#include "bootstrap/enrolment.hpp"

#include <fmt/format.h>

#include "handshake/handshake_acceptor.hpp"
#include "rankwise/detail/backend/compare_configs.hpp"
#include "rankwise/detail/diagnosis/call_errors.hpp"
#include "rankwise/detail/util/units.hpp"
#include "socket/failure.hpp"

namespace rankwise::tcp {
namespace {

/// Rank 0 keeps accepting for this long after a failure, so that ranks that start a moment later
/// learn of it too.
constexpr std::chrono::seconds kLinger{1};

void send_failure(Socket& socket, const std::exception_ptr& cause) {
  write_message(socket, {{"failure", encode_error(cause, 0)}});
}

}  // namespace

void Enrolment::run(asio::io_context& io, Acceptor& acceptor, const Credentials& credentials,
                    std::chrono::nanoseconds timeout, const std::string& address) {
  const HandshakeAcceptor handshake_acceptor(acceptor, credentials, size_,
                                             [&](const Json& first_message, Socket& socket) {
                                               admit(first_message.get<RankInfo>(), socket);
                                             });
  if (!run_until(io, Clock::now() + timeout, [&] { return failure_ || arrivals_ == size_; })) {
    const std::vector<int> missing = missing_ranks();
    const std::string& refusal = handshake_acceptor.last_refusal();
    fail(std::make_exception_ptr(
        TimeoutError(fmt::format("timeout: {} did not join rank 0 within {} (rendezvous at {}){}{}",
                                 detail::format_ranks(missing), detail::format_duration(timeout),
                                 address, refusal.empty() ? "" : "; ", refusal),
                     missing)));
  } else if (!failure_) {
    compare_settings();
  } else if (!restarts_overlap_ || !detail::holds<PeerError>(failure_)) {
    // Late ranks are told of the failure too. That is left out after a loss that restarts the job,
    // since a rank of the next attempt would get an error that is not its own.
    run_until(io, Clock::now() + kLinger, [&] { return arrivals_ >= size_; });
  }
  if (failure_) std::rethrow_exception(failure_);
  running_.reset();
  for (auto& [rank, socket] : sockets_) socket.cancel();
}

void Enrolment::admit(const RankInfo& info, Socket& socket) {
  ++arrivals_;
  const auto refuse = [&](const std::string& reason) {
    fail(std::make_exception_ptr(ConfigError(
        reason +
        "; if these are two jobs, give each a RANKWISE_JOB_ID or a MASTER_PORT of its own")));
  };
  if (info.size != size_ || info.rank < 0 || info.rank >= size_) {
    refuse(fmt::format("{} is rank {} in a world of {}, but rank 0's world has {} ranks",
                       info.process, info.rank, info.size, size_));
  } else if (!infos_.try_emplace(info.rank, info).second) {
    refuse(fmt::format("rank {} is claimed twice: by {} and by {}", info.rank,
                       infos_.at(info.rank).process, info.process));
  }
  if (failure_) return send_failure(socket, failure_);
  // A rank sends nothing more until it has the roster, so a readable socket means that the rank
  // has disconnected.
  sockets_.emplace(info.rank, std::move(socket))
      .first->second.async_wait(
          Socket::wait_read,
          [this, rank = info.rank, running = std::weak_ptr(running_)](const ErrorCode& error) {
            if (!error && !running.expired())
              fail(std::make_exception_ptr(lost_peer_error(rank, asio::error::eof)));
          });
}

// This waits until all ranks have joined, so that even the slowest gets the error.
void Enrolment::compare_settings() {
  std::vector<std::map<std::string, std::string>> by_rank;
  by_rank.reserve(infos_.size());
  for (auto& [rank, info] : infos_) by_rank.push_back(std::exchange(info.settings, {}));
  if (const std::optional<ConfigError> error = detail::find_differing_setting(std::move(by_rank)))
    fail(std::make_exception_ptr(*error));
}

void Enrolment::fail(std::exception_ptr cause) {
  if (failure_) return;
  failure_ = std::move(cause);
  for (auto& [rank, socket] : sockets_) send_failure(socket, failure_);
}

std::vector<int> Enrolment::missing_ranks() const {
  std::vector<int> ranks;
  for (int rank = 1; rank < size_; ++rank) {
    if (!sockets_.contains(rank)) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace rankwise::tcp

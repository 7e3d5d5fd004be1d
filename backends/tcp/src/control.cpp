#include "control.hpp"

#include "failure.hpp"
#include "message.hpp"

namespace rankwise::tcp {
namespace {

/// If rank 0 is frozen, no verdict comes, and a rank's own error has to do.
constexpr std::chrono::seconds kPatience{5};

}  // namespace

Control::Control(asio::io_context& io, int rank, std::map<int, Socket> sockets)
    : rank_(rank), sockets_(std::move(sockets)), patience_(io) {
  for (const auto& [peer, socket] : sockets_) listen(peer);
}

void Control::listen(int peer) {
  read_message(sockets_.at(peer), kMaxMessageBytes,
               [this, peer](const ErrorCode& error, const Json& message) {
                 if (error) return decide(std::make_exception_ptr(lost(peer, error)));
                 handle(message);
                 listen(peer);
               });
}

// Reports and verdicts look alike: {"failure": ...} or {"finished": true}.
void Control::handle(const Json& message) {
  if (message.contains("failure")) {
    decide(decode_error(message.at("failure")));
  } else if (rank_ == 0) {
    count_finished();
  } else {
    decide(nullptr);
  }
}

void Control::report_finished() {
  if (rank_ == 0) return count_finished();
  write_message(sockets_.at(0), {{"finished", true}});
}

void Control::report_failure(const std::exception_ptr& cause) {
  const Json encoded = encode_error(cause, rank_);
  if (rank_ == 0) return decide(decode_error(encoded));
  write_message(sockets_.at(0), {{"failure", encoded}});
  patience_.expires_after(kPatience);
  patience_.async_wait([this, encoded](const ErrorCode&) { decide(decode_error(encoded)); });
}

void Control::count_finished() {
  if (++finished_ == sockets_.size() + 1) decide(nullptr);
}

void Control::decide(const std::exception_ptr& failure) {
  if (std::exchange(has_verdict_, true)) return;
  failure_ = failure;
  if (rank_ != 0) return;
  const Json verdict =
      failure ? Json{{"failure", encode_error(failure, 0)}} : Json{{"finished", true}};
  for (auto& [peer, socket] : sockets_) write_message(socket, verdict);
}

}  // namespace rankwise::tcp

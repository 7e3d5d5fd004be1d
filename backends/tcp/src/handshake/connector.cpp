// This file implements connector.hpp. Each attempt has a time limit of its own, so that one silent
// address does not keep a rank from trying the others.

#include "handshake/connector.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <boost/asio/steady_timer.hpp>
#include <memory>

namespace rankwise::tcp {

bool Connector::retry(const std::function<bool()>& attempt) {
  using namespace std::chrono_literals;
  for (auto pause = 1ms;; pause = std::min(2 * pause, kLongestPause)) {
    failures_.clear();
    if (attempt()) return true;
    asio::steady_timer timer(io_, pause);
    const auto expired = std::make_shared<bool>();
    timer.async_wait([expired](const ErrorCode&) { *expired = true; });
    run_until(io_, deadline_, [&] { return *expired; });
    // An attempt with no time left would hide the real reason behind a timeout.
    if (Clock::now() + pause >= deadline_) return false;
  }
}

bool Connector::connect(Socket& socket, const Endpoint& endpoint) {
  const ErrorCode error =
      try_connect(io_, socket, endpoint, std::min(deadline_, Clock::now() + kConnectLimit));
  if (error) note(fmt::format("{}: {}", format_endpoint(endpoint), error.message()));
  return !error;
}

HandshakeResult Connector::join(Socket& socket, const Endpoint& endpoint,
                                const Credentials& credentials) {
  if (!connect(socket, endpoint)) return {HandshakeResult::Kind::Failed, failures_.back()};
  HandshakeResult result = client_handshake(io_, socket, credentials,
                                            std::min(deadline_, Clock::now() + kHandshakeLimit));
  if (!result.accepted()) note(fmt::format("{}: {}", format_endpoint(endpoint), result.reason));
  return result;
}

std::string Connector::failures() const { return fmt::format("{}", fmt::join(failures_, "; ")); }

}  // namespace rankwise::tcp

// This file implements failure.hpp. An error's type is found by dynamic_cast, and travels as
// a name.

#include "socket/failure.hpp"

#include <fmt/format.h>

#include <array>
#include <nlohmann/json.hpp>

#include "rankwise/detail/config/config_support.hpp"
#include "socket/rank_runs.hpp"

namespace rankwise::tcp {
namespace {

constexpr std::size_t kMaxTextBytes = std::size_t{16} << 10;

struct ErrorType {
  std::string_view name;
  bool (*matches)(const Error*);
  std::exception_ptr (*make)(const std::string&, std::vector<int>);
};

template <class E>
constexpr ErrorType type(std::string_view name) {
  return {name, [](const Error* error) { return dynamic_cast<const E*>(error) != nullptr; },
          [](const std::string& text, std::vector<int> ranks) {
            return std::make_exception_ptr(E(text, std::move(ranks)));
          }};
}

// A class must come before its base. Error matches every error, and stands in for unknown names.
constexpr std::array kTypes{type<ConfigError>("config"),
                            type<UsageError>("usage"),
                            type<MismatchError>("mismatch"),
                            type<DeadlockError>("deadlock"),
                            type<RaceError>("race"),
                            type<detail::MembershipChange>("lost"),
                            type<PeerError>("peer"),
                            type<TimeoutError>("timeout"),
                            type<BackendError>("backend"),
                            type<NumericError>("numeric"),
                            type<Error>("error")};

nlohmann::json encode(const Error& error) {
  const auto* found =
      std::ranges::find_if(kTypes, [&](const ErrorType& type) { return type.matches(&error); });
  return {{"type", found->name},
          {"text", std::string_view(error.what()).substr(0, kMaxTextBytes)},
          {"ranks", encode_ranks(error.ranks())}};
}

std::string_view hint_for(const ErrorCode& error) {
  if (error != asio::error::no_descriptors) return "";
  return "; raise the limit on file descriptors, which `ulimit -Hn` shows";
}

}  // namespace

detail::MembershipChange lost_peer_error(int rank, const ErrorCode& error) {
  // Which of these a death causes depends only on what was unread or being written at the time.
  const bool closed = error == asio::error::eof || error == asio::error::connection_reset ||
                      error == asio::error::broken_pipe;
  return detail::MembershipChange(
      fmt::format(
          "rank {} was lost: {}", rank,
          closed ? "its connection closed, as when a process exits or is killed" : error.message()),
      {rank});
}

PeerError protocol_error(int rank, std::string_view what_it_sent) {
  return PeerError(fmt::format("rank {} broke the protocol: it sent {}", rank, what_it_sent),
                   {rank});
}

std::exception_ptr as_backend_error(const std::exception_ptr& error, int rank) {
  try {
    std::rethrow_exception(error);
  } catch (const boost::system::system_error& refusal) {
    return std::make_exception_ptr(BackendError(
        fmt::format("rank {}: {}{}", rank, refusal.what(), hint_for(refusal.code())), {rank}));
  } catch (...) {
    return error;
  }
}

BackendError dial_error(int rank, int peer, const ErrorCode& error) {
  return BackendError(fmt::format("rank {} cannot connect to rank {}: {}{}", rank, peer,
                                  error.message(), hint_for(error)),
                      {rank});
}

nlohmann::json encode_error(const std::exception_ptr& error, int rank) {
  try {
    std::rethrow_exception(error);
  } catch (const Error& known) {
    return encode(known);
  } catch (const std::exception& other) {
    return encode(PeerError(fmt::format("rank {} failed: {}", rank, other.what()), {rank}));
  }
}

std::exception_ptr decode_error(const nlohmann::json& encoded) {
  const auto* found =
      std::ranges::find(kTypes, encoded.at("type").get<std::string>(), &ErrorType::name);
  return (found == kTypes.end() ? kTypes.back() : *found)
      .make(encoded.at("text").get<std::string>(),
            decode_ranks(encoded.at("ranks"), detail::kMaxWorldSize));
}

}  // namespace rankwise::tcp

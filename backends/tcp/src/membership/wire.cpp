// This file implements wire.hpp. The names of the messages' fields are their JSON keys, and a field
// without a value is left out.

#include "membership/wire.hpp"

#include <fmt/format.h>

#include <sstream>

namespace rankwise::detail {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Peer, address, id)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(View, number, members, next_id, commits)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Report, kind, blamed, commits, error, preemption)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Decision, kind, reason, bad_config, preemption)

}  // namespace rankwise::detail

namespace rankwise::tcp {
namespace {

template <class T>
void write_optional(Json& json, const char* key, const std::optional<T>& value) {
  if (value) json[key] = *value;
}

template <class T>
void read_optional(const Json& json, const char* key, std::optional<T>& value) {
  if (json.contains(key)) value = json[key].get<T>();
}

}  // namespace

std::string MemberAddress::text() const {
  return fmt::format("{} {} {} {} {}", host, port, world_port, process, token);
}

MemberAddress MemberAddress::parse(const std::string& text) {
  MemberAddress address;
  std::istringstream words(text);
  words >> address.host >> address.port >> address.world_port >> address.process >> address.token;
  return words ? address : MemberAddress();
}

Json encode_membership(const detail::MembershipMessage& message) {
  Json json{{"kind", message.kind},
            {"from", message.from},
            {"number", message.number},
            {"round", message.round},
            {"accepted_round", message.accepted_round},
            {"settings", message.settings},
            {"waited", message.waited.count()}};
  write_optional(json, "report", message.report);
  write_optional(json, "view", message.view);
  write_optional(json, "end", message.end);
  return json;
}

detail::MembershipMessage decode_membership(const Json& json) {
  detail::MembershipMessage message;
  json.at("kind").get_to(message.kind);
  json.at("from").get_to(message.from);
  json.at("number").get_to(message.number);
  json.at("round").get_to(message.round);
  json.at("accepted_round").get_to(message.accepted_round);
  json.at("settings").get_to(message.settings);
  message.waited = std::chrono::nanoseconds(json.at("waited").get<std::int64_t>());
  read_optional(json, "report", message.report);
  read_optional(json, "view", message.view);
  read_optional(json, "end", message.end);
  return message;
}

}  // namespace rankwise::tcp

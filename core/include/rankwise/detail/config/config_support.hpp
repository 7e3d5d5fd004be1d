// The internal side of Config: its limits, its validation, and the parsing of network addresses.
// Core and the layers above it may use this header, which is not installed.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "rankwise/config.hpp"
#include "rankwise/detail/enum_names.hpp"

namespace rankwise::detail {

constexpr int kMaxWorldSize = 1 << 20;
constexpr std::string_view kDefaultCluster = "h100";
constexpr std::int64_t kMinTraceBytes = 4096;  ///< The smallest allowed `trace_limit`, per rank.

/// Returns the values that the key `backend` accepts: the built-in backends, and those that the
/// user registered in `outside`. Throws a ConfigError if one of those is invalid.
std::vector<std::string> backend_names(const Backends& outside);
/// Returns the values that the key `device` accepts.
std::vector<std::string> device_names();

/// Throws a ConfigError for the first field that is out of range.
void validate(const Config& config);
/// Does the same for a cluster. Errors put `prefix`, such as "sim.cluster.", before each key.
void validate(const Cluster& cluster, const std::string& prefix);

/// Returns how many ids the members of a simulated world of that size can have. In an elastic job,
/// each restart of such a member adds the id of one newcomer.
int count_member_ids(const Config& config, int size);

inline int ranks_per_node(const Config::Sim& sim) {
  return sim.ranks_per_node.value_or(sim.cluster.ranks_per_node);
}

/// Returns the same JSON as Config::to_json(), but on one line and without default values.
std::string brief_json(const Config& config);

/// Returns, by key, the values that all ranks of a job must have in common, in a form that is equal
/// whenever the meaning is. `config` must come from resolve(). The world size and NCCL's options
/// are compared elsewhere.
std::map<std::string, std::string> shared_settings(const Config& config);

/// The name of each kind of fault, as a config spells it.
constexpr auto kFaultKinds = std::to_array<EnumName<Fault::Kind>>({
    {Fault::Kind::Crash, "crash"},
    {Fault::Kind::Stall, "stall"},
    {Fault::Kind::SlowRank, "slow_rank"},
    {Fault::Kind::SlowLink, "slow_link"},
    {Fault::Kind::CutLink, "cut_link"},
    {Fault::Kind::FlipBit, "flip_bit"},
    {Fault::Kind::Restart, "restart"},
    {Fault::Kind::Partition, "partition"},
    {Fault::Kind::Preempt, "preempt"},
});

struct Address {
  std::string host;
  std::uint16_t port = 0;
};

/// Parses "host:port" or "[IPv6]:port". Throws a ConfigError that begins with `source`, which names
/// the key or variable that the text came from.
Address parse_address(std::string_view text, std::string_view source);
std::string format_address(const Address& address);

/// Returns whether the config's device is one that only the simulator has.
inline bool has_virtual_gpus(const Config& config) {
  return config.device == "virtual" || config.device == "meta";
}

}  // namespace rankwise::detail

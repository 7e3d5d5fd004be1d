// Validates a Config, whether it was parsed from JSON or built in code. It also lists the values
// that ranks must share. config_support.hpp declares these functions.

#include "rankwise/config.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "config/mesh_axes.hpp"
#include "config/require_value.hpp"
#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/config/ignored_checks.hpp"
#include "rankwise/detail/text.hpp"
#include "rankwise/detail/util/units.hpp"
#include "util/choices.hpp"

namespace rankwise::detail {
namespace {

using namespace std::chrono_literals;

void require_one_of(std::string_view key, const std::string& value, const Choices& choices) {
  if (std::ranges::find(choices, value) == choices.end())
    require_value(false, key, quote(value), one_of(value, choices));
}

void require_duration(std::string_view key, std::chrono::nanoseconds value) {
  require_value(value >= 0s && value <= 10'000h, key, format_duration(value), "from 0 to 10000h");
}

/// Checks that a fault has the keys that its kind needs, and none that its kind would ignore.
void validate_keys(const Fault& fault, const std::string& path) {
  using enum Fault::Kind;
  const std::optional<std::string_view> kind = find_name(kFaultKinds, fault.kind);
  require_value(kind.has_value(), path + ".kind", static_cast<std::size_t>(fault.kind),
                "a Fault::Kind");
  const auto allow = [&](std::string_view key, bool given, bool allowed) {
    if (!given || allowed) return;
    throw ConfigError(
        fmt::format("{} has {}, which a {} does not take", quote(path), quote(key), *kind));
  };
  const bool slows = fault.kind == SlowRank || fault.kind == SlowLink;
  allow("duration", fault.duration.has_value(),
        fault.kind != Crash && fault.kind != FlipBit && fault.kind != Preempt);
  allow("peer", fault.peer.has_value(), fault.kind == SlowLink || fault.kind == CutLink);
  allow("factor", fault.factor.has_value(), slows);
  allow("bit", fault.bit.has_value(), fault.kind == FlipBit);
  allow("side", !fault.side.empty(), fault.kind == Partition);
  if (slows && !fault.factor) {
    throw ConfigError(fmt::format("{} needs a \"factor\": how many times as slow", quote(path)));
  }
  std::vector<std::string_view> triggers;
  if (fault.at_call) triggers.emplace_back("at_call");
  if (fault.at_time) triggers.emplace_back("at_time");
  if (fault.at_message) triggers.emplace_back("at_message");
  if (triggers.size() > 1) {
    throw ConfigError(fmt::format("{} has both {} and {}; keep one", quote(path),
                                  quote(triggers[0]), quote(triggers[1])));
  }
}

void validate_fault(const Fault& fault, const std::string& path, int size) {
  validate_keys(fault, path);
  const std::string ranks = fmt::format("from 0 to {}", size - 1);
  require_value(fault.rank >= 0 && fault.rank < size, path + ".rank", fault.rank, ranks);
  const auto require_other_rank = [&](const std::string& key, int other) {
    require_value(other >= 0 && other < size && other != fault.rank, key, other,
                  other == fault.rank ? "another rank" : ranks);
  };
  if (fault.peer) require_other_rank(path + ".peer", *fault.peer);
  std::set<int> side;
  for (const int other : fault.side) {
    require_other_rank(fmt::format("{}.side[{}]", path, side.size()), other);
    if (!side.insert(other).second)
      throw ConfigError(fmt::format("{} lists rank {} twice", quote(path + ".side"), other));
  }
  require_value(fault.at_message.value_or(1) >= 1, path + ".at_message",
                fault.at_message.value_or(1), "at least 1");
  require_value(fault.at_call.value_or(1) >= 1, path + ".at_call", fault.at_call.value_or(1),
                "at least 1");
  require_value(fault.bit.value_or(0) >= 0, path + ".bit", fault.bit.value_or(0), "at least 0");
  require_duration(path + ".at_time", fault.at_time.value_or(0s));
  require_duration(path + ".duration", fault.duration.value_or(0s));
  const double factor = fault.factor.value_or(1);
  require_value(factor >= 1 && factor <= 1e9, path + ".factor", factor, "from 1 to 1e9");
}

void validate_play(const Config::Sim& sim, int size) {
  std::set<int> played;
  for (const int rank : sim.play) {
    require_range(fmt::format("sim.play[{}]", played.size()), rank, 0, size - 1);
    if (!played.insert(rank).second)
      throw ConfigError(fmt::format("\"sim.play\" lists rank {} twice", rank));
  }
  for (std::size_t i = 0; i < sim.faults.size() && !played.empty(); ++i) {
    require_value(played.contains(sim.faults[i].rank), fmt::format("sim.faults[{}].rank", i),
                  sim.faults[i].rank, "one of the ranks in \"sim.play\"");
  }
}

void validate_sim(const Config::Sim& sim, int size, int ids) {
  detail::validate(sim.cluster, "sim.cluster.");
  require_range("sim.ranks_per_node", ranks_per_node(sim), 1, kMaxWorldSize);
  require_value(sim.jitter >= 0 && sim.jitter <= 1000, "sim.jitter", sim.jitter, "from 0 to 1000");
  require_value(sim.stuck_after >= 1ms && sim.stuck_after <= 10'000h, "sim.stuck_after",
                format_duration(sim.stuck_after), "from 1ms to 10000h");
  for (std::size_t i = 0; i < sim.faults.size(); ++i) {
    validate_fault(sim.faults[i], fmt::format("sim.faults[{}]", i), ids);
  }
  validate_ignored(sim.ignore);
  validate_play(sim, size);
}

void validate_elastic(const Config::Elastic& elastic) {
  require_range("elastic.min_size", elastic.min_size, 1, kMaxWorldSize);
  const int max_size = elastic.max_size.value_or(kMaxWorldSize);
  require_range("elastic.max_size", max_size, elastic.min_size, kMaxWorldSize);
}

void require_cluster_capacity(const Config::Sim& sim, int size) {
  if (!sim.cluster.nodes) return;
  const std::int64_t per_node = ranks_per_node(sim);
  require_value(
      size <= *sim.cluster.nodes * per_node, "world_size", size,
      fmt::format("at most the cluster's {} nodes of {} ranks", *sim.cluster.nodes, per_node));
}

}  // namespace

Choices backend_names(const Backends& outside) {
  Choices names{"sim", "tcp", "nccl"};
  for (const auto& [name, connect] : outside) {
    if (!connect) throw ConfigError(fmt::format("the backend {} has no function", quote(name)));
    if (name.empty() || std::ranges::find(names, name) != names.end()) {
      throw ConfigError(fmt::format("an outside backend cannot be named {}", quote(name)));
    }
    names.push_back(name);
  }
  return names;
}

Choices device_names() { return {"auto", "cpu", "cuda", "virtual", "meta"}; }

int count_member_ids(const Config& config, int size) {
  std::multiset<int> restarted;
  for (const Fault& fault : config.sim.faults) {
    if (config.elastic && fault.kind == Fault::Kind::Restart) restarted.insert(fault.rank);
  }
  int ids = size;
  for (const int id : restarted) {
    if (id < ids && ids < kMaxWorldSize) ++ids;
  }
  return ids;
}

void validate(const Config& config) {
  const Choices backends = backend_names(config.backends);
  if (!config.backend.empty()) require_one_of("backend", config.backend, backends);
  require_one_of("device", config.device, device_names());

  const int size = config.world_size.value_or(kMaxWorldSize);
  require_range("world_size", size, 1, kMaxWorldSize);
  require_range("rank", config.rank.value_or(0), 0, size - 1);
  require_value(config.timeout > 0s && config.timeout <= 10'000h, "timeout",
                format_duration(config.timeout), "above 0 and at most 10000h");
  if (const auto error = find_mesh_error(config.mesh, config.world_size);
      error && !config.mesh.empty()) {
    throw ConfigError(
        fmt::format("\"mesh\" is {}, but {}", shorten(axes_text(config.mesh), 200), *error));
  }

  if (config.elastic) validate_elastic(*config.elastic);

  // The same file may run on another backend, with fewer ranks than its faults refer to.
  const int sim_size = config.backend == "sim" ? size : kMaxWorldSize;
  validate_sim(config.sim, sim_size, count_member_ids(config, sim_size));
  if (config.backend == "sim") require_cluster_capacity(config.sim, config.world_size.value_or(1));
  const bool plays =
      !config.sim.play.empty() && (config.backend.empty() || config.backend == "sim");
  if (plays && !config.backend.empty() && config.device != "meta") {
    throw ConfigError(fmt::format(
        "\"sim.play\" needs the device \"meta\", as the other ranks' values are unknown, but "
        "\"device\" is {}",
        quote(config.device)));
  }
  const std::int64_t min_trace_limit =
      kMinTraceBytes * (plays ? std::ssize(config.sim.play) : config.world_size.value_or(1));
  require_value(config.trace.empty() || config.trace_limit >= min_trace_limit, "trace_limit",
                config.trace_limit, fmt::format("at least {} bytes for each rank", kMinTraceBytes));
  if (!config.tcp.address.empty()) parse_address(config.tcp.address, "\"tcp.address\"");
}

std::map<std::string, std::string> shared_settings(const Config& config) {
  std::vector<Mesh::Axis> axes = config.mesh;
  for (Mesh::Axis& axis : axes) {
    if (axis.size == kRemainingRanks)
      axis.size = config.world_size.value_or(1) / product_of_sizes(config.mesh);
  }
  return {{"backend", quote(config.backend)},
          {"mesh", axes_text(axes)},
          {"seed", std::to_string(config.seed)}};
}

}  // namespace rankwise::detail

// Validates a Cluster, and implements the built-in presets. Each preset is parsed once, on first
// use, from the texts that the build embeds in preset_texts.hpp.

#include "rankwise/cluster.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <mutex>

#include "config/cluster_json.hpp"
#include "config/require_value.hpp"
#include "preset_texts.hpp"
#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/config/gpu_tuning.hpp"
#include "rankwise/detail/config/tuning.hpp"
#include "rankwise/detail/text.hpp"
#include "rankwise/detail/util/units.hpp"

namespace rankwise {
namespace {

using namespace std::chrono_literals;
using detail::require_value;

void require_count(const std::string& key, int count) {
  detail::require_range(key, count, 1, detail::kMaxWorldSize);
}

void require_latency(const std::string& key, std::chrono::nanoseconds latency) {
  require_value(latency >= 0s && latency <= 1h, key, detail::format_duration(latency),
                "from 0 to 1h");
}

void require_bandwidth(const std::string& key, double bandwidth) {
  require_value(bandwidth >= 1 && bandwidth <= 1e18, key, fmt::format("{}B/s", bandwidth),
                "at least 1B/s, and at most 1e18");
}

void validate_link(const std::string& key, const Cluster::Link& link) {
  require_latency(key + ".latency", link.latency);
  require_bandwidth(key + ".bandwidth", link.bandwidth);
}

/// Checks the constants of either cost model against the table of its parameters.
template <class Parameter>
void validate_tuning(const std::string& prefix, const detail::TuningValues& values,
                     std::span<const Parameter> parameters) {
  for (const auto& [name, value] : values) {
    const auto parameter = std::ranges::find(parameters, name, &Parameter::name);
    if (parameter == parameters.end())
      throw ConfigError("unknown key " + detail::quote(prefix + name));
    const bool is_rate = name.ends_with("efficiency") || name.ends_with("_per_s");
    detail::require_range(prefix + name, value, is_rate ? detail::kMinEfficiency : 0,
                          parameter->max);
  }
}

void validate_gpu(const std::string& key, const Cluster::Gpu& gpu) {
  require_value(gpu.memory >= 1 && gpu.memory <= std::int64_t{1} << 53, key + ".memory",
                fmt::format("{}B", gpu.memory), "at least 1B, and at most 8192TiB");
  require_bandwidth(key + ".bandwidth", gpu.bandwidth);
  require_bandwidth(key + ".host_bandwidth", gpu.host_bandwidth);
  require_count(key + ".multiprocessors", gpu.multiprocessors);
  validate_tuning(key + ".tuning.", gpu.tuning, detail::gpu_tuning_parameters());
  const detail::Choices dtypes = detail::dtype_names();
  for (const auto& [name, rate] : gpu.flops) {
    const std::string path = fmt::format("{}.flops.{}", key, name);
    if (std::ranges::find(dtypes, name) == dtypes.end()) {
      throw ConfigError(fmt::format("unknown key {}; it must be {}", detail::quote(path),
                                    detail::one_of(name, dtypes)));
    }
    require_value(rate >= 1 && rate <= 1e24, path, fmt::format("{}FLOP/s", rate),
                  "at least 1FLOP/s, and at most 1e24");
  }
  if (!gpu.flops.contains("float32")) {
    throw ConfigError(
        fmt::format("{} needs \"float32\", whose rate the dtypes that are left out have",
                    detail::quote(key + ".flops")));
  }
}

}  // namespace

void detail::validate(const Cluster& cluster, const std::string& prefix) {
  require_value(find_name(kAlgorithmNames, cluster.algorithms).has_value(), prefix + "algorithms",
                static_cast<std::size_t>(cluster.algorithms), "a Cluster::Algorithms");
  require_count(prefix + "nodes", cluster.nodes.value_or(1));
  require_count(prefix + "ranks_per_node", cluster.ranks_per_node);
  require_count(prefix + "nics_per_node", cluster.nics_per_node.value_or(1));
  validate_link(prefix + "link", cluster.link);
  validate_link(prefix + "nic", cluster.nic);
  if (const std::optional<Cluster::Rack>& rack = cluster.rack) {
    require_count(prefix + "rack.nodes", rack->nodes);
    require_latency(prefix + "rack.latency", rack->latency);
    require_value(rack->oversubscription >= 1 && rack->oversubscription <= 1e6,
                  prefix + "rack.oversubscription", rack->oversubscription, "from 1 to 1000000");
  }
  validate_gpu(prefix + "gpu", cluster.gpu);
  validate_tuning(prefix + "tuning.", cluster.tuning, tuning_parameters());
}

std::vector<std::string> Cluster::presets() {
  std::vector<std::string> names;
  names.reserve(detail::kPresetTexts.size());
  for (const auto& [name, text] : detail::kPresetTexts) names.emplace_back(name);
  return names;
}

Cluster Cluster::preset(std::string_view name) {
  // Each has a flag of its own, because parsing one that is "like" another calls this function.
  static std::array<std::pair<std::once_flag, Cluster>, detail::kPresetTexts.size()> parsed;
  for (std::size_t i = 0; i < parsed.size(); ++i) {
    if (detail::kPresetTexts[i].first != name) continue;
    std::call_once(parsed[i].first,
                   [i] { parsed[i].second = parse(detail::kPresetTexts[i].second); });
    return parsed[i].second;
  }
  throw ConfigError(fmt::format("no preset is named {}; they are {}", detail::quote(name),
                                fmt::join(presets(), ", ")));
}

}  // namespace rankwise

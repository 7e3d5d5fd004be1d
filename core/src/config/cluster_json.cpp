// Implements cluster_json.hpp, and the members of Cluster that parse, load and print JSON.
// cluster.cpp validates the result.

#include "config/cluster_json.hpp"

#include <fmt/format.h>

#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/config/gpu_tuning.hpp"
#include "rankwise/detail/config/tuning.hpp"
#include "rankwise/detail/text.hpp"
#include "rankwise/detail/util/text_file.hpp"
#include "rankwise/detail/util/units.hpp"
#include "rankwise/dtype.hpp"

namespace rankwise {
namespace {

using detail::JsonValue;

int read_count(const JsonValue& value) { return value.whole_number(1, detail::kMaxWorldSize); }

void read_link(const JsonValue& value, Cluster::Link& link) {
  value.read_object({{"bandwidth", [&](const JsonValue& v) { link.bandwidth = v.bandwidth(); }},
                     {"latency", [&](const JsonValue& v) { link.latency = v.latency(); }}});
}

void read_rack(const JsonValue& value, Cluster::Rack& rack) {
  value.read_object(
      {{"nodes", [&](const JsonValue& v) { rack.nodes = read_count(v); }},
       {"oversubscription", [&](const JsonValue& v) { rack.oversubscription = v.number(); }},
       {"latency", [&](const JsonValue& v) { rack.latency = v.latency(); }}});
  value.require_key("nodes");
}

template <class Parameter>
void read_tuning(const JsonValue& value, std::span<const Parameter> parameters,
                 detail::TuningValues& values) {
  JsonValue::Readers readers;
  for (const Parameter& parameter : parameters) {
    const std::string name(parameter.name);
    readers[name] = [&values, name](const JsonValue& v) { values[name] = v.number(); };
  }
  value.read_object(readers);
}

/// Returns whether a preset supplies the values which `object` omits.
bool uses_preset(const JsonValue& object) {
  return object.find("like") || !object.find("algorithms");
}

/// Reads rates over those that `gpu` has. Without a preset, only float32's rate is kept, so that a
/// dtype which is left out has that rate, and not an H100's.
void read_flops(const JsonValue& value, bool has_preset, Cluster::Gpu& gpu) {
  value.require_object(R"({"bfloat16": 989e12})");
  if (!has_preset)
    std::erase_if(gpu.flops, [](const auto& rate) { return rate.first != "float32"; });
  JsonValue::Readers readers;
  for (const std::string& name : detail::dtype_names())
    readers[name] = [&gpu, name](const JsonValue& v) { gpu.flops[name] = v.flops(); };
  value.read_object(readers);
}

void read_gpu_tuning(const JsonValue& value, Cluster::Gpu& gpu) {
  value.require_object(R"({"product_efficiency": 0.8})");
  read_tuning(value, detail::gpu_tuning_parameters(), gpu.tuning);
}

void read_gpu(const JsonValue& value, bool has_preset, Cluster::Gpu& gpu) {
  value.require_object(R"({"memory": "80GiB"}; a preset such as "a100" goes under "like")");
  value.read_object(
      {{"memory", [&](const JsonValue& v) { gpu.memory = v.memory(); }},
       {"bandwidth", [&](const JsonValue& v) { gpu.bandwidth = v.bandwidth("3.35TB/s"); }},
       {"flops", [&](const JsonValue& v) { read_flops(v, has_preset, gpu); }},
       {"multiprocessors", [&](const JsonValue& v) { gpu.multiprocessors = read_count(v); }},
       {"tuning", [&](const JsonValue& v) { read_gpu_tuning(v, gpu); }},
       {"host_bandwidth",
        [&](const JsonValue& v) { gpu.host_bandwidth = v.bandwidth("64GB/s"); }}});
}

/// Returns the cluster that supplies the values which `object` omits. That is the preset named by
/// "like", or else the default preset. An object with "algorithms" but no "like" uses no preset.
Cluster base_of(const JsonValue& object) {
  Cluster base;
  if (const std::optional<JsonValue> like = object.find("like")) {
    base = Cluster::preset(like->word(Cluster::presets()));
  } else if (uses_preset(object)) {
    base = Cluster::preset(detail::kDefaultCluster);
  }
  base.about.clear();
  return base;
}

Cluster read_object(const JsonValue& value) {
  Cluster cluster = base_of(value);
  value.read_object({
      {"$schema", [](const JsonValue&) {}},
      {"like", [](const JsonValue&) {}},
      {"about", [&](const JsonValue& v) { cluster.about = v.any_text(); }},
      {"algorithms",
       [&](const JsonValue& v) { cluster.algorithms = v.enumerator(detail::kAlgorithmNames); }},
      {"nodes", [&](const JsonValue& v) { cluster.nodes = read_count(v); }},
      {"ranks_per_node", [&](const JsonValue& v) { cluster.ranks_per_node = read_count(v); }},
      {"link", [&](const JsonValue& v) { read_link(v, cluster.link); }},
      {"switch_reduces", [&](const JsonValue& v) { cluster.switch_reduces = v.boolean(); }},
      {"nic", [&](const JsonValue& v) { read_link(v, cluster.nic); }},
      {"nics_per_node", [&](const JsonValue& v) { cluster.nics_per_node = read_count(v); }},
      {"rack", [&](const JsonValue& v) { read_rack(v, cluster.rack.emplace(Cluster::Rack())); }},
      {"gpu", [&](const JsonValue& v) { read_gpu(v, uses_preset(value), cluster.gpu); }},
      {"tuning",
       [&](const JsonValue& v) { read_tuning(v, detail::tuning_parameters(), cluster.tuning); }},
  });
  return cluster;
}

/// Prints a bandwidth in a unit of `scale` bytes per second, or in bytes if that would round it.
std::string bandwidth_text(double bandwidth, double scale, std::string_view unit) {
  const std::string text = fmt::format("{}{}", bandwidth / scale, unit);
  return detail::parse_bandwidth(text) == bandwidth ? text : fmt::format("{}B/s", bandwidth);
}

std::string flops_text(double flops) {
  const std::string text = fmt::format("{}TFLOP/s", flops / 1e12);
  return detail::parse_flops(text) == flops ? text : fmt::format("{}FLOP/s", flops);
}

std::string memory_text(std::int64_t bytes) {
  for (const auto& [shift, unit] : {std::pair(30, "GiB"), std::pair(20, "MiB")}) {
    if (bytes % (std::int64_t{1} << shift) == 0) return fmt::format("{}{}", bytes >> shift, unit);
  }
  return fmt::format("{}B", bytes);
}

nlohmann::ordered_json link_json(const Cluster::Link& link, bool in_bits) {
  return {{"bandwidth", in_bits ? bandwidth_text(link.bandwidth, 1e9 / 8, "Gb/s")
                                : bandwidth_text(link.bandwidth, 1e9, "GB/s")},
          {"latency", detail::format_duration(link.latency)}};
}

nlohmann::ordered_json gpu_json(const Cluster::Gpu& gpu) {
  nlohmann::ordered_json json{{"memory", memory_text(gpu.memory)},
                              {"bandwidth", bandwidth_text(gpu.bandwidth, 1e12, "TB/s")}};
  for (const auto& [name, rate] : gpu.flops) json["flops"][name] = flops_text(rate);
  json["host_bandwidth"] = bandwidth_text(gpu.host_bandwidth, 1e9, "GB/s");
  json["multiprocessors"] = gpu.multiprocessors;
  for (const auto& [name, value] : gpu.tuning) json["tuning"][name] = value;
  return json;
}

}  // namespace

detail::Choices detail::dtype_names() {
  Choices names;
  for (std::size_t i = 0; i < kDTypeCount; ++i) names.push_back(to_string(static_cast<DType>(i)));
  return names;
}

Cluster detail::read_cluster(const JsonValue& value, const std::filesystem::path& folder) {
  if (!value.is_text()) return read_object(value);
  const std::string name = value.file_name();
  try {
    return Cluster::named(name, folder);
  } catch (const ConfigError& error) {
    throw ConfigError(fmt::format("\"sim.cluster\": {}", error.what()));
  }
}

nlohmann::ordered_json detail::json_of(const Cluster& cluster) {
  nlohmann::ordered_json json;
  if (!cluster.about.empty()) json["about"] = cluster.about;
  json["algorithms"] = find_name(kAlgorithmNames, cluster.algorithms).value();
  if (cluster.nodes) json["nodes"] = *cluster.nodes;
  json["ranks_per_node"] = cluster.ranks_per_node;
  json["link"] = link_json(cluster.link, false);
  json["switch_reduces"] = cluster.switch_reduces;
  json["nic"] = link_json(cluster.nic, true);
  if (cluster.nics_per_node) json["nics_per_node"] = *cluster.nics_per_node;
  if (const std::optional<Cluster::Rack>& rack = cluster.rack) {
    json["rack"] = {{"nodes", rack->nodes},
                    {"oversubscription", rack->oversubscription},
                    {"latency", format_duration(rack->latency)}};
  }
  json["gpu"] = gpu_json(cluster.gpu);
  for (const auto& [name, value] : cluster.tuning) json["tuning"][name] = value;
  return json;
}

Cluster Cluster::parse(std::string_view json) {
  const nlohmann::ordered_json parsed = detail::parse_json(json);
  Cluster cluster = read_object(JsonValue(parsed, ""));
  detail::validate(cluster, "");
  return cluster;
}

Cluster Cluster::load(const std::filesystem::path& file) {
  try {
    return parse(detail::read_bytes(file, detail::kMaxJsonBytes));
  } catch (const ConfigError& error) {
    throw ConfigError(fmt::format("{}: {}", file.string(), error.what()));
  }
}

Cluster Cluster::named(const std::string& name, const std::filesystem::path& folder) {
  const detail::Choices names = presets();
  if (const auto found = detail::find_choice(name, names)) return preset(names[*found]);
  std::error_code ignored;
  if (name.find_first_of("./") == std::string::npos && !exists(folder / name, ignored)) {
    throw ConfigError(fmt::format("the cluster is {}, but must be a file, or {}",
                                  detail::quote(name), detail::one_of(name, names)));
  }
  return load(folder / name);
}

std::string Cluster::to_json() const { return detail::dump_json(detail::json_of(*this), 2); }

}  // namespace rankwise

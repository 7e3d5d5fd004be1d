// Config from JSON. Types are checked here, and ranges in validate().

#include <fmt/format.h>

#include <cstdlib>

#include "cluster_json.hpp"
#include "rankwise/detail/config_support.hpp"

namespace rankwise {
namespace {

using Value = detail::JsonValue;

void read(const Value& value, Fault& fault) {
  constexpr int kLastRank = detail::kMaxWorldSize - 1;
  value.read_object({
      {"kind",
       [&](const Value& v) {
         fault.kind = static_cast<Fault::Kind>(v.choice(detail::kFaultKinds));
       }},
      {"rank", [&](const Value& v) { fault.rank = v.whole_number(0, kLastRank); }},
      {"at_call",
       [&](const Value& v) { fault.at_call = v.whole_number<std::int64_t>(1, INT64_MAX); }},
      {"at_time", [&](const Value& v) { fault.at_time = v.duration(); }},
      {"duration", [&](const Value& v) { fault.duration = v.duration(); }},
      {"peer", [&](const Value& v) { fault.peer = v.whole_number(0, kLastRank); }},
      {"factor", [&](const Value& v) { fault.factor = v.number(); }},
      {"bit", [&](const Value& v) { fault.bit = v.whole_number<std::int64_t>(0, INT64_MAX); }},
  });
  value.require_key("kind");
  value.require_key("rank");
}

void read(const Value& value, std::vector<Fault>& faults) {
  for (const Value& item : value.list()) read(item, faults.emplace_back());
}

void read(const Value& value, std::vector<Mesh::Axis>& axes) {
  for (const auto& [name, size] : value.members())
    axes.push_back({name, size.whole_number(-1, detail::kMaxWorldSize)});
}

void read(const Value& value, Config::Sim& sim, const std::filesystem::path& folder) {
  value.read_object({
      {"cluster", [&](const Value& v) { sim.cluster = detail::read_cluster(v, folder); }},
      {"ranks_per_node",
       [&](const Value& v) { sim.ranks_per_node = v.whole_number(1, detail::kMaxWorldSize); }},
      {"jitter", [&](const Value& v) { sim.jitter = v.number(); }},
      {"faults", [&](const Value& v) { read(v, sim.faults); }},
      {"stuck_after", [&](const Value& v) { sim.stuck_after = v.duration(); }},
  });
}

void read(const Value& value, Config::Tcp& tcp) {
  value.read_object({{"address", [&](const Value& v) { tcp.address = v.text(); }},
                     {"interface", [&](const Value& v) { tcp.interface = v.text(); }}});
}

void read(const Value& value, Config::Nccl& nccl) {
  value.read_object(
      {{"exact", [&](const Value& v) { nccl.exact = v.boolean(); }},
       {"check", [&](const Value& v) { nccl.check = v.boolean(); }},
       {"copy_allgather", [&](const Value& v) { nccl.copy_allgather = v.boolean(); }},
       {"copy_transfers", [&](const Value& v) { nccl.copy_transfers = v.boolean(); }}});
}

void read(const Value& value, Config& config, const std::filesystem::path& folder) {
  constexpr int kMost = detail::kMaxWorldSize;
  value.read_object({
      {"backend", [&](const Value& v) { config.backend = v.text(); }},
      {"world_size", [&](const Value& v) { config.world_size = v.whole_number(1, kMost); }},
      {"rank", [&](const Value& v) { config.rank = v.whole_number(0, kMost - 1); }},
      {"timeout", [&](const Value& v) { config.timeout = v.duration(); }},
      {"seed", [&](const Value& v) { config.seed = v.whole_number<std::uint64_t>(0, UINT64_MAX); }},
      {"device", [&](const Value& v) { config.device = v.text(); }},
      {"mesh", [&](const Value& v) { read(v, config.mesh); }},
      {"check_finite", [&](const Value& v) { config.check_finite = v.boolean(); }},
      {"trace", [&](const Value& v) { config.trace = v.text(); }},
      {"trace_limit", [&](const Value& v) { config.trace_limit = v.bytes(); }},
      {"sim", [&](const Value& v) { read(v, config.sim, folder); }},
      {"tcp", [&](const Value& v) { read(v, config.tcp); }},
      {"nccl", [&](const Value& v) { read(v, config.nccl); }},
  });
}

Config read_config(std::string_view json, Backends backends, const std::filesystem::path& folder) {
  Config config;
  config.backends = std::move(backends);
  read(Value(detail::parse_json(json), ""), config, folder);
  detail::validate(config);
  return config;
}

}  // namespace

Config Config::parse(std::string_view json, Backends backends) {
  return read_config(json, std::move(backends), {});
}

Config Config::load(const std::filesystem::path& file, Backends backends) {
  try {
    return read_config(detail::read_json_file(file), std::move(backends), file.parent_path());
  } catch (const ConfigError& error) {
    throw ConfigError(fmt::format("{}: {}", file.string(), error.what()));
  }
}

Config Config::from_environment(Backends backends) {
  const char* file = std::getenv("RANKWISE_CONFIG");
  return file == nullptr || *file == '\0' ? parse("{}", std::move(backends))
                                          : load(file, std::move(backends));
}

}  // namespace rankwise

// Implements Config::parse(), Config::load() and Config::from_environment(). This file checks keys
// and types, and validate() in config.cpp checks the values against their ranges and each other.

#include <fmt/format.h>

#include <cstdlib>

#include "config/cluster_json.hpp"
#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/util/text_file.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;
using Value = detail::JsonValue;

void read(const Value& value, std::vector<int>& ranks) {
  for (const Value& item : value.list())
    ranks.push_back(item.whole_number(0, detail::kMaxWorldSize - 1));
}

void read(const Value& value, Fault& fault) {
  constexpr int kLastRank = detail::kMaxWorldSize - 1;
  value.read_object({
      {"kind", [&](const Value& v) { fault.kind = v.enumerator(detail::kFaultKinds); }},
      {"rank", [&](const Value& v) { fault.rank = v.whole_number(0, kLastRank); }},
      {"at_call",
       [&](const Value& v) { fault.at_call = v.whole_number<std::int64_t>(1, INT64_MAX); }},
      {"at_time", [&](const Value& v) { fault.at_time = v.duration(); }},
      {"duration", [&](const Value& v) { fault.duration = v.duration(); }},
      {"peer", [&](const Value& v) { fault.peer = v.whole_number(0, kLastRank); }},
      {"factor", [&](const Value& v) { fault.factor = v.number(); }},
      {"bit", [&](const Value& v) { fault.bit = v.whole_number<std::int64_t>(0, INT64_MAX); }},
      {"side", [&](const Value& v) { read(v, fault.side); }},
      {"at_message",
       [&](const Value& v) { fault.at_message = v.whole_number<std::int64_t>(1, INT64_MAX); }},
  });
  value.require_key("kind");
  value.require_key("rank");
}

void read(const Value& value, std::vector<Fault>& faults) {
  for (const Value& item : value.list()) read(item, faults.emplace_back());
}

void read(const Value& value, std::vector<Mesh::Axis>& axes) {
  for (const auto& [name, size] : value.members())
    if (value.find(name)) axes.push_back({name, size.whole_number(-1, detail::kMaxWorldSize)});
}

void read(const Value& value, std::vector<std::string>& texts) {
  for (const Value& item : value.list()) texts.push_back(item.text());
}

Value::Readers readers_of(Config::Sim& sim, const fs::path& folder) {
  return {
      {"cluster", [&](const Value& v) { sim.cluster = detail::read_cluster(v, folder); }},
      {"ranks_per_node",
       [&](const Value& v) { sim.ranks_per_node = v.whole_number(1, detail::kMaxWorldSize); }},
      {"jitter", [&](const Value& v) { sim.jitter = v.number(); }},
      {"faults", [&](const Value& v) { read(v, sim.faults); }},
      {"stuck_after", [&](const Value& v) { sim.stuck_after = v.duration(); }},
      {"strict", [&](const Value& v) { sim.strict = v.boolean(); }},
      {"ignore", [&](const Value& v) { read(v, sim.ignore); }},
      {"play", [&](const Value& v) { read(v, sim.play); }},
  };
}

Value::Readers readers_of(Config::Tcp& tcp) {
  return {{"address", [&](const Value& v) { tcp.address = v.text(); }},
          {"interface", [&](const Value& v) { tcp.interface = v.text(); }},
          {"shared_memory", [&](const Value& v) { tcp.shared_memory = v.boolean(); }}};
}

Value::Readers readers_of(Config::Nccl& nccl) {
  return {{"exact", [&](const Value& v) { nccl.exact = v.boolean(); }},
          {"check", [&](const Value& v) { nccl.check = v.boolean(); }},
          {"copy_allgather", [&](const Value& v) { nccl.copy_allgather = v.boolean(); }},
          {"copy_transfers", [&](const Value& v) { nccl.copy_transfers = v.boolean(); }},
          {"register_buckets", [&](const Value& v) { nccl.register_buckets = v.boolean(); }}};
}

Value::Readers readers_of(Config::Elastic& elastic) {
  constexpr int kMaxSize = detail::kMaxWorldSize;
  return {{"min_size", [&](const Value& v) { elastic.min_size = v.whole_number(1, kMaxSize); }},
          {"max_size", [&](const Value& v) { elastic.max_size = v.whole_number(1, kMaxSize); }}};
}

/// Throws if a key of `section` appears at the top level, either as "key" or in the manual's
/// notation "section.key".
void refuse_misplaced_key(const Value& top, const std::string& section, const std::string& key) {
  for (const std::string& typed : {key, fmt::format("{}.{}", section, key)}) {
    if (!top.find(typed)) continue;
    throw ConfigError(
        fmt::format(R"(unknown key "{}"; did you mean "{}": {{"{}": ...}}?)", typed, section, key));
  }
}

/// Throws if a cluster file seems to have been given in place of a config.
void refuse_cluster_keys(const Value& top) {
  for (const char* key : {"like", "link", "nic", "gpu"}) {
    if (!top.find(key)) continue;
    throw ConfigError(fmt::format(
        R"("{}" is a cluster's key; a config names a cluster file by "sim": {{"cluster": FILE}})",
        key));
  }
}

void read(const Value& value, Config& config, const fs::path& folder) {
  refuse_cluster_keys(value);
  constexpr int kMaxSize = detail::kMaxWorldSize;
  const detail::Choices backends = detail::backend_names(config.backends);
  Value::Readers readers{
      {"$schema", [](const Value&) {}},  // Only editors read this key.
      {"backend",
       [&](const Value& v) { config.backend = v.is_empty_text() ? "" : v.word(backends); }},
      {"world_size", [&](const Value& v) { config.world_size = v.whole_number(1, kMaxSize); }},
      {"rank", [&](const Value& v) { config.rank = v.whole_number(0, kMaxSize - 1); }},
      {"timeout", [&](const Value& v) { config.timeout = v.duration(); }},
      {"seed", [&](const Value& v) { config.seed = v.whole_number<std::uint64_t>(0, UINT64_MAX); }},
      {"device", [&](const Value& v) { config.device = v.word(detail::device_names()); }},
      {"mesh", [&](const Value& v) { read(v, config.mesh); }},
      {"check_finite", [&](const Value& v) { config.check_finite = v.boolean(); }},
      {"trace",
       [&](const Value& v) {
         config.trace = v.is_empty_text() ? fs::path() : folder / v.file_name();
       }},
      {"trace_limit", [&](const Value& v) { config.trace_limit = v.bytes(); }},
  };
  Config::Elastic elastic;
  const std::map<std::string, Value::Readers> sections{{"sim", readers_of(config.sim, folder)},
                                                       {"tcp", readers_of(config.tcp)},
                                                       {"nccl", readers_of(config.nccl)},
                                                       {"elastic", readers_of(elastic)}};
  for (const auto& section : sections) {
    readers[section.first] = [&](const Value& v) { v.read_object(section.second); };
    for (const auto& [key, reader] : section.second)
      refuse_misplaced_key(value, section.first, key);
  }
  value.read_object(readers);
  if (value.find("elastic")) config.elastic = elastic;
}

/// Throws if the trace's path names the file `input`, because a run replaces its trace file.
void refuse_trace_overwriting(const Config& config, const fs::path& input) {
  if (std::error_code ignored; !fs::equivalent(config.trace, input, ignored)) return;
  throw ConfigError(fmt::format("\"trace\" would overwrite {}; name another file", input.string()));
}

/// Returns the absolute path of `file`, following a symbolic link such as /dev/stdin. Returns an
/// empty path for a pipe, such as the shell's <(...) makes.
fs::path real_path_of(const fs::path& file) {
  std::error_code ignored;
  if (!is_regular_file(file, ignored)) return {};
  return is_symlink(file, ignored) ? canonical(file, ignored) : absolute(file);
}

/// Parses and validates a config. `file` is empty if the config did not come from a file.
Config read_config(std::string_view bytes, Backends backends, const fs::path& file) {
  const nlohmann::ordered_json json = detail::parse_json(bytes);
  const Value value(json, "");
  Config config;
  config.backends = std::move(backends);
  read(value, config, file.parent_path());
  detail::validate(config);

  refuse_trace_overwriting(config, file);
  const std::optional<Value> sim = value.find("sim");
  if (const auto cluster = sim ? sim->find("cluster") : std::nullopt; cluster && cluster->is_text())
    refuse_trace_overwriting(config, file.parent_path() / cluster->file_name());
  return config;
}

}  // namespace

Config Config::parse(std::string_view json, Backends backends) {
  return read_config(json, std::move(backends), {});
}

Config Config::load(const fs::path& file, Backends backends) {
  try {
    const std::string bytes = detail::read_bytes(file, detail::kMaxJsonBytes);
    Config config = read_config(bytes, std::move(backends), real_path_of(file));
    config.source = file.string();
    return config;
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

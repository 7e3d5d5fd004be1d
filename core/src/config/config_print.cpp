// Prints a Config as JSON, in full for Config::to_json() and without defaults for brief_json().
// Config::parse() must be able to read back whatever this file prints.

#include "config/cluster_json.hpp"
#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/util/units.hpp"

namespace rankwise {
namespace {

using detail::format_duration;
using OrderedJson = nlohmann::ordered_json;

OrderedJson json_of(const Fault& fault) {
  OrderedJson json{{"kind", find_name(detail::kFaultKinds, fault.kind).value()},
                   {"rank", fault.rank}};
  if (fault.at_call) json["at_call"] = *fault.at_call;
  if (fault.at_time) json["at_time"] = format_duration(*fault.at_time);
  if (fault.at_message) json["at_message"] = *fault.at_message;
  if (fault.duration) json["duration"] = format_duration(*fault.duration);
  if (fault.peer) json["peer"] = *fault.peer;
  if (fault.factor) json["factor"] = *fault.factor;
  if (fault.bit) json["bit"] = *fault.bit;
  if (!fault.side.empty()) json["side"] = fault.side;
  return json;
}

OrderedJson json_of(const Config::Sim& sim) {
  OrderedJson json;
  json["cluster"] = detail::json_of(sim.cluster);
  for (const std::string& name : Cluster::presets()) {
    if (sim.cluster == Cluster::preset(name)) json["cluster"] = name;
  }
  if (sim.ranks_per_node) json["ranks_per_node"] = *sim.ranks_per_node;
  json["jitter"] = sim.jitter;
  json["faults"] = OrderedJson::array();
  for (const Fault& fault : sim.faults) json["faults"].push_back(json_of(fault));
  json["stuck_after"] = format_duration(sim.stuck_after);
  json["strict"] = sim.strict;
  json["ignore"] = sim.ignore;
  json["play"] = sim.play;
  return json;
}

OrderedJson json_of(const Config& config) {
  OrderedJson json;
  if (!config.backend.empty()) json["backend"] = config.backend;
  if (config.world_size) json["world_size"] = *config.world_size;
  if (config.rank) json["rank"] = *config.rank;
  json["timeout"] = format_duration(config.timeout);
  json["seed"] = config.seed;
  json["device"] = config.device;
  for (const auto& [name, size] : config.mesh) json["mesh"][name] = size;
  json["check_finite"] = config.check_finite;
  if (!config.trace.empty()) json["trace"] = config.trace.string();
  json["trace_limit"] = config.trace_limit;
  json["sim"] = json_of(config.sim);
  if (!config.tcp.address.empty()) json["tcp"]["address"] = config.tcp.address;
  if (!config.tcp.interface.empty()) json["tcp"]["interface"] = config.tcp.interface;
  json["tcp"]["shared_memory"] = config.tcp.shared_memory;
  json["nccl"] = {{"exact", config.nccl.exact},
                  {"check", config.nccl.check},
                  {"copy_allgather", config.nccl.copy_allgather},
                  {"copy_transfers", config.nccl.copy_transfers},
                  {"register_buckets", config.nccl.register_buckets}};
  if (config.elastic) {
    json["elastic"]["min_size"] = config.elastic->min_size;
    if (config.elastic->max_size) json["elastic"]["max_size"] = *config.elastic->max_size;
  }
  return json;
}

void drop_defaults(OrderedJson& json, const OrderedJson& defaults) {
  for (const auto& [key, default_value] : defaults.items()) {
    if (json[key] == default_value) {
      json.erase(key);
    } else if (default_value.is_object()) {
      drop_defaults(json[key], default_value);
    }
  }
}

}  // namespace

std::string Config::to_json() const { return detail::dump_json(json_of(*this), 2); }

std::string detail::brief_json(const Config& config) {
  OrderedJson json = rankwise::json_of(config);
  drop_defaults(json, rankwise::json_of(Config()));
  return dump_json(json);
}

}  // namespace rankwise

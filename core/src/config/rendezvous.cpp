// Implements find_rendezvous(), which works out the address of rank 0. Only torchrun provides one,
// in MASTER_ADDR and MASTER_PORT. If another launcher leaves those unset, the host and the ports
// are derived from its variables.

#include <fmt/format.h>

#include "config/job_id.hpp"
#include "config/launcher_rank.hpp"
#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/errors.hpp"

namespace rankwise::detail {
namespace {

/// Returns the first host of a Slurm node list, such as "node001" for "node[001,007-015],b".
std::string first_slurm_host(std::string_view list) {
  std::string host;
  while (!list.empty() && list.front() != ',') {
    std::size_t length = 1;
    if (list.front() == '[') {
      host += list.substr(1, list.find_first_of(",-]") - 1);
      length = std::min(list.find(']'), list.size() - 1) + 1;
    } else {
      host += list.front();
    }
    list.remove_prefix(length);
  }
  return host;
}

std::optional<std::string> find_rendezvous_host(const std::optional<LauncherRank>& launcher_rank,
                                                const Environment& environment) {
  if (std::optional<std::string> host = environment("MASTER_ADDR")) {
    const bool bracketed = host->starts_with('[') && host->ends_with(']');
    return bracketed ? host->substr(1, host->size() - 2) : host;
  }
  if (!launcher_rank || launcher_rank->launcher == LauncherRank::Launcher::Torchrun)
    return std::nullopt;
  if (launcher_rank->one_host) return "localhost";
  const std::optional<std::string> nodes = environment("SLURM_STEP_NODELIST");
  if (launcher_rank->launcher == LauncherRank::Launcher::Slurm && nodes)
    return first_slurm_host(*nodes);
  return std::nullopt;
}

/// Returns a RendezvousInfo with only the host, the ports and `is_store` filled in.
RendezvousInfo find_root_address(const Config& config,
                                 const std::optional<LauncherRank>& launcher_rank,
                                 const std::string& launcher_job, const Environment& environment) {
  if (!config.tcp.address.empty()) {
    const Address address = parse_address(config.tcp.address, "\"tcp.address\"");
    return {.host = address.host, .ports = {address.port}};
  }

  RendezvousInfo rendezvous;
  const bool torchrun =
      launcher_rank && launcher_rank->launcher == LauncherRank::Launcher::Torchrun;
  const std::optional<std::string> host = find_rendezvous_host(launcher_rank, environment);
  if (const std::optional<int> port = read_int_variable(environment, "MASTER_PORT", 1, 65535)) {
    rendezvous.ports = {static_cast<std::uint16_t>(*port)};
    rendezvous.is_store = torchrun && environment("TORCHELASTIC_USE_AGENT_STORE") == "True";
  } else if (!torchrun && !launcher_job.empty()) {
    rendezvous.ports = ports_for_job(launcher_job);
  }
  if (!host || rendezvous.ports.empty()) {
    throw ConfigError(
        fmt::format("{} is not set, so the ranks cannot find each other; set MASTER_ADDR and "
                    "MASTER_PORT, or the config's \"tcp.address\"",
                    host ? "MASTER_PORT" : "MASTER_ADDR"));
  }
  rendezvous.host = *host;
  parse_address(format_address({rendezvous.host, rendezvous.ports.front()}),
                "MASTER_ADDR:MASTER_PORT");
  return rendezvous;
}

bool is_loopback(std::string_view host) {
  return host == "localhost" || host == "::1" || host.starts_with("127.");
}

}  // namespace

std::vector<std::uint16_t> ports_for_job(std::string_view job) {
  std::uint32_t hash = 0;
  for (const char c : job) hash = hash * 31 + static_cast<unsigned char>(c);
  std::vector<std::uint16_t> ports(8);
  for (std::uint16_t& port : ports) port = static_cast<std::uint16_t>(61440 + (hash += 509) % 4096);
  return ports;
}

RendezvousInfo find_rendezvous(const Config& config, const Environment& environment) {
  std::optional<LauncherRank> launcher_rank = find_launcher_rank(environment);
  // A launcher that started another number of processes knows nothing about this world.
  if (launcher_rank && launcher_rank->size != config.world_size) launcher_rank.reset();
  const std::string launcher_job =
      launcher_rank ? launcher_job_id(*launcher_rank, environment) : "";
  RendezvousInfo rendezvous = find_root_address(config, launcher_rank, launcher_job, environment);
  rendezvous.one_host = launcher_rank && launcher_rank->one_host;
  rendezvous.secret = environment("RANKWISE_SECRET").value_or("");
  rendezvous.job = config.tcp.job.empty()
                       ? launcher_job + environment("RANKWISE_JOB_ID").value_or("")
                       : config.tcp.job;
  rendezvous.job_is_unique = !rendezvous.job.empty();
  // Two batch scripts that start their ranks by hand may be given the same host.
  if (rendezvous.job.empty() && (rendezvous.one_host || is_loopback(rendezvous.host)))
    rendezvous.job = batch_job_id(environment);
  return rendezvous;
}

}  // namespace rankwise::detail

// Works out this process's rank, world size and GPU from the launcher's environment variables. It
// implements launcher_rank.hpp, and all of launcher.hpp except find_rendezvous().

#include "rankwise/detail/config/launcher.hpp"

#include <fmt/format.h>

#include <cstdlib>

#include "config/launcher_rank.hpp"
#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/cuda.hpp"
#include "rankwise/detail/text.hpp"
#include "rankwise/detail/util/units.hpp"

namespace rankwise::detail {
namespace {

/// Copies a variable's value into a field of the config. Throws if the field has a different value.
void merge_variable(std::optional<int>& field, std::string_view key, std::optional<int> value,
                    std::string_view variable) {
  if (field && value && *field != *value) {
    throw ConfigError(fmt::format("the config's \"{}\" is {}, but the launcher's {} is {}", key,
                                  *field, variable, *value));
  }
  if (value) field = value;
}

/// Fills in the size, the rank and the backend, and checks the rest of the config against them.
void fill_in_config(Config& config, const std::optional<LauncherRank>& launcher_rank,
                    std::optional<int> simulated_size) {
  merge_variable(config.world_size, "world_size", simulated_size, "RANKWISE_WORLD_SIZE");
  if (launcher_rank) {
    merge_variable(config.world_size, "world_size", launcher_rank->size,
                   launcher_rank->size_variable);
    merge_variable(config.rank, "rank", launcher_rank->rank, launcher_rank->rank_variable);
  }
  const int size = config.world_size.value_or(1);
  config.world_size = size;
  if (config.backend.empty()) config.backend = config.rank ? "tcp" : "sim";
  validate(config);
  require_device_on(config.backend, config);
  if (config.backend == "sim" && config.rank && size > 1) {
    throw ConfigError(
        fmt::format("\"backend\" is \"sim\", which runs all ranks in one process, but this one is "
                    "rank {} of {}; start one process, or use \"tcp\"",
                    *config.rank, size));
  }
}

LauncherRank read_launcher_rank(const Environment& environment, LauncherRank launcher_rank,
                                const std::string& local_size_variable) {
  const std::optional<int> size =
      read_int_variable(environment, launcher_rank.size_variable, 1, kMaxWorldSize);
  if (!size) {
    throw ConfigError(fmt::format("{} is {}, but {} is not set", launcher_rank.rank_variable,
                                  quote(environment(launcher_rank.rank_variable).value()),
                                  launcher_rank.size_variable));
  }
  launcher_rank.size = *size;
  launcher_rank.rank =
      read_int_variable(environment, launcher_rank.rank_variable, 0, *size - 1).value();
  launcher_rank.one_host =
      launcher_rank.launcher == LauncherRank::Launcher::Slurm
          ? environment("SLURM_STEP_NUM_NODES") == "1"
          : read_int_variable(environment, local_size_variable, 1, kMaxWorldSize) == size;
  return launcher_rank;
}

/// Returns whether srun started this process as a task. SLURM_PROCID alone does not tell, because a
/// batch script and salloc's shell have it too.
bool in_slurm_step(const Environment& environment) {
  constexpr std::int64_t kFirstSpecialStep = 0xffff'fff0;
  const std::optional<std::string> step = environment("SLURM_STEP_ID");
  if (step && parse_integer(*step).value_or(0) >= kFirstSpecialStep) return false;
  return environment("SLURM_PROCID") && (step || environment("SLURM_STEP_NUM_TASKS"));
}

/// Ignores a launcher that started one process for a larger world, because `srun -n 1` and its like
/// are also the way to run any ordinary program on a cluster.
std::optional<LauncherRank> launcher_rank_for(const Config& config,
                                              const Environment& environment) {
  std::optional<LauncherRank> launcher_rank = find_launcher_rank(environment);
  if (launcher_rank && launcher_rank->size == 1 && config.world_size > 1) launcher_rank.reset();
  return launcher_rank;
}

std::optional<int> local_rank(const Config& config, const Environment& environment) {
  const std::optional<LauncherRank> launcher_rank = launcher_rank_for(config, environment);
  if (!launcher_rank) return std::nullopt;
  return read_int_variable(environment, launcher_rank->local_rank_variable, 0,
                           launcher_rank->size - 1);
}

}  // namespace

std::optional<std::string> process_environment(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value == nullptr ? std::nullopt : std::optional<std::string>(value);
}

std::optional<int> read_int_variable(const Environment& environment, const std::string& name,
                                     int min, int max) {
  const std::optional<std::string> text = environment(name);
  if (!text) return std::nullopt;
  const std::optional<std::int64_t> number = parse_integer(*text);
  if (!number || *number < min || *number > max) {
    throw ConfigError(fmt::format("{} is {}, but must be a whole number from {} to {}", name,
                                  quote(*text), min, max));
  }
  return static_cast<int>(*number);
}

// One launcher may start another, so the likely innermost one is tried first.
std::optional<LauncherRank> find_launcher_rank(const Environment& environment) {
  using enum LauncherRank::Launcher;
  if (environment("RANK")) {
    return read_launcher_rank(environment, {Torchrun, "RANK", "WORLD_SIZE", "LOCAL_RANK"},
                              "LOCAL_WORLD_SIZE");
  }
  if (environment("RANKWISE_WORLD_SIZE")) return std::nullopt;  // `rankwise run` on the simulator.
  if (environment("OMPI_COMM_WORLD_RANK")) {
    return read_launcher_rank(
        environment,
        {OpenMpi, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
        "OMPI_COMM_WORLD_LOCAL_SIZE");
  }
  // `srun --mpi=pmi2` sets PMI_RANK too, but not the rest of MPICH's variables.
  const bool slurm = in_slurm_step(environment);
  if (environment("PMI_RANK") && (!slurm || environment("MPI_LOCALNRANKS"))) {
    return read_launcher_rank(environment, {Mpich, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
                              "MPI_LOCALNRANKS");
  }
  if (!slurm) return std::nullopt;
  const char* size = environment("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS";
  return read_launcher_rank(environment, {Slurm, "SLURM_PROCID", size, "SLURM_LOCALID"}, "");
}

Config resolve(Config config, const Environment& environment) {
  validate(config);
  const std::optional<LauncherRank> launcher_rank = launcher_rank_for(config, environment);
  // `rankwise run -n` passes the world size to the simulator's single process in this variable.
  const std::optional<int> simulated_size =
      launcher_rank ? std::nullopt
                    : read_int_variable(environment, "RANKWISE_WORLD_SIZE", 1, kMaxWorldSize);
  try {
    fill_in_config(config, launcher_rank, simulated_size);
  } catch (const ConfigError& error) {
    if (config.source.empty()) throw;
    throw ConfigError(fmt::format("{}: {}", config.source, error.what()));
  }

  if (!config.rank || config.world_size == 1) return config;
  if ((config.backend == "tcp" || config.backend == "nccl") && config.tcp.address.empty()) {
    const RendezvousInfo rendezvous = find_rendezvous(config, environment);
    if (rendezvous.ports.size() == 1 && !rendezvous.is_store) {
      config.tcp.address = format_address({rendezvous.host, rendezvous.ports.front()});
    }
  }
  return config;
}

void require_device_on(const std::string& backend, const Config& config) {
  if (!has_virtual_gpus(config) || backend == "sim") return;
  throw ConfigError(
      fmt::format("the device {} needs the backend \"sim\", but the backend is {}\n"
                  "hint: set \"backend\" to \"sim\", which runs all ranks in one process, or "
                  "\"device\" to \"auto\"",
                  quote(config.device), quote(backend)));
}

Placement place(const Config& config, int rank, const Environment& environment) {
  const bool nccl = config.backend == "nccl" && !config.nccl.binds_late;
  std::optional<int> given = config.generation ? config.generation->local_rank : std::nullopt;
  if (!given && config.rank) given = local_rank(config, environment);
  const int on_host = given.value_or(rank);
  const int local = config.backend == "sim" ? rank % ranks_per_node(config.sim) : on_host;
  if (!nccl && config.device != "cuda") return {.local_rank = local};
  int gpus = 0;
  try {
    gpus = cuda().device_count();
  } catch (const BackendError& error) {
    throw BackendError(fmt::format("the config asks for {}, but {}",
                                   nccl ? "\"nccl\"" : "the device \"cuda\"", error.what()));
  }
  const Device gpu = Device::cuda(on_host % gpus);
  return {.device = config.device == "cpu" ? Device::cpu() : gpu,
          .gpu = gpu,
          .bound = nccl,
          .local_rank = local};
}

}  // namespace rankwise::detail

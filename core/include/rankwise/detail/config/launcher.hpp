// Reads the environment variables of a launcher: torchrun, Open MPI, MPICH or Slurm. They give this
// process its rank, its GPU and the address of rank 0. Core, the backends and the command-line
// tools use it at start-up, and tests pass in an environment of their own.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rankwise/config.hpp"
#include "rankwise/tensor.hpp"

namespace rankwise::detail {

/// Looks up an environment variable, and returns nothing if it is not set.
using Environment = std::function<std::optional<std::string>(const std::string& name)>;

std::optional<std::string> process_environment(const std::string& name);

/// Returns `config` with the launcher's values and the defaults filled in. In the result, `backend`
/// and `world_size` are set, and `rank` is set if this process runs a single rank of a job. Throws
/// a ConfigError if the config and the launcher conflict. A launcher that started one process does
/// not conflict with a larger world, but is ignored.
Config resolve(Config config, const Environment& environment = process_environment);

/// Throws a ConfigError if the config asks for a simulated GPU, and `backend` is not the simulator.
void require_device_on(const std::string& backend, const Config& config);

/// The devices that a rank uses.
struct Placement {
  Device device;  ///< The device that ProcessGroup::device() returns.
  /// The rank's GPU, if the config asks for one. Local ranks get the host's GPUs round-robin.
  std::optional<Device> gpu;
  /// True if the backend refuses tensors that are on any other GPU.
  bool bound = false;
  int local_rank = 0;
};

/// Chooses the devices of `rank`. `config` must come from resolve(). Throws a BackendError if the
/// config needs a GPU and there is none.
Placement place(const Config& config, int rank,
                const Environment& environment = process_environment);

/// Tells the processes of a job how to reach rank 0.
struct RendezvousInfo {
  std::string host;
  /// Rank 0 listens on the first of these ports that is free. There are several only if they were
  /// derived from the job's id.
  std::vector<std::uint16_t> ports;
  /// True if the port belongs to torchrun's TCPStore. Rank 0 then publishes its own port there.
  bool is_store = false;
  /// True if the launcher reports that all ranks run on this host.
  bool one_host = false;
  /// The id of the job and of its attempt. Only processes with the same id connect.
  std::string job;
  /// The value of RANKWISE_SECRET. If it is empty, the TCP backend uses the user's secret file.
  std::string secret;
  /// False if `job` is empty, or is that of a batch script, which may start several jobs.
  bool job_is_unique = false;
};

/// Works out how to reach rank 0. `config` must come from resolve() and have a rank. Throws a
/// ConfigError if neither the config nor the environment gives an address.
RendezvousInfo find_rendezvous(const Config& config,
                               const Environment& environment = process_environment);

/// Derives candidate ports from a job's id. They lie above Linux's range of ephemeral ports.
std::vector<std::uint16_t> ports_for_job(std::string_view job);

}  // namespace rankwise::detail

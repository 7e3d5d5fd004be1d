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

/// `rankwise run` sets this environment variable to the path of a file. A rank appends to that
/// file, as a binary int, the rank that a PeerError blames. In an elastic job, whose ranks change,
/// the process whose own exception has ended the job appends its number of kProcessVariable
/// instead.
constexpr const char* kBlameVariable = "RANKWISE_BLAME_FILE";

/// `rankwise run` sets this one to the path of another file. A rank appends a line to it once its
/// world has saved after a preemption, and has ended well.
constexpr const char* kSavedVariable = "RANKWISE_SAVED_FILE";

/// A process that has this environment variable, with the value 1, is no founder of an elastic job.
/// It waits until the running job admits it.
constexpr const char* kJoinVariable = "RANKWISE_JOIN";

/// `rankwise run --elastic` sets the first of these variables to the path of a file, and the second
/// to a number that no other process of the job has. A founder's number is its rank. The launcher
/// and the processes append lines of text to the file, each by one write:
///
///     died P            The launcher has seen process P end.
///     members P P ...   A generation has these processes. Its rank 0 writes this before it starts.
///                       They are in the order of their ranks, and one without a number is -1.
///     ended P           Process P knows that the job is over.
///     fixed P           Process P starts a world of run(), which cannot go on after a loss.
constexpr const char* kMembershipFileVariable = "RANKWISE_MEMBERSHIP_FILE";
constexpr const char* kProcessVariable = "RANKWISE_PROCESS";

/// Appends the bytes, by one write, to the file that the variable names. Without such a file, it
/// does nothing.
void append_to_launcher_file(const char* variable, std::string_view bytes);
/// Appends a process's number to the file of kBlameVariable.
void blame_process(int number);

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

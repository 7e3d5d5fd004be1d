// This header declares Config, which describes a world: its backend, its size, its timeout and its
// options. A program fills one in, or loads it from JSON, and passes it to run() or Process.
// docs/configuration.md lists every key with its limits.

#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rankwise/cluster.hpp"
#include "rankwise/fault.hpp"
#include "rankwise/mesh.hpp"
#include "rankwise/trace.hpp"

namespace rankwise {

class CommunicationPrimitive;
struct Config;

/// One backend connection for each rank that runs in this process. See primitive.hpp.
using Primitives = std::vector<std::unique_ptr<CommunicationPrimitive>>;

/// A function that connects the ranks that run in this process. If `config.rank` is set, it returns
/// one primitive, for that rank. Otherwise it returns `config.world_size` of them, in rank order.
using Backend = std::function<Primitives(const Config& config)>;

/// Backends of your own, by the name that selects them in Config::backend.
using Backends = std::map<std::string, Backend, std::less<>>;

namespace detail {
/// How long the "tcp" and "nccl" backends wait at each step of finding a hang or a frozen rank.
/// Rankwise's own tests shorten these. They are no part of the interface, and have no JSON keys.
struct Intervals {
  /// A blocked rank tells rank 0 this often that it waits. Rank 0 then looks for a deadlock.
  std::chrono::nanoseconds report = std::chrono::seconds(2);
  /// Rank 0 waits this long for the ranks' answers to a survey, and for members that have yet to
  /// make a call on which others disagree.
  std::chrono::nanoseconds survey = std::chrono::seconds(1);
  /// A rank is not taken for frozen before it has been silent this long, whatever the timeout.
  std::chrono::nanoseconds silence = std::chrono::seconds(5);
};

/// What the world of one generation of run_elastic() does differently. Its timeouts are losses.
struct GenerationSetup {
  /// A process keeps this local rank, and so its GPU, whatever its rank becomes.
  std::optional<int> local_rank;
  /// The start of the world calls it periodically. It throws once that start cannot succeed.
  std::function<void()> check_start;
};
}  // namespace detail

/// The description of a world, which is the set of all ranks of a job. Each field has the name of
/// its JSON key. run() checks the fields again, so a bad value that is set from code also throws a
/// ConfigError. "The launcher" below is torchrun, mpirun, srun or `rankwise run`.
struct Config {
  /// The options of the simulator. The other backends ignore them.
  struct Sim {
    /// The hardware whose timing the virtual clock follows.
    Cluster cluster = Cluster::preset("h100");
    /// If it is set, it overrides the cluster's number of ranks per node.
    std::optional<int> ranks_per_node;
    /// Each call, each elapse() and each kernel of a virtual GPU takes longer by a random share of
    /// its own time, from 0 up to `jitter`. The random numbers come from `seed`.
    double jitter = 0;
    /// The faults to inject.
    std::vector<Fault> faults;
    /// If ranks stay in their own code for this long by the wall clock, while no call makes
    /// progress, the simulator names them on standard error. That is a notice, not an error.
    std::chrono::nanoseconds stuck_after = std::chrono::seconds(10);
    /// A callback that runs when an injected crash happens, while all ranks are paused. It must not
    /// make communication calls, or use a virtual GPU. It has no JSON key.
    std::function<void(int rank)> on_crash;
    /// Whether the first finding of the checks of training is a TrainingError. Otherwise each
    /// finding is a warning on standard error.
    bool strict = false;
    /// The checks of training that are switched off. "drift" names the comparison of replicas, and
    /// "drift:PATTERN" names it for the parameters whose names match a shell pattern.
    std::vector<std::string> ignore;
    /// If it is not empty, only these ranks run, and the others are taken to behave as the played
    /// member of each group. It needs the device "meta".
    std::vector<int> play;
  };

  /// How the processes of the "tcp" and "nccl" backends find and reach each other.
  struct Tcp {
    /// The "host:port" on which rank 0 listens. If it is empty, the launcher provides it.
    std::string address;
    /// The network interface for data between hosts, such as "eth0". If it is empty, a rank uses
    /// the interface through which it reaches rank 0.
    std::string interface;
    /// A text that is the same on all ranks of this job, and differs from that of any other job or
    /// attempt. Ranks connect only if theirs are equal. It need not be secret. If it is empty, it
    /// comes from the launcher and RANKWISE_JOB_ID. It has no JSON key.
    std::string job;
    /// Whether this rank moves data through shared memory to ranks on its own host. A pair does so
    /// only if both ranks allow it, and uses TCP otherwise.
    bool shared_memory = true;
    /// If it is above 0, ranks that are threads act as hosts of that many ranks each. Rankwise's
    /// own tests set it. It is no part of the interface, and has no JSON key.
    int threads_per_host = 0;
  };

  /// The options of the "nccl" backend. The other backends ignore them.
  struct Nccl {
    /// Whether floating-point sums, averages and products give the same bits as fold() and the
    /// simulator. Otherwise NCCL computes them, in an order of its own.
    bool exact = false;
    /// Whether collectives are launched in one order with transfers. Without this, a repeated
    /// collective is always launched at once, and the GPU may have to run it beside a transfer.
    bool check = true;
    /// With these, allgathers and transfers respectively move their data by copies between GPUs,
    /// which use no SMs. Both apply only where the ranks are threads of one process.
    bool copy_allgather = false;
    bool copy_transfers = false;
    /// Whether the training library's buckets are registered with NCCL, which can then use them
    /// without a copy. On NVSwitch, each launch then blocks the host until the node's ranks launch.
    bool register_buckets = false;

    // The next two are no part of the interface, and have no JSON keys.
    /// Whether a process starts without a GPU, and is given one later. The PyTorch backend sets it.
    bool binds_late = false;
    /// Whether ranks that are threads launch as processes do. Rankwise's own tests set it.
    bool threads_act_as_processes = false;
  };

  /// The sizes between which the world of run_elastic() may shrink and grow.
  struct Elastic {
    /// With fewer survivors than this, the PeerError ends the job.
    int min_size = 1;
    /// Newcomers wait while the world has this many ranks. If it is empty, there is no limit.
    std::optional<int> max_size;

    bool operator==(const Elastic&) const = default;
  };

  /// The backend: "sim", "tcp", "nccl", or a name in `backends`. If it is empty, it is "tcp" under
  /// a launcher or when `rank` is set, and "sim" otherwise.
  std::string backend;
  /// The number of ranks. If it is empty, it comes from the launcher, or else is 1. If it is above
  /// 1, a launcher that started only one process is ignored.
  std::optional<int> world_size;
  /// The one rank that this process runs. If it is empty, it comes from the launcher. Without a
  /// launcher, this process then runs all ranks, each on a thread.
  std::optional<int> rank;
  /// How long each wait for a call, and the start of the world, may take before a TimeoutError.
  std::chrono::nanoseconds timeout = std::chrono::seconds(600);
  /// The seed of the random streams in random.hpp, and of the simulator's jitter. All ranks must
  /// have the same.
  std::uint64_t seed = 0;
  /// What ProcessGroup::device() returns. "cpu" is the host, and "cuda" is the GPU of the local
  /// rank. "auto" means "cuda" on NCCL, and "cpu" on the other backends. "virtual" is a simulated
  /// GPU, and "meta" is the same without values. Those two need the backend "sim".
  std::string device = "auto";
  /// The axes for Mesh::from_config(). It may be empty if the program does not call that. All ranks
  /// must have the same.
  std::vector<Mesh::Axis> mesh;
  /// Whether a NaN or an infinity in the input of a collective ends the world with a NumericError.
  bool check_finite = false;
  /// The file that receives a Perfetto trace of all ranks, even if the run fails. If it is empty,
  /// no trace is written.
  std::filesystem::path trace;
  /// The greatest size of the trace, in bytes. Each rank stops writing at an equal share of it.
  std::int64_t trace_limit = std::int64_t{256} << 20;
  /// A callback that receives each event of this process's ranks after the event has ended. The
  /// work of a virtual GPU comes once its time is known, which may be ahead of now(). The callback
  /// runs on the rank's thread, and never on two threads at once. It must not make communication
  /// calls, or use a virtual GPU. If it throws, the world ends. It has no JSON key.
  std::function<void(const TraceEvent&)> on_event;
  Sim sim;
  Tcp tcp;
  Nccl nccl;
  /// Backends of your own, which `backend` can then name. It has no JSON key.
  Backends backends;
  /// The file that load() read. Errors name it when a value turns out to conflict with
  /// the launcher.
  std::string source;
  /// This field is no part of the interface.
  detail::Intervals intervals;
  /// The options of run_elastic(), which takes the defaults if it is empty. run() ignores it. All
  /// ranks must have the same.
  std::optional<Elastic> elastic;
  /// This field is no part of the interface.
  std::optional<detail::GenerationSetup> generation;

  /// Reads a config from a JSON file, as parse() does. Relative paths in it start at the file's
  /// folder. A file that cannot be read also throws a ConfigError.
  static Config load(const std::filesystem::path& file, Backends backends = {});
  /// Reads a config from JSON text, which may have comments and trailing commas. Relative paths in
  /// it start at the working directory. `backends` holds the backends of your own that it may name.
  /// For a bad key or value, it throws a ConfigError that names the key, its value and the values
  /// that are allowed.
  static Config parse(std::string_view json, Backends backends = {});
  /// Loads the file that the variable RANKWISE_CONFIG names. Without one, it returns the defaults.
  static Config from_environment(Backends backends = {});

  /// Returns JSON that parse() reads back to the same values. Fields with no JSON key are left out.
  std::string to_json() const;
};

}  // namespace rankwise

// This header controls a test double of CUDA and NCCL, which runs Rankwise's GPU code on the host.
// Tests include this header, and no other of the double's. A test that passes on the double proves
// nothing about a real GPU.
//
// The double takes every liberty that CUDA and NCCL may take:
//
//  - Device memory starts as garbage, and the host faults if it touches it.
//  - Streams run late and in a random order, or else through one hardware queue for each GPU.
//  - Freeing memory, pinning it, loading a kernel and launching into a full queue all wait for the
//    GPU, while they hold a lock that all other calls need.
//  - A send waits for its receive, and a communicator runs one group at a time. Joining a
//    communicator blocks the host, and so does the first use of each direction of a pair, and of
//    each kind of collective, once below 256 KiB and once above.
//  - Both ends of a transfer must connect in the same way. A group's second transfer in one
//    direction of a pair starts only when all its first ones have ended.
//  - An NCCL kernel holds 32 SMs from its start to its end. A kernel that does not fit waits.
//  - A revoke and an abort stop the communicator's kernels at once, and then wait for them and for
//    frozen peers. An abort also waits for the GPU, and for the graphs that captured its calls.
//  - Only one thread is inside a communicator, except for error() and revoke(). An abort may
//    interrupt that thread only if NCCL has no revoke.
//  - Floats are summed in ring order and rounded at each step. Max and Min drop NaN.
//  - An aborted kernel gives its partners garbage.
//  - Ranks that launch different calls get garbage if the sizes are equal, and else hang. They
//    also hang if only some capture the call, or if only some pass registered memory. In a capture,
//    all memory from NCCL's allocator is registered.
//
// Streams can be captured and graphs replayed. What CUDA rejects during a capture throws a
// BackendError. Any other call that CUDA or NCCL forbids ends the process with a message.

#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <rankwise/detail/nccl_library.hpp>
#include <rankwise/stream.hpp>
#include <string>
#include <vector>

namespace rankwise::test::gpus {

/// Replaces CUDA and NCCL with the double. Call it before any use of CUDA. The double reads these
/// environment variables:
///
///     DOUBLE_GPUS          the number of GPUs; 32 by default
///     DOUBLE_ONE_QUEUE     if set, as use_one_queue(true)
///     DOUBLE_NCCL_VERSION  22809 by default
///     DOUBLE_FOLDER        where the ranks of several processes leave their messages
void install();
bool installed();

/// If on, each GPU runs one piece of work at a time, in the order of the launches on all its
/// streams. Call it only while the GPUs are idle. Returns the previous setting.
bool use_one_queue(bool on);
/// If on, kernels may use any host memory, as on a system with HMM. It is off by default.
void use_host_memory(bool on);
/// Sets the number of GPUs.
void set_count(int count);
/// Sets whether GPUs can have peer access, as they can by default. Call it only while
/// they are idle.
void set_linked(bool linked);
/// If on, each GPU has a driver lock of its own, and pinning memory or joining a communicator waits
/// only for that GPU. Threads can then play separate processes. Call it only while the GPUs are
/// idle. Returns the previous setting.
bool set_separate_processes(bool on);
/// Sets the number of SMs of each GPU, which is 132 by default. Call it only while the GPUs are
/// idle. Returns the previous number.
int set_sms(int count);
/// If on, NCCL behaves as on a host with NVSwitch. Each launch of an allreduce, an allgather or a
/// reduce_scatter that is captured or has registered memory then blocks the host until all ranks
/// launch it, and no abort ends that wait. Returns the previous setting.
bool use_nvls(bool on);
/// Sets NCCL's version code, which decides what the library can do. Returns the previous one.
int set_nccl_version(int version);

/// Keeps later work on the stream from starting, until it is released or destroyed.
class Hold {
 public:
  explicit Hold(const Stream& stream);
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;
  ~Hold() { release(); }
  void release();

 private:
  std::shared_ptr<std::atomic<bool>> released_;
};

/// Keeps later work on the stream from starting, until any communicator is aborted.
void hold_until_abort(const Stream& stream);

/// Runs queued work until every stream is empty or blocked.
void run_until_blocked();

/// Returns the text of the innermost range around each NCCL launch on that GPU, and forgets them.
/// It keeps the last 1,024. A launch outside all ranges has an empty text.
std::vector<std::string> launch_ranges(int gpu);

/// Makes the next call of `function` on that GPU throw a BackendError. The name is that of a
/// detail::Cuda function, such as "allocate", or "nccl join", "nccl launch", "nccl revoke",
/// "nccl abort", "nccl allocate", "nccl free" or "nccl register". `times` replaces the number of
/// calls that are still to fail.
void fail_next(int gpu, const std::string& function, int times = 1);
/// Makes NCCL's kernels on that GPU hang, and its communicators report an error, until
/// they are aborted.
void break_network(int gpu);
/// Plays a stopped process. While on, NCCL's kernels on that GPU make no progress unless they are
/// aborted, and its peers' calls of revoke() and abort() do not return.
void freeze(int gpu, bool on);
/// Sets a hook that runs on the launching thread before each NCCL launch. Null removes it.
void before_nccl_launch(std::function<void(int gpu)> hook);

/// What the double has counted since the process started.
struct Counts {
  long allocations = 0;  ///< Memory, pinned memory, streams, events and communicators created.
  long live_memory = 0;  ///< Device and pinned allocations that are not yet freed.
  long live_communicators = 0;
  long pageable_copies = 0;
  long peer_copies = 0;
  long kernels = 0;  ///< Kernel launches other than NCCL's.
  long nccl_groups = 0;
  long nccl_reductions = 0;
  long nccl_mismatches = 0;  ///< Messages that a kernel got from a rank which made another call.
  long nccl_registrations = 0;
  long nccl_joins = 0;
  /// Launches that began while another thread was launching on that GPU, which NCCL calls unsafe.
  long nccl_concurrent_launches = 0;
  long host_waits = 0;      ///< Synchronisations of a stream, an event or a device, and frees.
  long graph_launches = 0;  ///< A graph's kernels and NCCL calls count once, when it is captured.
  std::array<long, 10> nccl_commands_by_kind{};

  long nccl_commands(nccl::Command::Kind kind) const {
    return nccl_commands_by_kind.at(static_cast<std::size_t>(kind));
  }
};
Counts counts();
/// Returns the calling thread's part of Counts::host_waits.
long host_waits_of_thread();

/// Returns the calling thread's current device.
int current_gpu();

}  // namespace rankwise::test::gpus

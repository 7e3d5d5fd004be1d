// This header defines the emulated machine that the CUDA and NCCL doubles share: its GPUs' memory
// and the work on their streams. Only files in tests/double use it. One mutex guards all its state,
// and a second one plays the CUDA driver's process-wide lock.

#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <random>
#include <set>
#include <vector>

#include "double.hpp"
#include "memory_block.hpp"

namespace rankwise::test::gpus {

/// Ends the process, and prints `rule`, unless `holds` is true.
void require(bool holds, std::string_view rule);

/// A piece of a stream's work. It is called repeatedly until it returns true.
using Step = std::function<bool()>;
/// Makes a fresh Step each time that the work is queued, which a graph does at each launch.
using StepFactory = std::function<Step()>;

class Capture;

/// The work that is queued on one stream.
struct StreamQueue {
  struct Work {
    std::uint64_t order;
    Step step;
  };

  int gpu;
  std::deque<Work> pending;
  std::uint64_t issued = 0;
  std::shared_ptr<Capture> capture;
  std::set<std::size_t> last_nodes;  ///< The nodes of `capture` that the next work follows.

  std::uint64_t finished() const { return issued - pending.size(); }
};

/// A point in a stream's work, such as an event records.
struct StreamPosition {
  std::shared_ptr<const StreamQueue> queue;
  std::uint64_t count = 0;

  bool passed() const { return !queue || queue->finished() >= count; }
};

/// Holds the GPUs' memory and streams. Every other non-static member needs the state lock, which
/// call() and lock() return.
class Machine {
 public:
  using Lock = std::unique_lock<std::mutex>;
  /// The locks that a call into the CUDA driver holds while it runs.
  struct DriverCall {
    Lock driver;
    Lock state;
  };

  /// Returns the process's one machine, which is never destroyed.
  static Machine& get();

  /// Begins a driver call by taking both locks. Throws if fail_next() has named this function.
  DriverCall call(int gpu, const std::string& function);
  void fail_if_asked(int gpu, const std::string& function);
  Lock lock() { return Lock(state_); }

  /// Takes over the block and returns its device address, or null if the block is empty.
  void* add(std::unique_ptr<MemoryBlock> block);
  MemoryBlock& block_at(const void* address) const;
  void free(int gpu, void* address);
  /// Returns the GPU that owns a device address, or nothing for a host address.
  std::optional<int> owner(const void* address) const;
  /// Returns whether the address belongs to that GPU, or to a peer to which it has access.
  bool reaches(int gpu, const void* address) const;
  /// Translates a device address to a host pointer. The bytes must lie within one live block that
  /// the GPU can reach.
  std::byte* at(int gpu, const void* address, std::size_t bytes) const;
  /// Translates a device address without any check.
  static std::uintptr_t host_address(std::uintptr_t address);

  const std::shared_ptr<StreamQueue>& queue_of(const Stream& stream);
  CUstream_st* add_queue(int gpu);
  void remove_queue(CUstream_st* stream);
  /// Queues the work, or adds it to the stream's capture.
  void submit(DriverCall& call, const Stream& stream, StepFactory work);
  /// Queues a step on a stream that is not being captured, and first waits if its queue is full.
  StreamPosition enqueue(DriverCall& call, const Stream& stream, Step step);
  StreamPosition push(const std::shared_ptr<StreamQueue>& queue, Step step);
  /// Rejects a synchronisation of the GPU if one of its streams is being captured.
  void require_no_capture(int gpu);

  /// Tries the first piece of work on each stream once. Returns whether any finished.
  bool advance();
  void advance_until(Lock& state, const std::function<bool()>& holds);
  void await_idle(DriverCall& call, int gpu);
  /// Waits for all the GPUs that share a process with `gpu`.
  void await_process_idle(DriverCall& call, int gpu);
  void count_host_wait();
  int free_sms(int gpu) { return sms - busy_sms[gpu]; }

  int gpus = 32;
  bool one_queue = false;
  int sms = 132;
  std::map<int, int> busy_sms;  ///< By GPU.
  std::set<int> frozen;
  bool linked = true;
  bool host_memory = false;
  std::set<std::pair<int, int>> peers;
  std::atomic<bool> separate_processes = false;
  long aborts = 0;
  std::uint64_t captures = 0;
  Counts counts;
  std::map<std::pair<int, std::string>, int> failures;

 private:
  Machine();
  bool is_next(const StreamQueue& queue) const;

  std::array<std::mutex, 1024> drivers_;
  std::mutex state_;
  std::condition_variable on_work_;
  std::map<std::uintptr_t, std::unique_ptr<MemoryBlock>> blocks_;
  std::map<std::pair<int, const void*>, std::shared_ptr<StreamQueue>> queues_;
  std::vector<std::shared_ptr<StreamQueue>> busy_;
  std::uint64_t launches_ = 0;
  std::mt19937 random_{1};
};

/// Copies the job of a kernel launch, and returns a function that runs all its threads on the host.
std::function<void()> emulate(const void* kernel, const void* job, int gpu, std::int64_t threads);

/// Returns the text of the calling thread's innermost range, or an empty one.
std::string current_range();

void install_cuda();
void install_nccl();

}  // namespace rankwise::test::gpus

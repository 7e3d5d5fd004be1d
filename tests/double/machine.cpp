// This file implements Machine, and most of the controls in double.hpp. Queued work runs on a
// background thread after a short lag, or on any thread that waits for it.

#include "machine.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <utility>

#include "capture.hpp"

namespace rankwise::test::gpus {
namespace {

/// Marks a device address. No processor maps an address with this bit, so the host faults on it.
constexpr std::uintptr_t kDeviceBit = std::uintptr_t{1} << 55;
constexpr std::size_t kLaunchQueueDepth = 1024;
constexpr std::chrono::microseconds kLag{300};

bool is_installed = false;
thread_local long thread_host_waits = 0;

}  // namespace

void require(bool holds, std::string_view rule) {
  if (holds) return;
  std::fprintf(stderr, "the GPU double: a rule was broken: %s\n", std::string(rule).c_str());
  std::abort();
}

Machine& Machine::get() {
  static auto* const machine = new Machine;
  return *machine;
}

Machine::Machine() {
  std::thread([this] {
    for (;; std::this_thread::sleep_for(kLag)) {
      Lock state = lock();
      on_work_.wait(state, [&] { return !busy_.empty(); });
      while (advance()) {
      }
    }
  }).detach();
}

Machine::DriverCall Machine::call(int gpu, const std::string& function) {
  DriverCall call{Lock(drivers_.at(separate_processes ? gpu % drivers_.size() : 0)), lock()};
  require(gpu >= 0 && gpu < gpus, "a call names a GPU that exists");
  fail_if_asked(gpu, function);
  return call;
}

void Machine::fail_if_asked(int gpu, const std::string& function) {
  const auto left = failures.find({gpu, function});
  if (left == failures.end() || left->second == 0) return;
  --left->second;
  throw BackendError(function + " failed, as injected");
}

void* Machine::add(std::unique_ptr<MemoryBlock> block) {
  if (block->bytes().empty()) return nullptr;
  const std::uintptr_t address =
      reinterpret_cast<std::uintptr_t>(block->bytes().data()) | kDeviceBit;
  blocks_[address] = std::move(block);
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void Machine::free(int gpu, void* address) {
  require(owner(address) == gpu && blocks_.erase(reinterpret_cast<std::uintptr_t>(address)) == 1,
          "what is freed was allocated");
}

std::optional<int> Machine::owner(const void* address) const {
  const auto value = reinterpret_cast<std::uintptr_t>(address);
  if ((value & kDeviceBit) == 0) return std::nullopt;
  const auto after = blocks_.upper_bound(value);
  require(after != blocks_.begin(), "a device address is of live memory");
  return std::prev(after)->second->gpu();
}

bool Machine::reaches(int gpu, const void* address) const {
  const std::optional<int> holder = owner(address);
  return holder ? *holder == gpu || peers.contains({gpu, *holder}) : host_memory;
}

MemoryBlock& Machine::block_at(const void* address) const {
  return *blocks_.at(reinterpret_cast<std::uintptr_t>(address));
}

std::byte* Machine::at(int gpu, const void* address, std::size_t bytes) const {
  require(reaches(gpu, address), "a GPU's kernels use only its own memory, and its peers'");
  if (!owner(address)) return static_cast<std::byte*>(const_cast<void*>(address));
  const auto value = reinterpret_cast<std::uintptr_t>(address);
  const auto& [begin, block] = *std::prev(blocks_.upper_bound(value));
  require(value + bytes <= begin + block->bytes().size(), "an access lies within live memory");
  return reinterpret_cast<std::byte*>(host_address(value));  // NOLINT(performance-no-int-to-ptr)
}

std::uintptr_t Machine::host_address(std::uintptr_t address) { return address & ~kDeviceBit; }

const std::shared_ptr<StreamQueue>& Machine::queue_of(const Stream& stream) {
  const int gpu = stream.device().index;
  std::shared_ptr<StreamQueue>& queue = queues_[{gpu, stream.native()}];
  if (!queue && stream.native() == nullptr) queue = std::make_shared<StreamQueue>(StreamQueue{gpu});
  require(queue != nullptr, "a stream is live, and of its GPU");
  return queue;
}

CUstream_st* Machine::add_queue(int gpu) {
  auto queue = std::make_shared<StreamQueue>(StreamQueue{gpu});
  auto* stream = reinterpret_cast<CUstream_st*>(queue.get());
  queues_[{gpu, stream}] = std::move(queue);
  return stream;
}

void Machine::remove_queue(CUstream_st* stream) {
  queues_.erase({reinterpret_cast<StreamQueue*>(stream)->gpu, stream});
}

void Machine::submit(DriverCall& call, const Stream& stream, StepFactory work) {
  const std::shared_ptr<StreamQueue> queue = queue_of(stream);
  if (queue->capture) return queue->capture->add(*queue, std::move(work));
  advance_until(call.state, [&] { return queue->pending.size() < kLaunchQueueDepth; });
  push(queue, work());
}

StreamPosition Machine::enqueue(DriverCall& call, const Stream& stream, Step step) {
  const std::shared_ptr<StreamQueue> queue = queue_of(stream);
  if (queue->capture) queue->capture->reject("this work cannot be captured");
  advance_until(call.state, [&] { return queue->pending.size() < kLaunchQueueDepth; });
  return push(queue, std::move(step));
}

void Machine::require_no_capture(int gpu) {
  for (const auto& [key, queue] : queues_) {
    if (key.first == gpu && queue && queue->capture)
      queue->capture->reject("the device is synchronised");
  }
}

StreamPosition Machine::push(const std::shared_ptr<StreamQueue>& queue, Step step) {
  if (queue->pending.empty()) busy_.push_back(queue);
  queue->pending.push_back({++launches_, std::move(step)});
  on_work_.notify_one();
  return {queue, ++queue->issued};
}

bool Machine::is_next(const StreamQueue& queue) const {
  return !one_queue || std::ranges::none_of(busy_, [&](const std::shared_ptr<StreamQueue>& other) {
    return other->gpu == queue.gpu && !other->pending.empty() &&
           other->pending.front().order < queue.pending.front().order;
  });
}

bool Machine::advance() {
  std::ranges::shuffle(busy_, random_);
  bool moved = false;
  for (const std::shared_ptr<StreamQueue>& queue : busy_) {
    if (!is_next(*queue) || !queue->pending.front().step()) continue;
    queue->pending.pop_front();
    moved = true;
  }
  std::erase_if(busy_,
                [](const std::shared_ptr<StreamQueue>& queue) { return queue->pending.empty(); });
  return moved;
}

void Machine::advance_until(Lock& state, const std::function<bool()>& holds) {
  while (!holds()) {
    if (advance()) continue;
    state.unlock();
    std::this_thread::sleep_for(kLag / 3);
    state.lock();
  }
}

void Machine::await_idle(DriverCall& call, int gpu) {
  advance_until(call.state, [&] {
    return std::ranges::none_of(
        busy_, [&](const std::shared_ptr<StreamQueue>& queue) { return queue->gpu == gpu; });
  });
}

void Machine::await_process_idle(DriverCall& call, int gpu) {
  if (separate_processes) return await_idle(call, gpu);
  advance_until(call.state, [&] { return busy_.empty(); });
}

void Machine::count_host_wait() { ++counts.host_waits, ++thread_host_waits; }

void install() {
  if (const char* count = std::getenv("DOUBLE_GPUS")) set_count(std::stoi(count));
  use_one_queue(std::getenv("DOUBLE_ONE_QUEUE") != nullptr);
  install_cuda();
  install_nccl();
  is_installed = true;
}

bool installed() { return is_installed; }

bool use_one_queue(bool on) {
  const Machine::Lock state = Machine::get().lock();
  return std::exchange(Machine::get().one_queue, on);
}

void set_linked(bool linked) {
  const Machine::Lock state = Machine::get().lock();
  Machine::get().linked = linked;
  Machine::get().peers.clear();
}

bool set_separate_processes(bool on) { return Machine::get().separate_processes.exchange(on); }

long host_waits_of_thread() { return thread_host_waits; }

void use_host_memory(bool on) {
  const Machine::Lock state = Machine::get().lock();
  Machine::get().host_memory = on;
}

int set_sms(int count) {
  require(count > 0, "a GPU has an SM");
  const Machine::Lock state = Machine::get().lock();
  return std::exchange(Machine::get().sms, count);
}

void freeze(int gpu, bool on) {
  const Machine::Lock state = Machine::get().lock();
  if (on) {
    Machine::get().frozen.insert(gpu);
  } else {
    Machine::get().frozen.erase(gpu);
  }
}

void set_count(int count) {
  const Machine::Lock state = Machine::get().lock();
  Machine::get().gpus = count;
}

Hold::Hold(const Stream& stream) : released_(std::make_shared<std::atomic<bool>>(false)) {
  Machine::DriverCall call = Machine::get().call(stream.device().index, "hold");
  Machine::get().enqueue(call, stream, [released = released_] { return released->load(); });
}

void Hold::release() { *released_ = true; }

void hold_until_abort(const Stream& stream) {
  Machine& machine = Machine::get();
  Machine::DriverCall call = machine.call(stream.device().index, "hold");
  machine.enqueue(call, stream, [&, before = machine.aborts] { return machine.aborts > before; });
}

// A step may send a message without finishing, so one pass in which nothing finishes does not show
// that all streams are blocked.
void run_until_blocked() {
  const Machine::Lock state = Machine::get().lock();
  for (int idle_passes = 0; idle_passes < 3;)
    idle_passes = Machine::get().advance() ? 0 : idle_passes + 1;
}

void fail_next(int gpu, const std::string& function, int times) {
  const Machine::Lock state = Machine::get().lock();
  Machine::get().failures[{gpu, function}] = times;
}

Counts counts() {
  const Machine::Lock state = Machine::get().lock();
  return Machine::get().counts;
}

}  // namespace rankwise::test::gpus

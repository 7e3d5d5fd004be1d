// Implements memory.hpp. Every allocation and every release in this file holds a DriverLock.

#include "rankwise/detail/memory.hpp"

#include <fmt/format.h>

#include <condition_variable>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "rankwise/detail/cuda.hpp"
#include "rankwise/detail/never_destroyed.hpp"
#include "rankwise/detail/release.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::detail {
namespace {

struct DriverLockState {
  std::mutex mutex;
  std::condition_variable released;
  const void* key = nullptr;
  int holders = 0;
};

DriverLockState& driver_lock_state() { return never_destroyed<DriverLockState>(); }

/// The objects whose graphs are gone, by GPU. CUDA reports that on a thread which may not call
/// CUDA, so they wait here for a thread that may. Like the graphs, they can outlive any world.
struct AfterGraphs {
  std::mutex mutex;
  std::map<int, std::vector<std::shared_ptr<void>>> objects;
};

AfterGraphs& after_graphs() { return never_destroyed<AfterGraphs>(); }

template <class Free>
void free_or_keep(const Device& gpu, const Free& free) {
  const Stream stream = Stream::current(gpu);
  if (cuda().capture_id(stream)) {
    // Captured work may use the memory at each launch of the graph.
    return keep_with_graph(stream, std::shared_ptr<void>(nullptr, [free](void*) {
                             const DriverLock driver_lock;
                             release_quietly(free);
                           }));
  }
  release_after_graphs(gpu);
  const DriverLock driver_lock;
  free();
}

template <class Free>
Tensor wrap_owned(void* memory, std::size_t count, const Device& gpu, const Device& location,
                  Free free) {
  const std::shared_ptr<void> owner(memory, [gpu, free = std::move(free)](void*) {
    release_quietly([&] { free_or_keep(gpu, free); });
  });
  return Tensor::wrap(memory, {count}, DType::UInt8, location, owner);
}

Tensor wrap_allocation(void* memory, void (Cuda::*free)(int, void*), std::size_t count,
                       const Device& gpu, const Device& location) {
  return wrap_owned(memory, count, gpu, location, [=] { (cuda().*free)(gpu.index, memory); });
}

}  // namespace

Tensor device_bytes(std::size_t count, const Device& device, const CallSite& site) {
  return uninitialized({count}, DType::UInt8, device, site);
}

Tensor pinned_bytes(std::size_t count, const Device& gpu) {
  require_gpu(gpu);
  if (count == 0) return Tensor::wrap(nullptr, {0}, DType::UInt8, Device::cpu());
  release_after_graphs(gpu);
  void* memory = nullptr;
  try {
    const DriverLock driver_lock;
    memory = cuda().allocate_pinned(gpu.index, count);
  } catch (const BackendError& error) {
    throw BackendError(
        fmt::format("cannot allocate {} bytes for {}: {}", count, to_string(gpu), error.what()));
  }
  return wrap_allocation(memory, &Cuda::free_pinned, count, gpu, Device::cpu());
}

std::optional<Tensor> imported_bytes(const Cuda::IpcHandle& handle, std::size_t count,
                                     const Device& gpu) {
  const DriverLock driver_lock;
  void* memory = cuda().import_memory(gpu.index, handle);
  if (memory == nullptr) return std::nullopt;
  return wrap_allocation(memory, &Cuda::close_import, count, gpu, gpu);
}

Tensor owned_bytes(void* memory, std::size_t count, const Device& gpu, std::function<void()> free) {
  return wrap_owned(memory, count, gpu, gpu, std::move(free));
}

void keep_with_cuda_graph(const Stream& stream, std::shared_ptr<void> object) {
  auto hand_over = [gpu = stream.device().index, object = std::move(object)](void*) mutable {
    const std::scoped_lock lock(after_graphs().mutex);
    after_graphs().objects[gpu].push_back(std::move(object));
  };
  cuda().retain(stream, std::shared_ptr<void>(nullptr, std::move(hand_over)));
}

void release_after_graphs(const Device& gpu) {
  if (!is_cuda(gpu) || cuda().capture_id(Stream::current(gpu))) return;
  std::vector<std::shared_ptr<void>> dropped;  // It is destroyed after the lock is released.
  const std::scoped_lock lock(after_graphs().mutex);
  dropped.swap(after_graphs().objects[gpu.index]);
}

Tensor view_as(const Tensor& bytes, const Tensor& like) {
  return placed_at(like, bytes.data(), bytes.device(), std::make_shared<Tensor>(bytes));
}

DriverLock::DriverLock(const void* key) {
  DriverLockState& state = driver_lock_state();
  std::unique_lock lock(state.mutex);
  state.released.wait(lock, [&] { return state.holders == 0 || state.key == key; });
  state.key = key;
  ++state.holders;
}

DriverLock::~DriverLock() {
  DriverLockState& state = driver_lock_state();
  const std::scoped_lock lock(state.mutex);
  if (--state.holders == 0) state.released.notify_all();
}

}  // namespace rankwise::detail

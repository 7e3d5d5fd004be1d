// Implements the Driver of real GPUs on top of cuda().

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "device/drivers.hpp"
#include "rankwise/detail/cuda.hpp"
#include "rankwise/detail/memory.hpp"
#include "rankwise/detail/memory_table.hpp"
#include "rankwise/detail/never_destroyed.hpp"
#include "rankwise/detail/release.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::detail {
namespace {

Stream new_cuda_stream(const Device& gpu, bool high_priority) {
  require_gpu(gpu);
  const auto destroy = [index = gpu.index](CUstream_st* native) {
    release_quietly([&] { cuda().destroy_stream(index, native); });
  };
  return Driver::make<Stream>(gpu, {cuda().create_stream(gpu.index, high_priority), destroy});
}

Event new_cuda_event(const Device& gpu, bool timed) {
  require_gpu(gpu);
  const auto destroy = [index = gpu.index](CUevent_st* native) {
    release_quietly([&] { cuda().destroy_event(index, native); });
  };
  return Driver::make<Event>(gpu, {cuda().create_event(gpu.index, timed), destroy});
}

/// CUDA's copies must not overlap, so this copies pieces as long as the tensors' distance. Like
/// memmove, it reads each byte before it overwrites it. Returns false instead if that would take
/// too many pieces.
bool move_in_pieces(const Tensor& to, const Tensor& from) {
  constexpr std::size_t kMostPieces = 64;
  auto* out = static_cast<std::byte*>(to.data());
  const auto* in = static_cast<const std::byte*>(from.data());
  const auto distance = static_cast<std::size_t>(out < in ? in - out : out - in);
  if ((to.bytes() - 1) / distance >= kMostPieces) return false;
  const Stream stream = Stream::current(to.device());
  for (std::size_t done = 0; done < to.bytes(); done += distance) {
    const std::size_t size = std::min(to.bytes() - done, distance);
    const std::size_t at = out < in ? done : to.bytes() - done - size;
    cuda().copy(stream, out + at, in + at, size);
  }
  return true;
}

class CudaDriver final : public Driver {
 public:
  Tensor allocate(const Tensor& like, const Device& gpu, bool zeroed,
                  const CallSite& site) override {
    Tensor tensor = allocate_counted(like, gpu, site);
    if (!zeroed) return tensor;
    // A stream of its own clears the memory, so that the wait covers no other work.
    const Stream stream = create_stream(gpu, site);
    if (tensor.numel() > 0) cuda().clear(stream, tensor.data(), tensor.bytes());
    cuda().synchronize(stream);
    return tensor;
  }

  MemoryUse memory_use(const Device& gpu) override {
    require_gpu(gpu);
    return entry_of(gpu).second.use();
  }

  void require_values(const Tensor& tensor, const CallSite& /*site*/) override {
    throw UsageError(
        fmt::format("{} has no elements on the host; use to(Device::cpu())", to_string(tensor)));
  }

  void copy(const Tensor& to, const Tensor& from, const CallSite& site) override {
    const bool one_device = to.device() == from.device();
    if (overlap(to, from)) {
      // Managed or pinned memory can be wrapped for two devices at once.
      if (!one_device || !move_in_pieces(to, from)) to.copy_from(from.clone(site), site);
      return;
    }
    const bool to_gpu = is_cuda(to.device());
    if (to_gpu && !one_device) Stream::current(from.device()).synchronize(site);
    const Stream stream = Stream::current(to_gpu ? to.device() : from.device());
    cuda().copy(stream, to.data(), from.data(), to.bytes());
    if (!one_device) cuda().synchronize(stream);
  }

  void clear(const Tensor& tensor, const CallSite& /*site*/) override {
    cuda().clear(Stream::current(tensor.device()), tensor.data(), tensor.bytes());
  }

  Stream create_stream(const Device& gpu, const CallSite& /*site*/) override {
    return new_cuda_stream(gpu, /*high_priority=*/false);
  }

  Event create_event(const Device& gpu) override { return new_cuda_event(gpu, /*timed=*/false); }

  void launch(const Stream& /*stream*/, const Kernel& /*kernel*/, const std::function<void()>& body,
              BodyKind /*kind*/, const CallSite& /*site*/) override {
    if (body) body();
  }

  void record(const Stream& stream, const Event& event, const CallSite& /*site*/) override {
    cuda().record(stream, event);
  }

  void wait(const Stream& stream, const Event& event, const CallSite& site) override {
    is_cuda(event.device()) ? cuda().wait(stream, event) : event.synchronize(site);
  }

  void synchronize(const Stream& stream, const CallSite& /*site*/) override {
    cuda().synchronize(stream);
  }

  void synchronize(const Event& event, const CallSite& /*site*/) override {
    cuda().synchronize(event);
  }

  bool done(const Event& event, const CallSite& /*site*/) override { return cuda().done(event); }

  bool capturing(const Stream& stream) override { return cuda().capturing(stream); }

  void begin_capture(const Stream& stream) override { cuda().begin_capture(stream); }

  std::shared_ptr<void> end_capture(const Stream& stream) override {
    return {cuda().end_capture(stream), [gpu = stream.device()](CUgraphExec_st* native) {
              release_quietly([&] {
                cuda().destroy_graph(gpu.index, native);
                release_after_graphs(gpu);
              });
            }};
  }

  void launch_graph(const Stream& stream, void* graph, const CallSite& /*site*/) override {
    cuda().launch_graph(stream, static_cast<CUgraphExec_st*>(graph));
  }

  void keep_with_graph(const Stream& stream, const std::shared_ptr<void>& object) override {
    keep_with_cuda_graph(stream, object);
  }

 private:
  /// The key is the GPU's index. A GPU belongs to the whole process.
  using Tables = std::map<int, MemoryTable>;

  Tables::value_type& entry_of(const Device& gpu) {
    const std::scoped_lock lock(mutex_);
    return *tables_.try_emplace(gpu.index).first;
  }

  Tensor allocate_counted(const Tensor& like, const Device& gpu, const CallSite& site) {
    require_gpu(gpu);
    if (like.numel() == 0) return placed_at(like, nullptr, gpu);
    Tables::value_type& entry = entry_of(gpu);
    MemoryTable& table = entry.second;
    void* memory = nullptr;
    try {
      release_after_graphs(gpu);
      const DriverLock driver_lock;
      memory = cuda().allocate(gpu.index, like.bytes());
    } catch (const OutOfMemoryError& error) {
      throw table.error(like, gpu, site, fmt::format(" ({})", error.what()));
    } catch (const BackendError& error) {
      throw BackendError(fmt::format("cannot allocate {} bytes for {}: {}", like.bytes(),
                                     to_string(gpu), error.what()));
    }
    const Tensor bytes = owned_bytes(memory, like.bytes(), gpu, [&entry, memory] {
      entry.second.remove(memory);
      cuda().free(entry.first, memory);
    });
    table.add(placed_at(like, memory, gpu), site);
    return view_as(bytes, like);
  }

  std::mutex mutex_;
  Tables tables_;
};

}  // namespace

Driver& cuda_driver() { return never_destroyed<CudaDriver>(); }

Stream high_priority_stream(const Device& gpu) {
  return new_cuda_stream(gpu, /*high_priority=*/true);
}

Event timed_event(const Device& gpu) { return new_cuda_event(gpu, /*timed=*/true); }

}  // namespace rankwise::detail

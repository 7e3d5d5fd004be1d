// The objects that rankwise._core hands to Python: a rank, its groups, and the handles of its
// calls.

#pragma once

#include <bit>
#include <mutex>
#include <unordered_map>

#include "bindings.hpp"
#include "rankwise/detail/group/host_only.hpp"
#include "rankwise/detail/group/rank.hpp"
#include "rankwise/detail/operation/channels.hpp"
#include "rankwise/dlpack.hpp"

namespace rankwise::python {

using std::chrono::nanoseconds;

/// A group, and the channel on which its transfers travel.
struct Communicator {
  Communicator(ProcessGroup made, std::uint64_t id, bool has_nccl)
      : group(has_nccl ? detail::host_only(made) : made),
        on_gpu(std::move(made)),
        channel(detail::transfer_channel({.id = id})) {}

  /// The same group twice: for tensors on the host, and for those on the rank's GPU.
  ProcessGroup group;
  ProcessGroup on_gpu;
  std::uint64_t channel;
};

struct Rank : std::enable_shared_from_this<Rank> {
  Rank(std::shared_ptr<detail::Rank> rank, bool nccl)
      : core(std::move(rank)),
        has_nccl(nccl),
        world(core->make_world(), 0, nccl),
        gpu(world.group.device().kind == Device::Kind::Virtual ? core->virtual_gpu() : Device()) {}

  /// `number` is a cudaStream_t. On a virtual GPU, its first use at `site` makes the stream.
  Stream stream_of(std::uintptr_t number, const CallSite& site = {}) {
    if (number == 0 || gpu.kind != Device::Kind::Virtual)
      return Stream::wrap(std::bit_cast<CUstream_st*>(number), gpu);
    const auto [entry, is_new] = streams.try_emplace(number);
    if (is_new) entry->second = Stream::create(gpu, site);
    return entry->second;
  }

  /// Any call may block, until other ranks of this process have had the GIL.
  template <class Work>
  auto without_gil(Work work) {
    const nb::gil_scoped_release release;
    const std::scoped_lock one_at_a_time(mutex);
    return work();
  }

  /// The same, for work that may wait for other ranks. Each of PyTorch's waits has its own timeout.
  template <class Work>
  auto within(std::int64_t timeout_ns, Work work) {
    return without_gil([&] {
      core->set_timeout(nanoseconds(timeout_ns));
      return work();
    });
  }

  std::shared_ptr<detail::Rank> core;
  bool has_nccl;
  Communicator world;
  /// Unless it is a virtual GPU, it is the host until bind_gpu().
  Device gpu;
  /// Those of a virtual GPU, by the numbers that the rank's process has given them.
  std::unordered_map<std::uintptr_t, Stream> streams;
  std::unordered_map<std::uint64_t, Event> events;
  std::mutex mutex;
};

struct Handle {
  Handle() = default;
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  /// Dropping a handle for which only a stream has waited counts as a use of the rank, and Python
  /// may do it on any thread.
  ~Handle() {
    if (gpu_rank && !gpu_rank->core->forked()) gpu_rank->without_gil([&] { handle = {}; });
  }

  /// The tensors of a call on the host. Python itself keeps those of a call on the GPU.
  std::vector<Tensor> owners;
  /// It is set if the call is on the GPU.
  std::shared_ptr<Rank> gpu_rank;
  CommHandle handle;
};

/// Takes over the tensor of a DLPack capsule.
inline Tensor take(nb::handle capsule) {
  void* managed = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
  if (managed == nullptr) throw nb::python_error();
  Tensor owner = from_dlpack(static_cast<DLManagedTensor*>(managed));
  PyCapsule_SetName(capsule.ptr(), "used_dltensor");
  return owner;
}

/// A capsule's deleter may need the GIL, so the library gets only these borrowed views, and never
/// runs it.
inline Tensor flat_view(const Tensor& owner, const Device& device, const std::string& name) {
  const Tensor view = Tensor::wrap(owner.data(), {owner.numel()}, owner.dtype(), device);
  return name.empty() ? view : view.named(name);
}

}  // namespace rankwise::python

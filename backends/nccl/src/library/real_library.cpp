// This file implements Library on NVIDIA's NCCL. It loads the shared library with dlopen, so that a
// program which does not use the backend runs without NCCL.

#include "library/real_library.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <nccl.h>

#include <bit>
#include <cstdlib>
#include <map>
#include <mutex>
#include <thread>

#include "rankwise/detail/cuda.hpp"

namespace rankwise::nccl {
namespace {

constexpr int kOldestVersion = 22200;

static_assert(static_cast<int>(Type::Int8) == ncclInt8);
static_assert(static_cast<int>(Type::UInt8) == ncclUint8);
static_assert(static_cast<int>(Type::Int32) == ncclInt32);
static_assert(static_cast<int>(Type::UInt32) == ncclUint32);
static_assert(static_cast<int>(Type::Int64) == ncclInt64);
static_assert(static_cast<int>(Type::UInt64) == ncclUint64);
static_assert(static_cast<int>(Type::Float16) == ncclFloat16);
static_assert(static_cast<int>(Type::Float32) == ncclFloat32);
static_assert(static_cast<int>(Type::Float64) == ncclFloat64);
static_assert(static_cast<int>(Type::BFloat16) == ncclBfloat16);
static_assert(static_cast<int>(Op::Sum) == ncclSum);
static_assert(static_cast<int>(Op::Product) == ncclProd);
static_assert(static_cast<int>(Op::Max) == ncclMax);
static_assert(static_cast<int>(Op::Min) == ncclMin);
static_assert(static_cast<int>(Op::Avg) == ncclAvg);

/// Opens NCCL's shared library. It is never closed, because NCCL's threads may outlive a world.
void* open_library() {
  const char* chosen = std::getenv("RANKWISE_NCCL_LIBRARY");
  if (chosen != nullptr && *chosen == '\0') chosen = nullptr;
  if (void* handle = dlopen(chosen != nullptr ? chosen : "libnccl.so.2", RTLD_NOW)) return handle;
  const std::string reason = dlerror();
  if (chosen == nullptr && !std::string_view(RANKWISE_NCCL_FALLBACK).empty()) {
    if (void* handle = dlopen(RANKWISE_NCCL_FALLBACK, RTLD_NOW)) return handle;
  }
  throw BackendError(fmt::format(
      "NCCL cannot be loaded ({}); install it, or set RANKWISE_NCCL_LIBRARY to its file", reason));
}

// Declares a member that points to the NCCL function of the same name.
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define RANKWISE_IMPORT(name) decltype(&::name) name = find<decltype(&::name)>(#name)

class RealLibrary final : public Library {
 public:
  int version() override { return version_; }

  UniqueId unique_id() override {
    ncclUniqueId id;
    check(ncclGetUniqueId(&id), "ncclGetUniqueId");
    return std::bit_cast<UniqueId>(id);
  }

  // The communicator is a blocking one, because a non-blocking one starts a thread
  // for every launch.
  ncclComm* join(const UniqueId& id, int rank, int size) override {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm = nullptr;
    const int device = detail::cuda().current_device();
    on_device(device, [&] {
      const ncclResult_t result =
          ncclCommInitRankConfig(&comm, size, std::bit_cast<ncclUniqueId>(id), rank, &config);
      check(wait_for_result(result, comm), "ncclCommInitRankConfig");
    });
    const std::scoped_lock lock(devices_mutex_);
    devices_[comm] = device;
    return comm;
  }

  // Outside a group, NCCL makes each call a group of its own.
  void launch(ncclComm* comm, const Stream& stream, std::span<const Command> group) override {
    const auto call = [&] {
      const ncclResult_t result = group.size() == 1 ? add(group.front(), comm, stream.native())
                                                    : add_group(group, comm, stream.native());
      check(wait_for_result(result, comm), "NCCL's launch");
    };
    on_device(stream.device().index, std::cref(call));
  }

  std::optional<std::string> error(ncclComm* comm) override {
    const ncclResult_t state = state_of(comm);
    return failed(state) ? std::optional("NCCL reports: " + explain(state)) : std::nullopt;
  }

  void revoke(ncclComm* comm) override {
    const auto function = find<ncclResult_t (*)(ncclComm_t, int flags)>("ncclCommRevoke");
    on_device(device_of(comm),
              [&] { check(wait_for_result(function(comm, 0), comm), "ncclCommRevoke"); });
  }

  void abort(ncclComm* comm) override {
    std::unique_lock lock(devices_mutex_);
    const int device = devices_.extract(comm).mapped();
    lock.unlock();
    try {
      on_device(device, [&] { ncclCommAbort(comm); });
    } catch (const BackendError&) {
      ncclCommAbort(comm);  // The device cannot be selected, but the peers still need the abort.
    }
  }

  void* allocate(int device, std::size_t bytes) override {
    void* memory = nullptr;
    on_device(device, [&] { check(ncclMemAlloc(&memory, bytes), "ncclMemAlloc"); });
    return memory;
  }

  // Unlike cudaFree, ncclMemFree unmaps the memory without waiting for the kernels that use it.
  void free(int device, void* memory) override {
    detail::cuda().synchronize_device(device);
    on_device(device, [&] { check(ncclMemFree(memory), "ncclMemFree"); });
  }

  void* register_buffer(ncclComm* comm, void* memory, std::size_t bytes) override {
    void* handle = nullptr;
    on_device(device_of(comm),
              [&] { check(ncclCommRegister(comm, memory, bytes, &handle), "ncclCommRegister"); });
    return handle;
  }

  void deregister_buffer(ncclComm* comm, void* handle) override {
    on_device(device_of(comm),
              [&] { check(ncclCommDeregister(comm, handle), "ncclCommDeregister"); });
  }

 private:
  // These functions are newer than the oldest header and library that Rankwise accepts.
  using AllToAll = ncclResult_t (*)(const void*, void*, std::size_t, ncclDataType_t, ncclComm_t,
                                    cudaStream_t);
  using Rooted = ncclResult_t (*)(const void*, void*, std::size_t, ncclDataType_t, int root,
                                  ncclComm_t, cudaStream_t);

  /// Also keeps NCCL's own CUDA calls from invalidating a capture of the program's.
  static void on_device(int device, const std::function<void()>& call) {
    detail::cuda().run_on(device, call);
  }

  int device_of(ncclComm* comm) {
    const std::scoped_lock lock(devices_mutex_);
    return devices_.at(comm);
  }

  template <class Function>
  Function find_optional(const char* name) const {
    return reinterpret_cast<Function>(dlsym(handle_, name));
  }

  template <class Function>
  Function find(const char* name) const {
    const auto function = find_optional<Function>(name);
    if (function == nullptr) throw BackendError(fmt::format("the NCCL library lacks {}", name));
    return function;
  }

  int checked_version() const {
    int found = 0;
    ncclGetVersion(&found);
    if (found >= kOldestVersion) return found;
    throw BackendError(fmt::format("NCCL {} is too old; Rankwise needs {} or later",
                                   version_text(found), version_text(kOldestVersion)));
  }

  static bool failed(ncclResult_t result) {
    return result != ncclSuccess && result != ncclInProgress;
  }

  std::string explain(ncclResult_t result) const {
    const std::string_view detail = ncclGetLastError(nullptr);
    return fmt::format("{}{}{}", ncclGetErrorString(result), detail.empty() ? "" : "; ", detail);
  }

  void check(ncclResult_t result, const char* call) const {
    if (failed(result)) throw BackendError(fmt::format("{} failed: {}", call, explain(result)));
  }

  ncclResult_t state_of(ncclComm_t comm) const {
    const std::scoped_lock lock(poll_mutex_);
    ncclResult_t state = ncclSuccess;
    const ncclResult_t result = ncclCommGetAsyncError(comm, &state);
    return failed(result) ? result : state;
  }

  /// Polls until the call is no longer in progress. That is needed because NCCL_COMM_BLOCKING=0
  /// makes communicators non-blocking, whatever their config says.
  ncclResult_t wait_for_result(ncclResult_t result, ncclComm_t comm) const {
    for (; result == ncclInProgress; std::this_thread::yield()) result = state_of(comm);
    return result;
  }

  ncclResult_t add_group(std::span<const Command> group, ncclComm_t comm,
                         cudaStream_t stream) const {
    check(ncclGroupStart(), "ncclGroupStart");
    ncclResult_t result = ncclSuccess;
    for (const Command& command : group) {
      result = add(command, comm, stream);
      if (failed(result)) break;
    }
    const ncclResult_t end = ncclGroupEnd();
    return failed(result) ? result : end;
  }

  ncclResult_t add(const Command& command, ncclComm_t comm, cudaStream_t stream) const {
    const auto& [kind, in, out, count, own_type, own_op, peer] = command;
    const auto type = static_cast<ncclDataType_t>(own_type);
    const auto op = static_cast<ncclRedOp_t>(own_op);
    switch (kind) {
      case Command::Kind::Send:
        return ncclSend(in, count, type, peer, comm, stream);
      case Command::Kind::Recv:
        return ncclRecv(out, count, type, peer, comm, stream);
      case Command::Kind::AllReduce:
        return ncclAllReduce(in, out, count, type, op, comm, stream);
      case Command::Kind::Reduce:
        return ncclReduce(in, out, count, type, op, peer, comm, stream);
      case Command::Kind::Broadcast:
        return ncclBroadcast(in, out, count, type, peer, comm, stream);
      case Command::Kind::AllGather:
        return ncclAllGather(in, out, count, type, comm, stream);
      case Command::Kind::ReduceScatter:
        return ncclReduceScatter(in, out, count, type, op, comm, stream);
      case Command::Kind::AllToAll:
        return alltoall_ != nullptr ? alltoall_(in, out, count, type, comm, stream)
                                    : ncclInvalidUsage;
      case Command::Kind::Gather:
        return gather_ != nullptr ? gather_(in, out, count, type, peer, comm, stream)
                                  : ncclInvalidUsage;
      case Command::Kind::Scatter:
        return scatter_ != nullptr ? scatter_(in, out, count, type, peer, comm, stream)
                                   : ncclInvalidUsage;
    }
    return ncclInvalidArgument;
  }

  // Serialises polls, because polling a non-blocking communicator frees its last job.
  mutable std::mutex poll_mutex_;
  std::mutex devices_mutex_;
  std::map<ncclComm*, int> devices_;  // ncclCommCuDevice fails once a communicator has an error.
  void* handle_ = open_library();
  RANKWISE_IMPORT(ncclGetVersion);
  // The version is checked before the lookup of functions that an old NCCL lacks.
  int version_ = checked_version();
  RANKWISE_IMPORT(ncclGetErrorString);
  RANKWISE_IMPORT(ncclGetLastError);
  RANKWISE_IMPORT(ncclGetUniqueId);
  RANKWISE_IMPORT(ncclCommInitRankConfig);
  RANKWISE_IMPORT(ncclCommGetAsyncError);
  RANKWISE_IMPORT(ncclCommAbort);
  RANKWISE_IMPORT(ncclGroupStart);
  RANKWISE_IMPORT(ncclGroupEnd);
  RANKWISE_IMPORT(ncclSend);
  RANKWISE_IMPORT(ncclRecv);
  RANKWISE_IMPORT(ncclAllReduce);
  RANKWISE_IMPORT(ncclReduce);
  RANKWISE_IMPORT(ncclBroadcast);
  RANKWISE_IMPORT(ncclAllGather);
  RANKWISE_IMPORT(ncclReduceScatter);
  RANKWISE_IMPORT(ncclMemAlloc);
  RANKWISE_IMPORT(ncclMemFree);
  RANKWISE_IMPORT(ncclCommRegister);
  RANKWISE_IMPORT(ncclCommDeregister);
  AllToAll alltoall_ = find_optional<AllToAll>("ncclAlltoAll");
  Rooted gather_ = find_optional<Rooted>("ncclGather");
  Rooted scatter_ = find_optional<Rooted>("ncclScatter");
};

}  // namespace

Library& real_library() {
  // The object is never destroyed, because an abandoned join may outlive static destructors.
  static auto* const table = new RealLibrary;
  return *table;
}

}  // namespace rankwise::nccl

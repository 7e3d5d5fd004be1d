#pragma once

// The table through which every call to NCCL goes, as cuda.hpp's is for CUDA.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "rankwise/stream.hpp"

struct ncclComm;

namespace rankwise::nccl {

/// All that NCCL computes on, and with, in its own numbering.
enum class Type { Int8, UInt8, Int32, UInt32, Int64, UInt64, Float16, Float32, Float64, BFloat16 };
enum class Op { Sum, Product, Max, Min, Avg };

/// The arguments of one of NCCL's functions.
struct Command {
  enum class Kind { Send, Recv, AllReduce, Reduce, Broadcast, AllGather, ReduceScatter };

  Kind kind;
  const void* in;
  void* out;
  std::size_t count;  ///< Of the smaller buffer.
  Type type = Type::UInt8;
  Op op = Op::Sum;
  int peer = 0;  ///< Or the root.
};

using UniqueId = std::array<std::uint64_t, 16>;

/// Functions throw NCCL's errors as BackendErrors, and work on the thread's current device.
class Library {
 public:
  virtual ~Library() = default;

  /// As 22809 is 2.28.9.
  virtual int version() = 0;
  virtual UniqueId unique_id() = 0;
  /// Blocks until all ranks have joined, and cannot be broken off. With `max_blocks`, the
  /// communicator's kernels take at most that many SMs.
  virtual ncclComm* join(const UniqueId& id, int rank, int size, std::optional<int> max_blocks) = 0;
  /// One group. It blocks on first contact with a peer, until that peer launches too.
  virtual void launch(ncclComm* comm, const Stream& stream, std::span<const Command> group) = 0;
  /// What has gone wrong in the background. From any thread; it makes no call to CUDA.
  virtual std::optional<std::string> error(ncclComm* comm) = 0;
  /// Stops the communicator's kernels and a blocked launch, waits for the GPU, and frees it.
  virtual void abort(ncclComm* comm) = 0;
};

/// Loads NCCL, or throws a BackendError that says why not.
Library& library();
/// For tests, before any use of NCCL.
void replace_library(Library& table);

/// "2.28.9"
std::string version_text(int version);

}  // namespace rankwise::nccl

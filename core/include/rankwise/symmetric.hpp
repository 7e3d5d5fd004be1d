#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <source_location>
#include <string>
#include <utility>

#include "rankwise/process_group.hpp"

namespace rankwise {

namespace detail {
class Allocation;
}

/// For a new SymmetricMemory.
struct SymmetricOptions {
  std::optional<Device> device;  ///< Empty: the group's.
  int signal_slots = 8;          ///< For each peer, from 1 to 4096.
  /// With false, the memory is nowhere shared(), which lets the simulator test that path too.
  bool allow_sharing = true;
  std::string name;  ///< Of its tensor.
};

/// A tensor of which every member of a group has a copy, that the others write and read without its
/// help. Copies of this handle name the same memory.
///
/// A member's four calls to one peer take effect in their order, and the peer may be itself. So the
/// peer may read what was put once its wait() for a later signal has returned, and not before: no
/// collective stands in for that. Each call blocks the host, and all but wait() follow the work of
/// the current stream.
///
/// Dropping the last handle counts as a call, which waits for no other member. The memory serves
/// the others until they have dropped theirs, also after this rank has finished.
class SymmetricMemory {
  using Here = std::source_location;

 public:
  /// Collective: zeros. The members agree on all arguments but the index of a GPU.
  SymmetricMemory(const ProcessGroup& group, const Shape& shape, DType dtype = DType::Float32,
                  const SymmetricOptions& options = {}, CallSite site = Here::current());
  /// Collective: new memory with each member's elements, and with no signals.
  [[nodiscard]] SymmetricMemory clone(CallSite site = Here::current()) const;

  /// The one that it was made on.
  const ProcessGroup& group() const;
  /// This member's copy.
  const Tensor& tensor() const;
  /// As in its options.
  int signal_slots() const;

  /// Writes all of `source` into the peer's copy, from the element with the flat index `offset`. It
  /// has this dtype, and is free on return.
  void put(const Tensor& source, int peer, std::int64_t offset = 0,
           CallSite site = Here::current()) const;
  /// Fills `out` from there.
  void get(const Tensor& out, int peer, std::int64_t offset = 0,
           CallSite site = Here::current()) const;
  /// Signals add up, for each sender and slot.
  void signal(int peer, int slot = 0, CallSite site = Here::current()) const;
  /// Returns once the peer has signalled in that slot as often as this member has waited there.
  void wait(int peer, int slot = 0, CallSite site = Here::current()) const;

  /// Whether kernels can reach the other copies: on the simulator; and on TCP and NCCL, if they are
  /// on GPUs of one host that all have peer access. All members get the same answer. If not, the
  /// next two throw a UsageError.
  bool shared() const;
  /// A member's copy, as a tensor on this member's device. It is valid while this handle lives and
  /// the world runs.
  Tensor peer(int member, CallSite site = Here::current()) const;
  /// Likewise its signal pad: uint64 [size, signal_slots], whose element [m][s] counts the signals
  /// of member m in slot s. A kernel of member m may add 1 in place of signal(), after a fence; and
  /// one of the pad's owner may watch the count in place of wait().
  Tensor signal_pad(int member, CallSite site = Here::current()) const;

 private:
  explicit SymmetricMemory(std::shared_ptr<detail::Allocation> allocation)
      : allocation_(std::move(allocation)) {}

  std::shared_ptr<detail::Allocation> allocation_;
};

/// Whether all of `tensor` lies in this member's copy of a live SymmetricMemory of this very group.
/// A meta tensor lies nowhere.
bool is_symmetric(const ProcessGroup& group, const Tensor& tensor);

}  // namespace rankwise

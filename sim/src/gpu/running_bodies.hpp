// Runs the bodies of a virtual GPU's kernels, and checks that each uses only what its kernel has
// declared. It has a lock of its own, because a body may share its work with other threads.

#pragma once

#include <functional>
#include <list>
#include <mutex>
#include <span>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "gpu/access.hpp"
#include "rankwise/detail/driver.hpp"

namespace rankwise::sim {

/// Some bytes of a tensor, and their hash before a body ran.
struct Snapshot {
  Snapshot(Tensor tensor, const Region& region);
  bool changed() const;

  Tensor like;
  std::string_view bytes;
  std::uint64_t hash;
};

class RunningBodies {
 public:
  /// Runs the body now. `stream` identifies its stream. Throws a UsageError if it is the
  /// program's, and has changed bytes that the kernel declares only as read.
  void run(const Kernel& kernel, std::vector<Access> accesses, const void* stream,
           const std::function<void()>& body, detail::BodyKind kind, const CallSite& site);

  /// Call this if the program may launch real CUDA kernels, which compute nothing here. From then
  /// on, run() refuses a body of Stream::launch() that does nothing with the tensors that it
  /// writes.
  void expect_cuda_kernels();

  /// Returns whether the calling thread is in a body.
  bool inside() const;
  /// Throws a UsageError if it is. `what` names the work that the line `site` asks for.
  void require_outside(std::string_view what, const CallSite& site) const;
  /// Throws a UsageError unless the calling thread's body may do this work as a part of its own.
  void add_part(const Kernel& kernel, const void* stream, const CallSite& site);
  /// Throws a UsageError unless a running body has declared all of the tensor.
  void use_values(const Tensor& tensor, const CallSite& site);
  /// Lets the calling thread's body use a tensor that it has just made. Returns false if the thread
  /// is in no body.
  bool declare_temporary(const Tensor& tensor);

 private:
  struct Body {
    std::thread::id thread;
    std::string_view name;
    const CallSite& site;
    const void* stream;
    std::vector<Access> accesses;
    bool from_launch;
    bool used_values = false;
    std::vector<Snapshot> writes;  // It is filled only if CUDA kernels are expected.
  };

  static void watch_writes(Body& body);
  const Body* own_body() const;
  Body* own_body() { return const_cast<Body*>(std::as_const(*this).own_body()); }

  mutable std::mutex mutex_;
  std::list<Body> bodies_;
  bool expects_cuda_ = false;
};

}  // namespace rankwise::sim

// Finds out, without making the host wait, whether a pass has written a gradient that it has not
// declared. Only ModelGradients uses it, in queued steps on NCCL or a virtual GPU.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>

#include "rankwise/detail/cuda.hpp"
#include "rankwise/detail/memory.hpp"
#include "rankwise/detail/squares.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::train {

/// All its work is queued on the GPU's current stream.
class WriteCheck {
 public:
  WriteCheck(const Device& gpu, const CallSite& site)
      : flag_(Tensor::zeros({}, DType::UInt64, gpu, site)),
        on_host_(Tensor::zeros({}, DType::UInt64)) {
    if (!detail::is_cuda(gpu)) return;
    on_host_ = detail::view_as(detail::pinned_bytes(flag_.bytes(), gpu), flag_);
    detail::clear(on_host_, site);
    copied_ = Event::create(gpu);
  }

  /// Returns a UInt64 scalar on the GPU, which is not 0 once a write has been found.
  const Tensor& flag() const { return flag_; }
  /// Raises the flag unless all elements of the gradients are zero.
  void expect_zeros(std::span<const Tensor> gradients, const CallSite& site) const {
    detail::find_largest(gradients, flag_, site);
  }

  /// Starts a copy of the flag to the host, unless one is on its way. Neither this function nor the
  /// next may be captured.
  void report(const CallSite& site) const {
    if (!copied_.done(site)) return;
    const auto on_cuda = [&] {
      const Stream stream = Stream::current(flag_.device());
      detail::cuda().copy(stream, on_host_.data(), flag_.data(), flag_.bytes());
      copied_.record(stream, site);
    };
    detail::queue_kernel(
        flag_.device(), [&] { return Kernel{"copy to the host", {flag_}}; },
        [to = on_host_, from = flag_.data()] { std::memcpy(to.data(), from, to.bytes()); }, on_cuda,
        site);
  }

  /// Returns whether a raised flag has reached the host, and if so lowers it.
  bool take_report(const CallSite& site) const {
    if (!copied_.done(site) || on_host_.values<std::uint64_t>().front() == 0) return false;
    detail::clear(on_host_, site);
    detail::clear(flag_, site);
    return true;
  }

 private:
  Tensor flag_;
  Tensor on_host_;
  // On a virtual GPU it is always done, since the value is there at once. A real event that
  // happened to be done would order the GPU's work before the host's, and so hide the program's
  // races.
  Event copied_;
};

}  // namespace rankwise::train

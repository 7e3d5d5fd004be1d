// A step's count of samples, and of the uses of each parameter. GradientSync keeps them on the
// host, or for a queued step on the GPU, where the functions below are queued on the current
// stream.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "util/read_back.hpp"

namespace rankwise::train {

/// A number of samples is an Int64 scalar, on the host or on the GPU of the counts.
class StepCounts {
 public:
  StepCounts(std::size_t parameters, const Device& device, const CallSite& site);

  /// Sets all counts to 0.
  void clear(const CallSite& site) const;
  /// Adds a micro-batch, which uses the parameters that are not `unused`. If it has no samples, it
  /// uses them only with `counts_empty`. `invalid` is empty, or a UInt64 scalar on the counts'
  /// device. Unless that is 0, the samples become negative, and so does their sum over the members.
  void add(const Tensor& samples, const std::vector<bool>& unused, bool counts_empty,
           const Tensor& invalid, const CallSite& site) const;
  /// Makes the samples negative if `invalid`, which is another object's flag, is not 0.
  void invalidate_if(const Tensor& invalid, const CallSite& site) const;
  /// Replaces the count of samples, which may come from any device. Unless it is above 0, no
  /// parameter counts as used.
  void finish(const Tensor& total, const CallSite& site) const;

  Device device() const { return all_.device(); }
  /// Returns the samples and then the uses, in one tensor.
  const Tensor& all() const { return all_; }
  Tensor samples() const { return scalar_at(all_, 0); }
  Tensor uses() const { return all_.slice(1, all_.numel()); }
  Tensor uses_of(std::size_t parameter) const { return scalar_at(all_, 1 + parameter); }

 private:
  Tensor all_;
};

/// Returns where a queued step keeps its counts, if its tensors are on `device`.
inline Device counts_device_for(const Device& device) {
  return detail::is_gpu(device) ? device : Device::cpu();
}

/// Sets a number of samples on the host or on a GPU, without waiting.
void write_samples(std::int64_t samples, const Tensor& to, const CallSite& site);

/// On a GPU without values, a number of samples is taken for this one, so that no work is skipped.
constexpr std::int64_t kAssumedSamples = 1;

/// Returns a number of samples. On a GPU, it waits for the current stream.
inline std::int64_t read_samples(const Tensor& samples, const CallSite& site) {
  return read_back(samples, kAssumedSamples, site);
}

}  // namespace rankwise::train

// Scales gradients by a number that may be on a GPU, without making the host wait for it.
#pragma once

#include <span>

#include "rankwise/tensor.hpp"

namespace rankwise::train {

/// Divides tensors of floats in place by `samples`, which is one Int64. No samples give zeros.
/// 16-bit floats are divided in float32, and rounded once. On a GPU this is queued on the current
/// stream. The host waits only if `samples` is on a GPU and a sum is on another device.
void divide_by_samples(std::span<const Tensor> sums, const Tensor& samples, const CallSite& site);

/// Does the same for float32 and float64, but writes each result to its tensor in `means`.
void divide_into(std::span<const Tensor> sums, std::span<const Tensor> means, const Tensor& samples,
                 const CallSite& site);

/// Multiplies tensors of float32 or float64 in the same way by `factor`, which is one Float64. A
/// factor of 1 touches nothing.
void scale_gradients(std::span<const Tensor> gradients, const Tensor& factor, const CallSite& site);

/// Sets Float64 scalars in the same way to `factor`.
void set_factors(std::span<const Tensor> scalars, const Tensor& factor, const CallSite& site);

}  // namespace rankwise::train

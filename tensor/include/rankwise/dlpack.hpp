#pragma once

#include "rankwise/tensor.hpp"

struct DLManagedTensor;  // From <dlpack/dlpack.h>.

namespace rankwise {

/// Lends a tensor's storage, which lives until the consumer calls the result's deleter. Read-only
/// and meta tensors are a UsageError, since this form of DLPack can mark neither.
/// It names no stream either: both sides order their work on a CUDA tensor themselves.
[[nodiscard]] DLManagedTensor* to_dlpack(const Tensor& tensor);

/// Shares the producer's storage, and calls its deleter after the last view is gone. A tensor that
/// is not contiguous, or of a foreign dtype or device, is a UsageError and stays the caller's.
Tensor from_dlpack(DLManagedTensor* managed);

}  // namespace rankwise

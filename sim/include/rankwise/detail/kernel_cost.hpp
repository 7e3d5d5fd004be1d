// The cost model of kernels: how long one takes on a GPU that does nothing else. The virtual GPU,
// simulated PyTorch and `rankwise plan` all use it, and `rankwise calibrate` fits its constants.
// The functions are pure, so any thread may call them.

#pragma once

#include <array>
#include <cstdint>
#include <variant>

#include "rankwise/detail/config/gpu_tuning.hpp"
#include "rankwise/dtype.hpp"

namespace rankwise::sim {

/// `batch` products of an m × k matrix and a k × n matrix.
struct MatrixProduct {
  std::int64_t m = 1;
  std::int64_t n = 1;
  std::int64_t k = 1;
  std::int64_t batch = 1;
  DType dtype = DType::BFloat16;
  /// Whether float32 is multiplied on the tensor cores, as TF32.
  bool tf32 = false;
  /// Whether the result is added to a float32 matrix, as a weight's gradient is in large runs.
  bool accumulates = false;
  /// Whether the two factors are 8-bit floats. `dtype` is then that of the result.
  bool fp8 = false;
  /// The greatest common divisor of the lengths of the three matrices' rows in memory. Zero stands
  /// for that of n and k, which is right for a linear layer.
  std::int64_t alignment = 0;
};

/// A fused kernel of attention. Plain attention is made of products and memory-bound kernels.
struct Attention {
  enum class Implementation : std::uint8_t {
    Tuned,            ///< FlashAttention-3 or cuDNN, which recent PyTorch picks from the H100 on.
    Flash2,           ///< FlashAttention-2.
    MemoryEfficient,  ///< PyTorch's kernel for masks. float32 always uses it.
  };

  std::int64_t batch = 1;
  std::int64_t heads = 1;
  std::int64_t kv_heads = 1;
  std::int64_t queries = 1;
  std::int64_t keys = 1;
  std::int64_t head_dim = 128;
  bool causal = false;
  bool backward = false;
  DType dtype = DType::BFloat16;
  Implementation implementation = Implementation::Tuned;
};

/// One pass of a convolution. Positions count the pixels of one channel of an image or a filter.
struct Convolution {
  enum class Pass : std::uint8_t { Forward, InputGradient, WeightGradient };

  std::int64_t batch = 1;
  std::int64_t input_channels = 1;
  std::int64_t output_channels = 1;
  std::int64_t groups = 1;
  std::int64_t input_positions = 1;
  std::int64_t output_positions = 1;
  std::int64_t filter_positions = 1;
  Pass pass = Pass::Forward;
  DType dtype = DType::BFloat16;
  bool tf32 = false;
};

/// A kernel whose time depends on the bytes that it reads and writes.
struct MemoryBound {
  enum class Kind : std::uint8_t {
    Elementwise,
    Strided,        ///< It broadcasts, gathers or converts, and so handles one element at a time.
    Reduction,      ///< Many multiprocessors contribute to each of its results.
    Normalization,  ///< The forward pass, or one of the two kernels of the backward pass.
    Softmax,        ///< Over rows as long as a vocabulary.
    MultiTensor,    ///< It works through a list of tensors, as an optimizer does.
  };

  /// Each tensor counts once for being read, and once for being written.
  double bytes = 0;
  Kind kind = Kind::Elementwise;
  /// The elements that a strided kernel handles. Zero stands for one in each four bytes.
  double elements = 0;
};

/// A kernel of which only the amounts of work are known, and not the shape.
struct Roofline {
  double flops = 0;
  double bytes = 0;
  DType dtype = DType::Float32;
};

/// A copy between the host and the GPU.
struct HostCopy {
  double bytes = 0;
  bool is_pinned = true;
};

using Workload =
    std::variant<MatrixProduct, Attention, MemoryBound, Convolution, Roofline, HostCopy>;

/// A GPU's peaks, together with the constants that say how near it comes to them.
class KernelModel {
 public:
  explicit KernelModel(const Cluster& cluster);
  /// Uses `tuning` in place of the cluster's constants.
  KernelModel(const Cluster& cluster, const detail::GpuTuning& tuning);

  /// Returns the seconds for which the kernel holds its stream, in sustained training.
  double seconds(const Workload& workload) const;

  const detail::GpuTuning& tuning() const { return tuning_; }

 private:
  // Each returns the seconds that its kernel takes beyond those of an empty kernel.
  double time_of(const MatrixProduct& product) const;
  double time_of(const Attention& attention) const;
  double time_of(const MemoryBound& kernel) const;
  double time_of(const Convolution& convolution) const;
  double time_of(const Roofline& kernel) const;
  double time_of(const HostCopy& copy) const;

  double peak(DType dtype) const { return peaks_.at(static_cast<std::size_t>(dtype)); }
  double tf32_peak() const;
  /// Returns the operations per second within the main loop of a product.
  double rate_of(const MatrixProduct& product) const;
  /// Returns the time of a kernel that computes `product` at `rate`, and moves `bytes`.
  double tiled_time(const MatrixProduct& product, double rate, double bytes) const;

  std::array<double, detail::kDTypeCount> peaks_{};
  double bandwidth_;
  double host_bandwidth_;
  double multiprocessors_;
  /// Whether the shape of a kernel's work costs nothing.
  bool is_ideal_;
  detail::GpuTuning tuning_;
};

}  // namespace rankwise::sim

// The constants of the cost model of kernels, which Cluster::Gpu::tuning overrides by name. The
// cost model reads them, and `rankwise calibrate` fits them. Times are in microseconds unless a
// comment says otherwise, and efficiencies are fractions of a peak. The defaults are an H100's, and
// scripts/fit-gpus writes those that it fits.
#pragma once

#include <span>
#include <string_view>

#include "rankwise/cluster.hpp"

namespace rankwise::detail {

struct GpuTuning {
  /// The time of a kernel that does next to nothing.
  double launch = 1.32;
  /// The idle time between two kernels of a stream, which a profiler counts for neither.
  double gap = 0.496;

  /// Applies to a kernel that reads and writes consecutive elements.
  double memory_efficiency = 0.911;
  /// The size of the L2 cache in MB. A smaller memory-bound kernel finds part of its data there.
  double cache = 50;
  /// The nanoseconds that a multiprocessor spends on each element whose address it must work out.
  double strided_element = 0.292;
  /// The time that a reduction adds when it combines the sums of many multiprocessors.
  double reduction_latency = 4.63;
  /// These two are low because the kernels read their input more than once.
  double normalization_efficiency = 0.588;
  double softmax_efficiency = 0.445;
  /// Applies to a kernel that works through a list of tensors, as those of an optimizer do.
  double foreach_efficiency = 0.85;

  /// The time that a product adds to `launch`.
  double product_latency = 0.741;
  /// Applies to the arithmetic of 16-bit products, in a short burst.
  double product_efficiency = 0.807;
  double tf32_efficiency = 0.723;
  /// Applies to float32 without TF32, and to float64.
  double float32_efficiency = 0.752;
  /// Applies to a product whose rows have an odd length, so that it loads single elements.
  double unaligned_efficiency = 0.128;
  /// Applies to the memory traffic of products, convolutions and attention.
  double product_memory_efficiency = 0.86;
  /// The cost of starting a tile and storing it, as a number of steps along k in 16 bits.
  double tile_overhead = 127;
  /// A convolution's rate of arithmetic, relative to that of the product that it amounts to.
  double convolution_efficiency = 0.486;
  /// The tensor cores' rate in training, where the power limit lowers the clock, relative to their
  /// rate in a short burst.
  double sustained_efficiency = 0.898;

  /// The time that fused attention adds to `launch`.
  double attention_latency = 4.4;
  /// Applies to the products within the forward pass of FlashAttention-3 and of cuDNN.
  double attention_efficiency = 0.848;
  /// The same for FlashAttention-2.
  double flash2_efficiency = 0.468;
  /// The backward pass's rate of arithmetic, relative to the forward pass's.
  double attention_backward_efficiency = 0.809;
  /// The nanoseconds that a multiprocessor spends on the softmax for each score.
  double attention_score = 0.0664;

  /// These two apply to copies to and from the host, for pinned and for pageable memory.
  double pinned_copy_efficiency = 0.744;
  double pageable_copy_efficiency = 0.161;

  /// The host's time for one of PyTorch's operators that launches kernels. This and the next two
  /// come from bench/prediction/fit_host.py.
  double host_operator = 18.3;
  /// The host's time for an operator that launches nothing, such as a view.
  double host_view = 9.6;
  /// The host's time for a backward pass, beyond that of its operators.
  double host_backward = 7290;
  /// A kernel takes longer by this fraction while one of its GPU's calls is running.
  double overlap_slowdown = 0.15;
};

/// Describes one member of GpuTuning, for the code that parses, validates or fits it.
struct GpuTuningParameter {
  std::string_view name;
  double GpuTuning::* member;
  /// The largest allowed value.
  double max;
};

std::span<const GpuTuningParameter> gpu_tuning_parameters();

/// Returns the defaults with the overrides of `cluster` applied. The cluster must be valid. With
/// the algorithms "ideal", the defaults are those of a GPU that always reaches its peaks.
GpuTuning gpu_tuning_of(const Cluster& cluster);

}  // namespace rankwise::detail

// Holds the table of a GPU's constants, with the name and the upper limit of each member of
// GpuTuning. A cluster file can set only the members that this table lists.

#include "rankwise/detail/config/gpu_tuning.hpp"

#include <array>

namespace rankwise::detail {
namespace {

// A parameter has the same name as its member of GpuTuning.
// clang-format off
#define RANKWISE_GPU_PARAMETER(member, max) GpuTuningParameter{#member, &GpuTuning::member, max}
// clang-format on

constexpr std::array kGpuTuningParameters{
    RANKWISE_GPU_PARAMETER(launch, 1e6),
    RANKWISE_GPU_PARAMETER(gap, 1e6),
    RANKWISE_GPU_PARAMETER(memory_efficiency, 1),
    RANKWISE_GPU_PARAMETER(cache, 1e6),
    RANKWISE_GPU_PARAMETER(strided_element, 1e6),
    RANKWISE_GPU_PARAMETER(reduction_latency, 1e6),
    RANKWISE_GPU_PARAMETER(normalization_efficiency, 1),
    RANKWISE_GPU_PARAMETER(softmax_efficiency, 1),
    RANKWISE_GPU_PARAMETER(foreach_efficiency, 1),
    RANKWISE_GPU_PARAMETER(product_latency, 1e6),
    RANKWISE_GPU_PARAMETER(product_efficiency, 1),
    RANKWISE_GPU_PARAMETER(tf32_efficiency, 1),
    RANKWISE_GPU_PARAMETER(float32_efficiency, 1),
    RANKWISE_GPU_PARAMETER(unaligned_efficiency, 1),
    RANKWISE_GPU_PARAMETER(product_memory_efficiency, 1),
    RANKWISE_GPU_PARAMETER(tile_overhead, 1e6),
    RANKWISE_GPU_PARAMETER(convolution_efficiency, 1),
    RANKWISE_GPU_PARAMETER(sustained_efficiency, 1),
    RANKWISE_GPU_PARAMETER(attention_latency, 1e6),
    RANKWISE_GPU_PARAMETER(attention_efficiency, 1),
    RANKWISE_GPU_PARAMETER(flash2_efficiency, 1),
    RANKWISE_GPU_PARAMETER(attention_backward_efficiency, 1),
    RANKWISE_GPU_PARAMETER(attention_score, 1e6),
    RANKWISE_GPU_PARAMETER(pinned_copy_efficiency, 1),
    RANKWISE_GPU_PARAMETER(pageable_copy_efficiency, 1),
    RANKWISE_GPU_PARAMETER(host_operator, 1e6),
    RANKWISE_GPU_PARAMETER(host_view, 1e6),
    RANKWISE_GPU_PARAMETER(host_backward, 1e6),
    RANKWISE_GPU_PARAMETER(overlap_slowdown, 100),
};

}  // namespace

std::span<const GpuTuningParameter> gpu_tuning_parameters() { return kGpuTuningParameters; }

GpuTuning gpu_tuning_of(const Cluster& cluster) {
  GpuTuning tuning;
  for (const GpuTuningParameter& parameter : kGpuTuningParameters) {
    const auto found = cluster.gpu.tuning.find(parameter.name);
    if (found != cluster.gpu.tuning.end()) {
      tuning.*parameter.member = found->second;
    } else if (cluster.algorithms == Cluster::Algorithms::Ideal) {
      tuning.*parameter.member = parameter.name.ends_with("efficiency") ? 1 : 0;
    }
  }
  return tuning;
}

}  // namespace rankwise::detail

// The peak of a layout's GPU memory, and whether it fits. Only cli/plan uses it.

#pragma once

#include <array>
#include <numeric>
#include <string_view>

#include "plan/blocks.hpp"

namespace rankwise::plan {

/// The values are indices into Memory::parts.
enum MemoryPart : std::uint8_t {
  kWeights,
  kGradients,
  kOptimizerState,
  kActivations,
  kTemporary,
  kMemoryParts
};
constexpr std::array<std::string_view, kMemoryParts> kMemoryPartNames = {
    "weights", "gradients", "optimizer", "activations", "temporary"};

/// The bytes of one rank at its peak.
struct Memory {
  std::array<double, kMemoryParts> parts{};
  int stage = 0;

  double allocated() const { return std::accumulate(parts.begin(), parts.end(), 0.0); }
  /// Adds what PyTorch's caching allocator holds in blocks that are free or partly used.
  double reserved() const;
  /// Also adds what the driver, the CUDA context and NCCL take.
  double needed() const;
  double overhead() const { return needed() - allocated(); }
  bool fits(const Cluster& cluster) const {
    return needed() <= static_cast<double>(cluster.gpu.memory);
  }
};

/// Returns the memory of the rank with the largest peak.
Memory peak_memory(const Training& training, const Layout& layout, const Blocks& blocks);

}  // namespace rankwise::plan

// The outermost decorator of a simulated rank. It gives the rank its virtual GPU, orders the rank's
// calls with that GPU's streams, and lets the host run ahead of them.

#pragma once

#include <memory>

#include "gpu/virtual_gpu.hpp"

namespace rankwise::sim {

/// `guarded` is `host` within the decorators for tensors of the host and of real GPUs. The result
/// is also a detail::Simulator, and keeps `gpu` attached until it is destroyed.
std::unique_ptr<CommunicationPrimitive> with_streams(
    std::unique_ptr<CommunicationPrimitive> guarded, SimulatedRank& host, int rank,
    std::shared_ptr<VirtualGpu> gpu);

}  // namespace rankwise::sim

// Puts one rank of a simulated world together. The worlds of run() and of run_elastic() use it.

#pragma once

#include <memory>

#include "gpu/virtual_gpu.hpp"

namespace rankwise::sim {

/// Returns the rank with all its decorators. It attaches `gpu` until it is destroyed.
std::unique_ptr<CommunicationPrimitive> assemble_rank(const std::shared_ptr<World>& world,
                                                      const Config& config, int rank,
                                                      std::shared_ptr<VirtualGpu> gpu);

}  // namespace rankwise::sim

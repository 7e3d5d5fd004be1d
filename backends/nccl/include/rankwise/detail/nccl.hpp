#pragma once

#include "rankwise/config.hpp"

namespace rankwise::nccl {

/// The "nccl" Backend. With `config.rank`, joins a world as "tcp" does, on the GPU of its local
/// rank; without, connects a rank for each of the first `config.world_size` GPUs.
Primitives connect(const Config& config);

}  // namespace rankwise::nccl

#pragma once

// All of training: the kinds of parallelism, the sampler, optimizers and checkpoints.

#include "rankwise/train/checkpoints.hpp"            // IWYU pragma: export
#include "rankwise/train/context_parallel.hpp"       // IWYU pragma: export
#include "rankwise/train/data_parallel.hpp"          // IWYU pragma: export
#include "rankwise/train/gradient_guard.hpp"         // IWYU pragma: export
#include "rankwise/train/optimizers.hpp"             // IWYU pragma: export
#include "rankwise/train/pipeline.hpp"               // IWYU pragma: export
#include "rankwise/train/sampler.hpp"                // IWYU pragma: export
#include "rankwise/train/sharded_data_parallel.hpp"  // IWYU pragma: export
#include "rankwise/train/tensor_parallel.hpp"        // IWYU pragma: export

// Includes the whole training library: data, sharded, pipeline, tensor, context and expert
// parallelism, the sampler, the optimizers and checkpoints. Any program that links rankwise::train
// may include it. The classes take no locks, so only one thread at a time may use an object.
#pragma once

#include "rankwise/train/checkpoints.hpp"            // IWYU pragma: export
#include "rankwise/train/context_parallel.hpp"       // IWYU pragma: export
#include "rankwise/train/data_parallel.hpp"          // IWYU pragma: export
#include "rankwise/train/elastic_state.hpp"          // IWYU pragma: export
#include "rankwise/train/expert_parallel.hpp"        // IWYU pragma: export
#include "rankwise/train/gradient_guard.hpp"         // IWYU pragma: export
#include "rankwise/train/optimizers.hpp"             // IWYU pragma: export
#include "rankwise/train/pipeline.hpp"               // IWYU pragma: export
#include "rankwise/train/sampler.hpp"                // IWYU pragma: export
#include "rankwise/train/sharded_data_parallel.hpp"  // IWYU pragma: export
#include "rankwise/train/tensor_parallel.hpp"        // IWYU pragma: export

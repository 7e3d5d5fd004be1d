#pragma once

#include "rankwise/train/data_parallel.hpp"  // IWYU pragma: export
#include "rankwise/train/optimizers.hpp"     // IWYU pragma: export
#include "rankwise/train/sampler.hpp"        // IWYU pragma: export

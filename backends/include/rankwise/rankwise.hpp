// This header includes everything that a rank program needs. Training is in <rankwise/train.hpp>,
// DLPack in <rankwise/dlpack.hpp>, and the interface for new backends in <rankwise/primitive.hpp>.
//
// Everything that these headers declare keeps working in later releases, except for the namespace
// `detail` and for what a comment calls no part of the interface.

#pragma once

#include "rankwise/batch.hpp"          // IWYU pragma: export
#include "rankwise/cluster.hpp"        // IWYU pragma: export
#include "rankwise/config.hpp"         // IWYU pragma: export
#include "rankwise/elastic.hpp"        // IWYU pragma: export
#include "rankwise/errors.hpp"         // IWYU pragma: export
#include "rankwise/explore.hpp"        // IWYU pragma: export
#include "rankwise/graph.hpp"          // IWYU pragma: export
#include "rankwise/groups.hpp"         // IWYU pragma: export
#include "rankwise/kernel.hpp"         // IWYU pragma: export
#include "rankwise/mesh.hpp"           // IWYU pragma: export
#include "rankwise/neighbours.hpp"     // IWYU pragma: export
#include "rankwise/object.hpp"         // IWYU pragma: export
#include "rankwise/preemption.hpp"     // IWYU pragma: export
#include "rankwise/process_group.hpp"  // IWYU pragma: export
#include "rankwise/random.hpp"         // IWYU pragma: export
#include "rankwise/require_same.hpp"   // IWYU pragma: export
#include "rankwise/run.hpp"            // IWYU pragma: export
#include "rankwise/scalars.hpp"        // IWYU pragma: export
#include "rankwise/stream.hpp"         // IWYU pragma: export
#include "rankwise/symmetric.hpp"      // IWYU pragma: export
#include "rankwise/tensor.hpp"         // IWYU pragma: export
#include "rankwise/this_rank.hpp"      // IWYU pragma: export
#include "rankwise/trace.hpp"          // IWYU pragma: export

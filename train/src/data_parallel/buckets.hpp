// Packs gradients into buckets, so that one allreduce serves many parameters. Only DataParallel
// uses it.
#pragma once

#include <cstddef>
#include <vector>

#include "rankwise/train/parameter.hpp"
#include "util/collective_memory.hpp"

namespace rankwise::train {

/// One flat buffer for the gradients of consecutive parameters. For 16-bit gradients it is float32,
/// so that their sum is rounded only once.
struct Bucket {
  Tensor flat;
  std::vector<std::size_t> parameters;  ///< Indices into the list that pack_buckets() was given.
  std::vector<Tensor> views;            ///< Each parameter's range of `flat`, in its shape.
};

/// Allocates buckets from the last parameter to the first, which is the order in which a backward
/// pass finishes their gradients. A bucket has one dtype and one device. It exceeds `limit` bytes
/// only if it holds a single large gradient.
std::vector<Bucket> pack_buckets(const Parameters& parameters, std::size_t limit,
                                 const detail::CollectiveMemory& memory, const CallSite& site);

/// Returns one bucket for each gradient, in the same order, which is that gradient's own memory.
/// With `widens`, a 16-bit gradient gets a float32 bucket instead.
std::vector<Bucket> buckets_in_place(const Parameters& parameters, bool widens,
                                     const CallSite& site);

}  // namespace rankwise::train

#pragma once

#include <cstdint>
#include <vector>

namespace rankwise::train {

struct SamplerOptions {
  std::int64_t samples = 0;     ///< In the data set.
  std::int64_t batch_size = 0;  ///< In each step, over all ranks together.
  std::uint64_t seed = 0;
  bool shuffle = true;
};

/// Deals out a data set's indices. Each epoch has its own order and holds every sample exactly
/// once: nothing is padded or dropped, so the last batch may be short, and parts of it empty. The
/// order is computed, not stored, and depends only on the options and the epoch.
class Sampler {
 public:
  explicit Sampler(SamplerOptions options);

  std::int64_t steps_per_epoch() const;

  /// Part `part` of `parts` near-equal ones (ranks, or micro-batches) of a step's global batch.
  std::vector<std::int64_t> batch(std::int64_t epoch, std::int64_t step, int part = 0,
                                  int parts = 1) const;

 private:
  SamplerOptions options_;
};

}  // namespace rankwise::train

// A sampler that shuffles the indices of a data set and splits them into batches, like PyTorch's
// DistributedSampler but without padding. This header is public. A Sampler makes no communication
// call, so each rank has its own, and only one thread at a time may change it.
#pragma once

#include <cstdint>
#include <vector>

#include "rankwise/train/state.hpp"

namespace rankwise::train {

/// The options of Sampler. All ranks must pass the same values.
struct SamplerOptions {
  std::int64_t samples = 0;     ///< The number of samples in the data set.
  std::int64_t batch_size = 0;  ///< The number of samples in a step, over all ranks together.
  std::uint64_t seed = 0;       ///< The seed of the shuffle.
  bool shuffle = true;          ///< If it is false, each epoch counts up from 0.
  bool drop_last = false;  ///< If it is true, an epoch ends before a batch that would be short.
};

/// Yields the indices of the samples in each batch. Each epoch has its own order and holds every
/// sample exactly once. Nothing is padded, so the last batch may be short, and some of its parts
/// may be empty. With `drop_last`, that batch's samples are left out of the epoch instead. The
/// order is computed, not stored, and depends only on the options and the epoch.
class Sampler {
 public:
  /// Throws a UsageError unless `samples` and `batch_size` are above 0. With `drop_last`, there
  /// must be enough samples for one batch.
  explicit Sampler(SamplerOptions options);

  /// Returns the number of batches in an epoch, including a short last one unless it is dropped.
  std::int64_t steps_per_epoch() const;

  /// Cuts the global batch of a step into `parts` nearly equal parts, one for each rank or
  /// micro-batch, and returns the indices in part `part`. `step` counts from 0 within the epoch.
  /// Throws a UsageError if the epoch, the step or the part is out of range.
  std::vector<std::int64_t> batch(std::int64_t epoch, std::int64_t step, int part = 0,
                                  int parts = 1) const;

  /// Returns one part of the batch at the sampler's position, as batch() does. The position starts
  /// at the first batch of epoch 0, and advance() moves it.
  std::vector<std::int64_t> current(int part = 0, int parts = 1) const;
  /// Moves the position to the next batch. After an epoch's last batch, the next epoch begins.
  void advance();
  /// Returns the epoch of the position, counted from 0.
  std::int64_t epoch() const { return epoch_; }
  /// Returns the state for a checkpoint: the position. The state refers to this object, which must
  /// outlive it and not move. The position counts samples, so a run may resume with another batch
  /// size or `drop_last`. If any other option has changed, the load throws a CheckpointError and
  /// changes nothing.
  State state();

 private:
  // Moves the position to the next epoch if no batch is left in this one.
  void end_epoch_if_done();
  // Returns one part of the batch that begins at position `first` of the epoch.
  std::vector<std::int64_t> batch_at(std::int64_t epoch, std::int64_t first, int part,
                                     int parts) const;

  SamplerOptions options_;
  std::int64_t epoch_ = 0;
  std::int64_t position_ = 0;  // The number of samples in this epoch before the current batch.
};

}  // namespace rankwise::train

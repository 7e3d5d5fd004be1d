#pragma once

#include <cstdint>
#include <rankwise/train/parameter.hpp>

/// On a terminal, a bar that is redrawn in place. In a log, one plain line for each epoch.
class Progress {
 public:
  Progress(std::int64_t steps, std::int64_t steps_per_epoch);

  /// `loss` is the sum over the step's samples.
  void finish_step(double loss, std::int64_t samples);

 private:
  std::int64_t steps_;
  std::int64_t steps_per_epoch_;
  bool terminal_;
  std::int64_t done_ = 0;
  double epoch_loss_ = 0;
  std::int64_t epoch_samples_ = 0;
};

/// Prints `test_accuracy=0.8712 weights=<SHA-256 of the parameters' bytes, in order>`.
void print_result(double accuracy, const rankwise::train::Parameters& parameters);

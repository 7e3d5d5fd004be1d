// Prints the progress and the result of the training examples. Only one rank should print with it.

#pragma once

#include <cstdint>
#include <rankwise/train/parameter.hpp>
#include <string>
#include <string_view>

/// Shows the progress of training. On a terminal, it redraws a bar in place. In a log, it prints
/// one plain line for each epoch. The loss is the epoch's mean. If this object began in the
/// middle of the epoch, as after a resume, the line names the steps that the mean covers.
class Progress {
 public:
  Progress(std::int64_t steps, std::int64_t steps_per_epoch, std::int64_t done = 0);

  /// `loss` is the sum over the step's samples.
  void finish_step(double loss, std::int64_t samples);

 private:
  std::int64_t steps_;
  std::int64_t steps_per_epoch_;
  std::int64_t done_;
  std::int64_t first_step_;  // The first that this object sees. Steps count from 1.
  bool terminal_;
  double epoch_loss_ = 0;
  std::int64_t epoch_samples_ = 0;
};

/// Prints a line and flushes it, so that it shows even if the process is then killed.
void print_line(std::string_view line);

/// Returns the SHA-256 of the values' bytes, in order. The values are on the host.
std::string sha256_of(const rankwise::train::Parameters& parameters);

// The order of each stage's passes under 1F1B, interleaved if a stage has several chunks. The
// training library makes its schedules from it, and `rankwise plan` reads it without storing one.
// It is no part of the public interface.
#pragma once

#include <algorithm>
#include <optional>

namespace rankwise::detail {

/// The micro-batches go in rounds, each of which passes through all chunks. A round has as many
/// micro-batches as there are stages, unless there are fewer in all. A shorter last round has the
/// order of a full one with empty slots, so it cannot deadlock, and needs no more memory.
class OneFOneBOrder {
 public:
  struct Pass {
    bool backward = false;
    int micro_batch = 0;
    /// The index among the chunks of all stages.
    int chunk = 0;
  };

  OneFOneBOrder(int stages, int chunks_per_stage, int micro_batches)
      : stages_(stages),
        chunks_(chunks_per_stage),
        micro_batches_(micro_batches),
        round_size_(chunks_ == 1 ? 1 : std::min(stages, micro_batches)),
        forwards_(chunks_ * round_size_ * ((micro_batches - 1) / round_size_ + 1)) {}

  /// Returns the number of slots of each stage.
  int size() const { return 2 * forwards_; }

  /// Returns the pass in a slot, unless the slot is empty.
  std::optional<Pass> at(int stage, int index) const {
    const int ahead = warm_up(stage);
    if (index < ahead) return nth(false, stage, index);
    if (index >= size() - ahead) return nth(true, stage, index - forwards_);
    const int pairs = (index - ahead) / 2;
    return (index - ahead) % 2 == 0 ? nth(false, stage, ahead + pairs) : nth(true, stage, pairs);
  }

  /// Returns a number of slots within which the stage has its most activations in flight.
  int slots_to_peak(int stage) const {
    return std::min(size(), warm_up(stage) + 2 * chunks_ * (round_size_ + 1));
  }

 private:
  /// Returns the number of forward slots before they alternate with backward ones.
  int warm_up(int stage) const {
    const int later_stages = stages_ - 1 - stage;
    return std::min(forwards_,
                    chunks_ == 1 ? later_stages : 2 * later_stages + (chunks_ - 1) * round_size_);
  }

  std::optional<Pass> nth(bool backward, int stage, int number) const {
    if (chunks_ == 1) return Pass{backward, number, stage};
    const int within = number % (round_size_ * chunks_);
    const int micro_batch = (number - within) / chunks_ + within % round_size_;
    if (micro_batch >= micro_batches_) return std::nullopt;
    const int chunk = backward ? chunks_ - 1 - within / round_size_ : within / round_size_;
    return Pass{backward, micro_batch, chunk * stages_ + stage};
  }

  int stages_;
  int chunks_;
  int micro_batches_;
  int round_size_;
  int forwards_;
};

}  // namespace rankwise::detail

// Tells which of a pipeline stage's chunks use which parameters. A GradientSync makes one for each
// step, from the names that the stages list.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "rankwise/detail/helpers/helper_call.hpp"
#include "step/step_plan.hpp"
#include "step/tied_weights.hpp"

namespace rankwise::train {

/// A set of chunks, with a flag for each.
class ChunkSet {
 public:
  ChunkSet(std::size_t chunks, bool all) : members_(chunks, all) {}

  void add(std::size_t chunk) { members_[chunk] = true; }
  void add(const ChunkSet& other);
  bool has(int chunk) const { return members_[chunk]; }
  bool empty() const { return lowest() == std::ssize(members_); }
  /// Returns the chunk whose backward pass comes last in a round, and so finishes the gradient.
  int lowest() const;

 private:
  std::vector<bool> members_;
};

/// Maps each parameter, by its index in the model, to the chunks that use it.
class ChunkMap {
 public:
  ChunkMap() = default;
  /// Ignores names that `model` lacks. A single chunk uses all parameters. With several, a trained
  /// parameter that none of them lists is refused.
  ChunkMap(std::span<const ChunkNames> chunks, std::span<const ModelParameter> model,
           const detail::HelperCall& call);

  const ChunkSet& users_of(std::size_t parameter) const { return users_[parameter]; }
  /// Returns whether any chunk has the parameter among its Stage::forward_gradients.
  bool is_written_forward(std::size_t parameter) const { return written_forward_[parameter]; }
  /// Makes each chunk that uses one of the parameters use them all, and returns those chunks. If
  /// there are none, it takes all.
  ChunkSet join(std::span<const std::size_t> parameters);

 private:
  std::size_t chunks_ = 1;
  std::vector<ChunkSet> users_;
  std::vector<bool> written_forward_;
};

}  // namespace rankwise::train

// Turns a mesh into the groups of each kind of parallelism. The mesh may have any of these axes, in
// any order:
//
//   "dp"    shares out the batch
//   "fsdp"  shares out the batch, and shards the weights
//   "pp"    shares out the layers
//   "tp"    shares out the heads, the MLPs' width and the vocabulary
//   "cp"    shares out each sequence's tokens, and shards the weights
//   "ep"    shares out the batch and the experts

#pragma once

#include <cstdint>
#include <rankwise/mesh.hpp>
#include <vector>

namespace gpt {

using Axes = std::vector<rankwise::Mesh::Axis>;

/// Returns the axes for a generation of `ranks` ranks. "dp", or without it "fsdp", gets the largest
/// size that fits, which may leave some ranks as spares. Throws if another axis has the size -1.
Axes fitted(Axes axes, int ranks, std::int64_t micro_batches);
/// Returns the product of the sizes.
int ranks_of(const Axes& axes);

struct Layout {
  /// Collective: makes the groups. With no axes, all ranks lie along "dp".
  Layout(const rankwise::ProcessGroup& world, const Axes& axes);

  /// The mesh has all six axes.
  rankwise::Mesh mesh;
  bool is_sharded;
  /// The ranks that hold the same dense parameters, and those that hold the same experts.
  rankwise::ProcessGroup dense_replicas;
  rankwise::ProcessGroup expert_replicas;
};

}  // namespace gpt

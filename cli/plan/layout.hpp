// What is trained, and how that work is laid out over the GPUs. All of cli/plan uses it. Ranks are
// numbered as in Megatron-LM: tensor parallelism changes fastest, then context, data and pipeline.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "plan/model.hpp"
#include "rankwise/cluster.hpp"

namespace rankwise::plan {

/// All that is the same for each layout of a search.
struct Training {
  Model model;
  Cluster cluster;
  int gpus = 1;
  /// The tokens in a sequence.
  int seq = 1;
  /// The sequences in a step, over all GPUs.
  int batch = 1;
  bool sequence_parallel = true;
  bool flash_attention = true;
  /// Whether calls may run beside kernels.
  bool overlap = true;
  /// Whether the model is made of PyTorch's plain operators, and not of a framework's fused ones.
  bool plain_modules = false;
};

enum class Recompute : std::uint8_t { None, Selective, Full };
std::string_view to_string(Recompute recompute);

struct Layout {
  int dp = 1;
  int tp = 1;
  int pp = 1;
  /// The number of chunks of layers on each stage. Chunk c is on stage c % pp.
  int vpp = 1;
  int cp = 1;
  /// The experts are shared out over this many of a stage's ranks.
  int ep = 1;
  int zero = 0;
  int micro_batch = 1;
  Recompute recompute = Recompute::None;

  int chunks() const { return pp * vpp; }
  /// Returns the number of ranks that work on different tokens with the same weights.
  int replicas() const { return dp * cp; }
  int ranks_per_stage() const { return tp * replicas(); }
  /// Returns the number of ranks that split each expert. If the replicas cannot share out the
  /// experts among themselves, the tensor-parallel ranks take whole experts too.
  int expert_tp() const { return replicas() % ep == 0 ? tp : 1; }
  /// Returns the number of ranks that have the same weights of experts.
  int expert_replicas() const { return ranks_per_stage() / expert_tp() / ep; }
};

/// The parts of a layout that the user has fixed. The search varies the others.
struct Constraints {
  std::optional<int> tp;
  std::optional<int> pp;
  std::optional<int> vpp;
  std::optional<int> cp;
  std::optional<int> ep;
  std::optional<int> zero;
  std::optional<int> micro_batch;
  std::optional<Recompute> recompute;
};

/// Returns the number of micro-batches that each pipeline runs in a step.
inline int micro_batches_of(const Training& training, const Layout& layout) {
  return training.batch / layout.dp / layout.micro_batch;
}

/// Returns the reason why the layout cannot run, in the terms of the command's flags, or an empty
/// string if it can. Memory is no such reason. `layout.dp` is not read, since the rest implies it.
std::string why_impossible(const Training& training, const Layout& layout);

/// Returns the number of layers in a chunk. If the layers do not divide by the chunks, the last
/// chunk is the first to get one fewer, since it also has the head, and then chunks 0, 1, 2 and on.
int layers_in_chunk(const Model& model, const Layout& layout, int chunk);

}  // namespace rankwise::plan

// A small model for the tests of interleaved pipelines and of experts. Its layers multiply element
// by element, so that a change in the order of any sum changes the bits of a gradient. The first
// layer's input and the last layer's output pass through one tied weight.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "train/scalars.hpp"

namespace rankwise::test {

/// The mesh is (pp, ep, dp), with dp fastest.
struct LayeredRun {
  int pp = 1;
  int chunks = 1;
  int dp = 1;
  /// Above 0, each layer is followed by two experts, which this many members share among them.
  int ep = 0;
  int zero = 0;  ///< The ZeRO stage of the dense weights, or 0 for DataParallel.
  int experts_zero = 0;
  int shard_size = 0;
  int micro_batches = 4;
  bool tree_order = false;
  bool queued = false;
  /// Whether a member leaves out an expert without tokens, and does not only call unused().
  bool skips = false;
  int layers = 6;

  int size() const { return pp * dp * std::max(ep, 1); }
};

/// Each parameter's whole gradient, by name.
using Gradients = std::map<std::string, std::vector<float>>;

/// Runs two steps, and returns the gradients of the second. Checks that replicas agree.
Gradients gradients_of(const LayeredRun& options, const std::string& backend = "sim");

}  // namespace rankwise::test

#pragma once

#include <cstdint>
#include <rankwise/cluster.hpp>

#include "transformer.hpp"

struct Job {
  Transformer model;
  std::int64_t sequence = 8192;
  std::int64_t batch = 512;  ///< Sequences in a step. Each is a micro-batch.
  bool recompute = false;    ///< Layers keep only their input, and run forward twice.
  bool every_call = false;   ///< Else later micro-batches take the first one's times in each layer.
  rankwise::Cluster cluster;
  double flops = 0;  ///< That a GPU's kernels reach in a second.
};

struct Layout {
  int dp;
  int pp;
  int cp;
  int tp;
  int zero;  ///< 1 to 3
};

/// Times are in seconds, and the last three add up to the first.
struct Estimate {
  double step;
  double compute;  ///< Of the busiest rank.
  double bubble;   ///< What the pipeline would add on a network that took no time.
  double exposed;  ///< What communication adds to that.
  double bytes;    ///< On the fullest GPU.
};

/// Simulates one step on every rank.
Estimate estimate(const Job& job, const Layout& layout);

/// Less than the fullest GPU will need, without a simulation.
double least_bytes(const Job& job, const Layout& layout);

// Holds some modules' parameters, whole on each replica or sharded, and lends them to the modules.
// This is the only place where the two kinds of data parallelism differ.

#pragma once

#include <map>
#include <memory>

#include "modules.hpp"

namespace gpt {

struct Settings {
  rankwise::Device device;
  rankwise::DType dtype = rankwise::DType::Float32;
  int micro_batches = 1;
  bool tree_order = true;
  int zero = 3;    // The stage of ZeRO, if the layout is sharded.
  int chunks = 1;  // The pieces of the model on each stage.
  /// Returns a weight's first values, whole, in float32 on the host. Without it, they are zero.
  std::function<Tensor(const Weight&)> initial;
};

/// Returns a weight's first values, which depend only on its name and on the config's seed.
Tensor initial_values(const rankwise::ProcessGroup& group, std::int64_t width,
                      const Weight& weight);

class Weights {
 public:
  using Use = rankwise::train::ShardedDataParallel::Use;

  /// Collective: allocates and initializes the parameters. Modules of one name share their
  /// parameters.
  Weights(const std::vector<Module>& modules, const rankwise::ProcessGroup& group,
          const Layout& layout, const Settings& settings);

  rankwise::train::Replicas& replicas();
  void forward(const Module& module, const Use& use);
  void backward(const Module& module, const Use& use);

 private:
  std::map<std::string, std::size_t> units_;  // The index of each module's unit, if it has weights.
  std::optional<rankwise::train::ShardedDataParallel> sharded_;
  std::optional<rankwise::train::DataParallel> replicated_;
  std::vector<Parameters> whole_;  // The units of `replicated_`.
};

}  // namespace gpt

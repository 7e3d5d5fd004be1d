// Steps that the training examples share.

#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <rankwise/run.hpp>
#include <rankwise/train/elastic_state.hpp>
#include <string>

/// What a rank runs. The generation is empty unless the job is elastic.
using TrainingMain =
    std::function<void(const rankwise::ProcessGroup&, const std::optional<rankwise::Generation>&)>;

/// Calls run_elastic() if the config has "elastic", and run() otherwise.
void run_training(const rankwise::Config& config, const TrainingMain& rank_main);

/// Returns the rank's device, unless that is a real GPU, which cannot run the examples' host code.
rankwise::Device device_for_host_code(const rankwise::ProcessGroup& world);

/// Returns null if `folder` is empty.
std::unique_ptr<rankwise::train::Checkpoints> checkpoints_in(const rankwise::ProcessGroup& world,
                                                             const std::string& folder);

/// Prints on rank 0 from where the run goes on. A step past `steps` is an error.
void report_start(const rankwise::ProcessGroup& world,
                  const std::optional<rankwise::Generation>& generation,
                  const rankwise::train::ElasticState& elastic, std::int64_t steps);

// Steps that the training examples share.

#pragma once

#include <cstdint>
#include <optional>
#include <rankwise/train/checkpoints.hpp>

/// Returns the rank's device, unless that is a real GPU, which cannot run the examples' host code.
rankwise::Device device_for_host_code(const rankwise::ProcessGroup& world);

/// Loads the latest checkpoint, if there is one, and returns its step. A step past `steps` is an
/// error.
std::optional<std::int64_t> resume(const rankwise::ProcessGroup& world,
                                   rankwise::train::Checkpoints& checkpoints,
                                   const rankwise::train::State& state, std::int64_t steps);

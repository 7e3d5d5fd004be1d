// Brings weights from Hugging Face's folders and from checkpoints, and exports them again.

#pragma once

#include <rankwise/train.hpp>

#include "job.hpp"

namespace gpt {

/// Collective: loads the weights of --model.
void load_pretrained(const rankwise::ProcessGroup& world, const Job& job,
                     const rankwise::train::State& state);

/// Returns the sizes that a resumed run must share with its checkpoint, as a state to save with it.
/// Throws if the latest checkpoint has others, since a load would take just a part of a larger
/// model. It is a collective.
rankwise::train::State require_same_sizes(rankwise::train::Checkpoints& checkpoints,
                                          const Job& job);

/// Writes the latest checkpoint's weights to the folder of --export, for Transformers.
void export_model(const Job& job);

}  // namespace gpt

// Compares the weights of replicas on any backend, as DataParallelOptions::check_every asks. Only
// DataParallel uses it.
#pragma once

#include "rankwise/detail/helpers/helper_call.hpp"
#include "rankwise/train/parameter.hpp"

namespace rankwise::train {

/// Collective: throws a MismatchError on all members if a trained parameter's value or working
/// value differs between them. Where all agree, it sends one hash. It reads a GPU's weights through
/// the host, and so waits for the current stream.
void require_same_weights(const detail::HelperCall& call, const Parameters& parameters);

}  // namespace rankwise::train

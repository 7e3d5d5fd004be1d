// Compares copies of weights that must be equal, on any backend. Only DataParallel uses it. Both
// functions read a GPU's weights through the host, and so wait for the current stream.
#pragma once

#include "rankwise/detail/helpers/helper_call.hpp"
#include "rankwise/train/parameter.hpp"

namespace rankwise::train {

/// Collective: throws a MismatchError on all members if a trained parameter's value or working
/// value differs between them. Where all agree, it sends one hash.
void require_same_weights(const detail::HelperCall& call, const Parameters& parameters);

/// Throws a UsageError if a trained parameter's working value is not its rounded master.
void require_rounded_masters(const detail::HelperCall& call, const Parameters& parameters);

}  // namespace rankwise::train

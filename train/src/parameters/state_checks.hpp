// The checks of a State's tensors that come before a save or a load, and the step that ends a load.
// The code in checkpoint/ and elastic/ uses them, and state.cpp implements them. They make no
// communication call.
#pragma once

#include "rankwise/detail/helpers/helper_call.hpp"
#include "rankwise/train/state.hpp"

namespace rankwise::train {

/// Throws a UsageError if a tensor has no values, or if the call `writes` and a tensor is const.
void require_data(const detail::HelperCall& call, const State& state, bool writes);

/// Throws a UsageError if a tensor is const.
void require_writable(const detail::HelperCall& call, const State& state);

/// On the simulator, throws a RaceError if a call that is in flight uses one of the tensors.
void require_none_in_flight(const detail::HelperCall& call, const State& state, bool writes);

/// Passes the values of an entry's tensor on to its working value, and to what it stands for. It
/// waits for the GPU's part of that.
void finish_load(const detail::StateEntry& entry, const CallSite& site);

}  // namespace rankwise::train

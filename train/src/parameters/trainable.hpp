// Validates the list of parameters that a user passes in. DataParallel, the optimizers and
// GradientGuard call it in their constructors.
#pragma once

#include "rankwise/train/parameter.hpp"

namespace rankwise::train {

/// Returns whether the parameter's gradient was left empty.
bool is_frozen(const Parameter& parameter);

/// Returns whether the parameter was given a working_value, which may have no elements.
bool has_working_value(const Parameter& parameter);

/// Returns the parameters that are not frozen. Throws a UsageError that names the first
/// parameter that cannot be trained, such as one that repeats a name or whose gradient does not
/// match its value.
Parameters trainable(const Parameters& parameters);
/// Does the same as trainable(), but also refuses 16-bit values, in which the optimizers' small
/// updates would be lost.
Parameters steppable(const Parameters& parameters);

/// Returns where a part begins, as a suffix for the parameter's name, such as " at [0, 4]". It is
/// empty at the start of the whole. Replicas compare it, because they must hold the same part.
std::string position_text(const Part& part);

}  // namespace rankwise::train

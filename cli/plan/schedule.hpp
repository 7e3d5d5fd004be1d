// The order of each stage's passes, which is that of train::interleaved_one_f_one_b(). Only
// cli/plan uses these names.

#pragma once

#include "rankwise/detail/one_f_one_b_order.hpp"

namespace rankwise::plan {

using Schedule = detail::OneFOneBOrder;
using Pass = Schedule::Pass;

}  // namespace rankwise::plan

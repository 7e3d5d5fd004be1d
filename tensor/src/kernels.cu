#include "convert_job.hpp"
#include "fold_job.hpp"
#include "rankwise/detail/kernel.hpp"
#include "squares_job.hpp"

namespace rankwise::detail {

template const void* kernel_of<ConvertJob>();
template const void* kernel_of<FoldJob>();
template const void* kernel_of<SquaresJob>();

}  // namespace rankwise::detail

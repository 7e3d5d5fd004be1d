// Instantiates the CUDA kernel of every job that the training library launches. A new use of
// Elementwise needs a line here, and an entry in tests/double/kernels.cpp.

#include "expert_parallel/row_jobs.hpp"
#include "optimizers/master_job.hpp"
#include "optimizers/step_jobs.hpp"
#include "optimizers/updates.hpp"
#include "step/count_jobs.hpp"
#include "tensor_parallel/strided_copy.hpp"
#include "util/elementwise.hpp"
#include "util/nonzero.hpp"

namespace rankwise::detail {

template const void* kernel_of<train::ElementwiseJob<train::SgdUpdate, 2>>();
template const void* kernel_of<train::ElementwiseJob<train::SgdUpdate, 3>>();
template const void* kernel_of<train::ElementwiseJob<train::AdamWUpdate, 4>>();
template const void* kernel_of<train::ElementwiseJob<train::MinusZero, 1>>();
template const void* kernel_of<train::ElementwiseJob<train::Mean, 1>>();
template const void* kernel_of<train::ElementwiseJob<train::MeanOf, 2>>();
template const void* kernel_of<train::ElementwiseJob<train::Scale, 1>>();
template const void* kernel_of<train::ElementwiseJob<train::Fill, 1>>();
template const void* kernel_of<train::MasterJob<train::SgdUpdate, 0>>();
template const void* kernel_of<train::MasterJob<train::SgdUpdate, 1>>();
template const void* kernel_of<train::MasterJob<train::AdamWUpdate, 2>>();
template const void* kernel_of<train::BeginStepJob<train::SgdRule>>();
template const void* kernel_of<train::BeginStepJob<train::AdamWRule>>();
template const void* kernel_of<train::SetRateJob>();
template const void* kernel_of<train::AdmitJob>();
template const void* kernel_of<train::StridedCopyJob>();
template const void* kernel_of<train::GatherRowsJob>();
template const void* kernel_of<train::SumRowsJob>();
template const void* kernel_of<train::FindNonzeroJob>();
template const void* kernel_of<train::CountBatchJob>();
template const void* kernel_of<train::ClearUsesJob>();

}  // namespace rankwise::detail

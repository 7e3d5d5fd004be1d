// Implements StepCounts with the jobs of count_jobs.hpp.

#include "step/step_counts.hpp"

#include <algorithm>

#include "rankwise/detail/tensor_support.hpp"
#include "step/count_jobs.hpp"

namespace rankwise::train {
namespace {

std::int64_t* counts_in(const Tensor& tensor) { return static_cast<std::int64_t*>(tensor.data()); }

}  // namespace

StepCounts::StepCounts(std::size_t parameters, const Device& device, const CallSite& site)
    : all_(Tensor::zeros({1 + parameters}, DType::Int64, device, site)) {}

void StepCounts::clear(const CallSite& site) const { detail::clear(all_, site); }

void StepCounts::add(const Tensor& samples, const std::vector<bool>& unused, bool counts_empty,
                     const Tensor& invalid, const CallSite& site) const {
  const bool stored = detail::is_gpu(samples.device());
  const auto declare = [&] {
    return Kernel{"count samples", {stored ? samples : Tensor(), invalid}, {all_}};
  };
  for (std::int64_t begin = 0; begin < all_.numel(); begin += CountBatchJob::kMaxCount) {
    CountBatchJob job{.counts = counts_in(all_),
                      .begin = begin,
                      .count = std::min(CountBatchJob::kMaxCount, all_.numel() - begin),
                      .stored_samples = stored ? counts_in(samples) : nullptr,
                      .samples = stored ? 0 : read_samples(samples, site),
                      .counts_empty = counts_empty,
                      .unused = {},
                      .invalid = static_cast<const std::uint64_t*>(invalid.data())};
    for (std::int64_t i = begin == 0 ? 1 : 0; i < job.count; ++i) {
      if (unused[begin + i - 1]) job.unused[i / 64] |= std::uint64_t{1} << i % 64;
    }
    detail::queue_job(job, device(), declare, site);
  }
}

void StepCounts::invalidate_if(const Tensor& invalid, const CallSite& site) const {
  if (invalid.numel() == 0) return;
  add(Tensor::zeros({}, DType::Int64), std::vector<bool>(all_.numel() - 1, true), false,
      invalid.to(device(), site), site);
}

void StepCounts::finish(const Tensor& total, const CallSite& site) const {
  const bool is_unknown = !detail::has_values(total.device()) && total.device() != device();
  samples().copy_from(is_unknown ? scalar_on(device(), total, kAssumedSamples, site) : total, site);
  if (all_.numel() == 1) return;
  detail::queue_job(
      ClearUsesJob{counts_in(all_), all_.numel() - 1}, device(),
      [&] { return Kernel{"clear uses", {samples()}, {uses()}}; }, site);
}

void write_samples(std::int64_t samples, const Tensor& to, const CallSite& site) {
  detail::clear(to, site);
  detail::queue_job(
      CountBatchJob{counts_in(to), 0, 1, nullptr, samples, false, {}}, to.device(),
      [&] { return Kernel{"count samples", {}, {to}}; }, site);
}

}  // namespace rankwise::train

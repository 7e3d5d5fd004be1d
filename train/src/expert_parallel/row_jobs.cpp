// Implements row_jobs.hpp, with loops over whole rows on the host and one kernel on a GPU.

#include "expert_parallel/row_jobs.hpp"

#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::train {
namespace {

void gather_rows_on_host(const GatherRowsJob& job) {
  for (std::int64_t row = 0; row < job.out_rows; ++row) {
    std::uint8_t* to = job.out + row * job.row_bytes;
    if (const std::int64_t index = job.indices[row]; index < 0) {
      std::memset(to, 0, job.row_bytes);
    } else {
      std::memcpy(to, job.in + index / job.divisor * job.row_bytes, job.row_bytes);
    }
  }
}

template <class T>
void sum_rows_on_host(const SumRowsJob& job) {
  std::vector<SumRowsJob::Sum<T>> sums(job.width);
  for (std::int64_t row = 0; row < job.out_rows; ++row) {
    std::ranges::fill(sums, 0);
    for (const std::int64_t index : std::span(job.indices + row * job.terms, job.terms)) {
      if (index < 0) continue;
      const T* term = static_cast<const T*>(job.in) + index * job.width;
      for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += term[i];
    }
    T* to = static_cast<T*>(job.out) + row * job.width;
    for (std::size_t i = 0; i < sums.size(); ++i) to[i] = SumRowsJob::rounded<T>(sums[i]);
  }
}

}  // namespace

void gather_rows(const Tensor& in, const Tensor& indices, std::int64_t divisor, const Tensor& out,
                 const CallSite& site) {
  if (out.numel() == 0) return;
  const std::int64_t rows = out.shape()[0];
  const std::int64_t row_bytes = static_cast<std::int64_t>(out.bytes()) / rows;
  const GatherRowsJob job{.in = static_cast<const std::uint8_t*>(in.data()),
                          .out = static_cast<std::uint8_t*>(out.data()),
                          .indices = static_cast<const std::int64_t*>(indices.data()),
                          .count = rows * detail::packs_of(row_bytes, detail::kPackBytes),
                          .in_rows = in.shape()[0],
                          .out_rows = rows,
                          .row_bytes = row_bytes,
                          .divisor = divisor};
  detail::queue_kernel(
      out.device(), [&] { return Kernel{"gather rows", {in, indices}, {out}}; },
      [job] { gather_rows_on_host(job); }, [&] { detail::launch_job(job, out.device()); }, site);
}

void sum_rows(const Tensor& in, const Tensor& indices, const Tensor& out, const CallSite& site) {
  if (out.numel() == 0) return;
  const std::int64_t rows = out.shape()[0];
  const std::int64_t row_bytes = static_cast<std::int64_t>(out.bytes()) / rows;
  const SumRowsJob job{.in = in.data(),
                       .out = out.data(),
                       .indices = static_cast<const std::int64_t*>(indices.data()),
                       .count = rows * detail::packs_of(row_bytes, detail::kPackBytes),
                       .in_rows = in.shape()[0],
                       .out_rows = rows,
                       .width = out.numel() / rows,
                       .terms = indices.numel() / rows,
                       .dtype = out.dtype()};
  detail::queue_kernel(
      out.device(), [&] { return Kernel{"sum rows", {in, indices}, {out}}; },
      [job] { job.visit([&]<class T>(T) { sum_rows_on_host<T>(job); }); },
      [&] { detail::launch_job(job, out.device()); }, site);
}

}  // namespace rankwise::train

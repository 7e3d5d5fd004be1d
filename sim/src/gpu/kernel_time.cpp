// Implements kernel_time.hpp.

#include "gpu/kernel_time.hpp"

#include <algorithm>

namespace rankwise::sim {
namespace {

Work seconds_of_work(double seconds) { return std::chrono::duration<double>(seconds); }

/// Returns what the model of kernels is to time. An empty product or attention only moves bytes.
Workload workload_of(const Kernel& kernel, double bytes, DType dtype) {
  if (const auto* p = std::get_if<Kernel::Product>(&kernel.computes);
      p != nullptr && std::min({p->m, p->n, p->k}) > 0) {
    const bool is_wider =
        size_of(dtype) == 2 && !kernel.writes.empty() && kernel.writes[0].dtype() == DType::Float32;
    return MatrixProduct{
        .m = p->m, .n = p->n, .k = p->k, .dtype = dtype, .accumulates = is_wider, .alignment = 16};
  }
  if (const auto* a = std::get_if<Kernel::Attention>(&kernel.computes);
      a != nullptr && std::min({a->sequences, a->heads, a->queries, a->keys, a->head_size}) > 0) {
    return Attention{a->sequences, a->heads,  a->heads,    a->queries, a->keys,
                     a->head_size, a->causal, a->backward, dtype};
  }
  if (std::holds_alternative<Kernel::Normalization>(kernel.computes))
    return MemoryBound{bytes, MemoryBound::Kind::Normalization};
  if (std::holds_alternative<Kernel::Softmax>(kernel.computes))
    return MemoryBound{bytes, MemoryBound::Kind::Softmax};
  return Roofline{kernel.flops, bytes, dtype};
}

}  // namespace

double bytes_moved(std::span<const Access> accesses) {
  double bytes = 0;
  for (const Access& access : accesses) bytes += size_of(access.region);
  return bytes;
}

Work kernel_time(const Kernel& kernel, std::span<const Access> accesses, const KernelModel& model) {
  if (kernel.time) return *kernel.time;
  const DType dtype = accesses.empty() ? DType::Float32 : accesses.front().like.dtype();
  return seconds_of_work(model.seconds(workload_of(kernel, bytes_moved(accesses), dtype)));
}

Time host_copy_time(std::size_t bytes, const KernelModel& model) {
  const Work time = seconds_of_work(model.seconds(HostCopy{static_cast<double>(bytes)}));
  return std::chrono::round<Time>(std::min<Work>(time, kEndOfTime));
}

}  // namespace rankwise::sim

// Implements Tensor::to(DType) and convert() with a loop on the CPU, and a ConvertJob on a GPU.

#include <fmt/format.h>

#include <algorithm>

#include "kernels/convert_job.hpp"
#include "kernels/float_mode.hpp"
#include "rankwise/detail/fold.hpp"
#include "rankwise/detail/kernel.hpp"
#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise {
namespace {

// This is not inlined, so that the compiler cannot move a conversion out of the scope of the
// caller's DefaultFloatMode.
template <class From, class To>
[[gnu::noinline]] void convert_on_host(const From* in, To* out, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) out[i] = detail::convert_element<To>(in[i]);
}

/// The processor's instruction would change the bits of a NaN, so a block with one goes without it.
void widen_float16(const Float16* in, float* out, std::int64_t elements) {
  constexpr std::int64_t kBlock = 2048;
  for (std::int64_t first = 0; first < elements; first += kBlock) {
    const std::int64_t count = std::min(kBlock, elements - first);
    std::int16_t largest = 0;
    for (std::int64_t i = first; i < first + count; ++i)
      largest = std::max(largest, static_cast<std::int16_t>(in[i].bits & 0x7fff));
    largest > 0x7c00
        ? convert_on_host(in + first, out + first, count)
        : detail::convert_by_fold(in + first, DType::Float16, out + first, DType::Float32, count);
  }
}

void convert_on_host(const detail::ConvertJob& job) {
  if (job.from == DType::Float32 && (job.to == DType::Float16 || job.to == DType::BFloat16))
    return detail::convert_by_fold(job.in, job.from, job.out, job.to, job.elements);
  if (job.from == DType::Float16 && job.to == DType::Float32) {
    return widen_float16(static_cast<const Float16*>(job.in), static_cast<float*>(job.out),
                         job.elements);
  }
  const detail::DefaultFloatMode mode;
  detail::visit_conversion(
      job.from, job.to,
      [&]<class From, class To>(std::type_identity<From>, std::type_identity<To>) {
        convert_on_host(static_cast<const From*>(job.in), static_cast<To*>(job.out), job.elements);
      });
}

detail::ConvertJob convert_job(const Tensor& in, const Tensor& out) {
  detail::ConvertJob job{in.data(), out.data(), in.numel(), 0, in.dtype(), out.dtype()};
  detail::visit_conversion(
      job.from, job.to,
      [&]<class From, class To>(std::type_identity<From>, std::type_identity<To>) {
        job.count = detail::packs_of(job.elements, detail::kConvertLanes<From, To>);
      });
  return job;
}

void queue_conversion(const Tensor& in, const Tensor& out, const CallSite& site) {
  const detail::ConvertJob job = convert_job(in, out);
  detail::queue_kernel(
      out.device(), [&] { return Kernel{"convert", {in}, {out}}; }, [job] { convert_on_host(job); },
      [&] { detail::launch_job(job, out.device()); }, site);
}

}  // namespace

void convert(const Tensor& in, const Tensor& out, CallSite site) {
  const auto refuse = [&](std::string_view reason) {
    return UsageError(
        fmt::format("cannot convert {} into {}: {}", to_string(in), to_string(out), reason));
  };
  if (in.shape() != out.shape()) throw refuse("their shapes differ");
  if (detail::device_of(in) != detail::device_of(out))
    throw refuse("their devices differ; move one with to() or copy_from()");
  if (out.read_only()) throw refuse("it wraps const memory");
  if (detail::overlap(in, out) && !detail::same_memory(in, out))
    throw refuse("they overlap, but are not exactly the same memory");
  detail::check_local_read(in, "convert", site);
  detail::check_local_write(out, "convert", site);
  in.dtype() == out.dtype() ? out.copy_from(in, site) : queue_conversion(in, out, site);
}

Tensor Tensor::to(DType dtype, const CallSite& site) const {
  if (dtype == dtype_) return *this;
  Tensor result = detail::uninitialized(shape_, dtype, device_, site).named(name());
  queue_conversion(*this, result, site);
  return result;
}

}  // namespace rankwise

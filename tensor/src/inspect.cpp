// Implements the functions of tensor_support.hpp that read a tensor's elements for checks and error
// messages. They first copy a GPU tensor to the host.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "kernels/element.hpp"
#include "kernels/visit.hpp"
#include "rankwise/detail/driver.hpp"
#include "rankwise/detail/hash.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::detail {
namespace {

/// Works as on_host() does. But a GPU without values only takes the time for the copy.
Tensor values_to_inspect(const Tensor& tensor, const CallSite& site) {
  return has_values(tensor.device()) ? on_host(tensor, site) : tensor.to(Device::meta(), site);
}

}  // namespace

Tensor on_host(const Tensor& tensor, const CallSite& site) {
  return is_gpu(tensor.device()) ? tensor.to(Device::cpu(), site) : tensor;
}

std::uint64_t fingerprint(const Tensor& tensor, const CallSite& site) {
  const Tensor host = values_to_inspect(tensor, site);
  if (host.data() == nullptr || host.numel() == 0) return 0;
  return hash_bytes({static_cast<const char*>(host.data()), host.bytes()});
}

std::optional<std::int64_t> first_non_finite(const Tensor& tensor, const CallSite& site) {
  if (!is_float(tensor.dtype()) && !is_float8(tensor.dtype())) return std::nullopt;
  const Tensor host = values_to_inspect(tensor, site);
  if (host.data() == nullptr) return std::nullopt;
  const std::int64_t index = visit(tensor.dtype(), [&]<class T>(std::type_identity<T>) {
    const T* values = static_cast<const T*>(host.data());
    return std::find_if(values, values + tensor.numel(),
                        [](T value) { return !std::isfinite(widen(value)); }) -
           values;
  });
  return index < tensor.numel() ? std::optional(index) : std::nullopt;
}

std::string element_text(const Tensor& tensor, std::int64_t index) {
  const Tensor element = on_host(flat(tensor).slice(index, index + 1));
  return visit(tensor.dtype(), [&]<class T>(std::type_identity<T>) {
    const auto value = widen(*static_cast<const T*>(element.data()));
    return std::isnan(value) ? std::string("NaN") : fmt::format("{}", value);
  });
}

}  // namespace rankwise::detail

#include "poison.hpp"

#include <cstring>

#include "rankwise/detail/cuda.hpp"

namespace rankwise::sim {
namespace {

template <class Bits>
void fill(const Tensor& tensor, Bits bits) {
  auto* bytes = static_cast<std::byte*>(tensor.data());
  for (std::int64_t i = 0; i < tensor.numel(); ++i)
    std::memcpy(bytes + i * sizeof(bits), &bits, sizeof(bits));
}

}  // namespace

// Floats get a signalling NaN. Arithmetic makes it quiet, so `x *= 2` shows as a write too.
void poison(const Tensor& tensor, std::uint64_t flavor) {
  if (detail::is_cuda(tensor.device())) {
    const Tensor host = Tensor::zeros(tensor.shape(), tensor.dtype());
    poison(host, flavor);
    return tensor.copy_from(host);
  }
  const auto payload = static_cast<std::uint16_t>(1 + flavor % 61);  // BFloat16 has 6 bits for it.
  switch (tensor.dtype()) {
    case DType::Bool:
      return fill(tensor, flavor % 2 == 0);
    case DType::Float16:
      return fill<std::uint16_t>(tensor, 0x7c00U | payload);
    case DType::BFloat16:
      return fill<std::uint16_t>(tensor, 0x7f80U | payload);
    case DType::Float32:
      return fill<std::uint32_t>(tensor, 0x7f80'0000U | payload);
    case DType::Float64:
      return fill<std::uint64_t>(tensor, 0x7ff0'0000'0000'0000U | payload);
    default:
      std::memset(tensor.data(), 0xa4 + payload, tensor.bytes());
  }
}

}  // namespace rankwise::sim

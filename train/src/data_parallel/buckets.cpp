// Implements pack_buckets(), which fills each bucket greedily. A bucket is named after its earliest
// parameter, and error messages and traces show that name.

#include "data_parallel/buckets.hpp"

#include <fmt/format.h>

#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"

namespace rankwise::train {

std::vector<Bucket> pack_buckets(const Parameters& parameters, std::size_t limit,
                                 const detail::CollectiveMemory& memory, const CallSite& site) {
  std::vector<Bucket> buckets;
  for (std::size_t left = parameters.size(); left > 0;) {
    Bucket& bucket = buckets.emplace_back();
    const DType dtype = detail::accumulator_of(parameters[left - 1].gradient.dtype());
    const Device device = parameters[left - 1].gradient.device();
    std::int64_t count = 0;
    for (; left > 0; --left) {
      const Tensor& next = parameters[left - 1].gradient;
      const bool fits = detail::accumulator_of(next.dtype()) == dtype && next.device() == device &&
                        (count + next.numel()) * size_of(dtype) <= limit;
      if (!fits && !bucket.parameters.empty()) break;
      bucket.parameters.push_back(left - 1);
      count += next.numel();
    }

    const std::string name = fmt::format("gradients from {}", parameters[left].name);
    bucket.flat = memory.zeros({count}, dtype, device, site)
                      .named(detail::shorten(name, Tensor::kMaxNameBytes / 2));
    std::int64_t offset = 0;
    for (const std::size_t index : bucket.parameters) {
      const Tensor& gradient = parameters[index].gradient;
      bucket.views.push_back(
          bucket.flat.slice(offset, offset + gradient.numel()).reshape(gradient.shape()));
      offset += gradient.numel();
    }
  }
  return buckets;
}

std::vector<Bucket> buckets_in_place(const Parameters& parameters, bool widens,
                                     const CallSite& site) {
  std::vector<Bucket> buckets;
  buckets.reserve(parameters.size());
  for (std::size_t i = parameters.size(); i-- > 0;) {
    Tensor sum = parameters[i].gradient;
    const DType wide = detail::accumulator_of(sum.dtype());
    if (widens && wide != sum.dtype()) sum = Tensor::zeros(sum.shape(), wide, sum.device(), site);
    buckets.push_back({sum, {i}, {sum}});
  }
  return buckets;
}

}  // namespace rankwise::train

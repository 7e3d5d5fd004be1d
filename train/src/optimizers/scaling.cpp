// Implements scaling.hpp with the functions Mean, MeanOf, Scale and Fill, each of which holds only
// one number. So a kernel can read such a function straight from the scalar that has the number.

#include "optimizers/scaling.hpp"

#include <algorithm>

#include "optimizers/updates.hpp"
#include "rankwise/detail/fold.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "util/elementwise.hpp"
#include "util/read_back.hpp"

namespace rankwise::train {
namespace {

/// Each of `more` has another argument of the function for each of the `tensors`.
template <class Function, class Number, class... More>
void apply_with_number(std::string_view name, std::span<const Tensor> tensors, const Tensor& number,
                       const CallSite& site, More... more) {
  static_assert(sizeof(Function) == sizeof(Number));
  const bool kernels_read_it =
      detail::is_gpu(number.device()) && std::ranges::all_of(tensors, [&](const Tensor& tensor) {
        return tensor.device() == number.device() || tensor.numel() == 0;
      });
  const auto* stored = kernels_read_it ? static_cast<const Function*>(number.data()) : nullptr;
  Elementwise<Function, 1 + sizeof...(More)> all(
      {kernels_read_it ? Number() : read_back<Number>(number, 1, site)}, name,
      kernels_read_it ? number : Tensor(), site);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].numel() > 0) all.add(stored, tensors[i], more[i]...);
  }
  all.finish();
}

}  // namespace

void divide_by_samples(std::span<const Tensor> sums, const Tensor& samples, const CallSite& site) {
  const bool on_host = samples.device() == Device::cpu();
  const std::int64_t count = on_host ? samples.values<const std::int64_t>().front() : 0;
  std::vector<Tensor> others;
  for (const Tensor& sum : sums) {
    // The fold gives the same bits, and uses the processor's conversions of 16-bit floats.
    const bool folds = count > 0 && sum.device() == Device::cpu() && size_of(sum.dtype()) == 2;
    folds ? detail::fold_unchecked(std::span(&sum, 1), sum, ReduceOp::Avg, count)
          : others.push_back(sum);
  }
  apply_with_number<Mean, std::int64_t>("divide gradients", others, samples, site);
}

void divide_into(std::span<const Tensor> sums, std::span<const Tensor> means, const Tensor& samples,
                 const CallSite& site) {
  apply_with_number<MeanOf, std::int64_t>("divide gradients", means, samples, site, sums);
}

void scale_gradients(std::span<const Tensor> gradients, const Tensor& factor,
                     const CallSite& site) {
  apply_with_number<Scale, double>("scale gradients", gradients, factor, site);
}

void set_factors(std::span<const Tensor> scalars, const Tensor& factor, const CallSite& site) {
  apply_with_number<Fill, double>("set gradient factors", scalars, factor, site);
}

}  // namespace rankwise::train

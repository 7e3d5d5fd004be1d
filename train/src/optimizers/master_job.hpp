// The GPU's kernel for a step of float32 master weights. It reads a gradient of 16 or 32 bits, and
// writes the 16-bit working value in the same pass. master_step.hpp launches it. It is also
// compiled by nvcc, through kernels.cu.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "optimizers/updates.hpp"
#include "rankwise/detail/tensor_list.hpp"

namespace rankwise::train {

/// A job, as rankwise/detail/kernel.hpp defines it, that applies an update of updates.hpp. The
/// optimizer keeps `kKept` tensors of its own for each parameter.
template <class Update, std::size_t kKept>
struct MasterJob {
  struct Item {
    std::array<float*, 1 + kKept> floats;  ///< The master weights, and then the kept tensors.
    const void* gradient;
    void* working;
    std::int64_t elements;
    const Update* update;
    const double* factor;  ///< It scales a 16-bit gradient, and is null for one of float32.
  };
  /// A unit has as many elements as one pack of the working value, and so two packs of floats.
  static constexpr int kPacks = 1;

  detail::TensorList<Item> list;
  std::int64_t count;
  DType dtype;  ///< That of the working values.

  RANKWISE_ELEMENT void run(std::int64_t first, std::int64_t stride) const {
    list.for_each(first, stride, [&](const Item& item, std::int64_t unit, std::int64_t units) {
      const Update update = *item.update;
      if (update.skips()) return;
      RANKWISE_NO_UNROLL
      for (int half = 0; half < 2; ++half) {
        const std::int64_t index = (unit + half * units) * kLanes;
        if (index >= item.elements) return;
        constexpr auto kArrays = std::make_index_sequence<kKept>();
        dtype == DType::Float16 ? run_pack<Float16>(update, item, index, kArrays)
                                : run_pack<BFloat16>(update, item, index, kArrays);
      }
    });
  }

 private:
  static constexpr int kLanes = detail::kLanesOf<float>;
  using Floats = detail::Pack<float>;

  template <class Half>
  RANKWISE_ELEMENT static Floats load_gradient(const Item& item, std::int64_t index) {
    if (item.factor == nullptr) return Floats::load(item.gradient, index, item.elements);
    const auto halves = detail::Pack<Half, kLanes>::load(item.gradient, index, item.elements);
    const Scale scale{*item.factor};
    Floats floats;
    RANKWISE_UNROLL
    for (int k = 0; k < kLanes; ++k) {
      float element = halves[k];
      scale(element);
      floats.set(k, element);
    }
    return floats;
  }

  template <class Half, std::size_t... kArray>
  RANKWISE_ELEMENT static void run_pack(const Update& update, const Item& item, std::int64_t index,
                                        std::index_sequence<kArray...>) {
    const std::array<Floats, 1 + kKept> packs{
        Floats::load(item.floats[0], index, item.elements),
        Floats::load(item.floats[1 + kArray], index, item.elements)...};
    const Floats gradient = load_gradient<Half>(item, index);
    std::array<Floats, 1 + kKept> results;
    detail::Pack<Half, kLanes> working;
    RANKWISE_UNROLL
    for (int k = 0; k < kLanes; ++k) {
      std::array<float, 1 + kKept> elements{packs[0][k], packs[1 + kArray][k]...};
      update(elements[0], gradient[k], elements[1 + kArray]...);
      working.set(k, Half(elements[0]));
      RANKWISE_UNROLL
      for (std::size_t a = 0; a <= kKept; ++a) results[a].set(k, elements[a]);
    }
    RANKWISE_UNROLL
    for (std::size_t a = 0; a <= kKept; ++a) results[a].store(item.floats[a], index, item.elements);
    working.store(item.working, index, item.elements);
  }
};

}  // namespace rankwise::train

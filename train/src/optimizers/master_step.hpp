// Steps the parameters that have a working_value, with a loop on the host or a MasterJob on a GPU.
// Only the optimizers use it.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "optimizers/master_job.hpp"
#include "rankwise/detail/fold.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/train/parameter.hpp"

namespace rankwise::train {

/// Works as Elementwise does, with as few launches as the list of parameters allows.
template <class Update, std::size_t kKept>
class MasterStep {
 public:
  /// `name` is the kernels'. `updates` holds the updates to which add() points.
  MasterStep(std::string_view name, const Tensor& updates, const CallSite& site)
      : launcher_({}, on_host, {name, updates}, site) {}

  /// `factor` is a Float64 scalar on the parameter's device if the gradient has 16 bits, and an
  /// empty tensor otherwise.
  template <class... Kept>
  void add(const Update* update, const Parameter& parameter, const Tensor& factor,
           const Kept&... kept) {
    const Tensor& value = parameter.value;
    const Tensor& working = parameter.working_value;
    const auto declare = [&](Kernel& kernel) {
      kernel.reads.insert(kernel.reads.end(), {value, parameter.gradient, factor, kept...});
      kernel.writes.insert(kernel.writes.end(), {value, working, kept...});
    };
    launcher_.add({{static_cast<float*>(value.data()), static_cast<float*>(kept.data())...},
                   parameter.gradient.data(),
                   working.data(),
                   value.numel(),
                   update,
                   static_cast<const double*>(factor.data())},
                  working.dtype(), value.device(), declare);
  }

  /// Call it once, after the last add().
  void finish() { launcher_.finish(); }

 private:
  using Job = MasterJob<Update, kKept>;
  using Item = typename Job::Item;

  /// The host works in blocks that stay in the L1 cache, so that memory is passed over once.
  static constexpr std::int64_t kBlock = 1024;

  static void on_host(const Job& /*job*/, const Item& item, DType dtype) {
    if (item.update->skips()) return;
    alignas(64) std::array<float, kBlock> widened;
    for (std::int64_t first = 0; first < item.elements; first += kBlock) {
      const std::int64_t count = std::min(kBlock, item.elements - first);
      const float* gradient = widened.data();
      if (item.factor == nullptr) {
        gradient = static_cast<const float*>(item.gradient) + first;
      } else {
        detail::convert_by_fold(static_cast<const std::uint16_t*>(item.gradient) + first, dtype,
                                widened.data(), DType::Float32, count);
        if (const Scale scale{*item.factor}; !scale.skips())
          std::for_each_n(widened.begin(), count, scale);
      }
      update_block(*item.update, item.floats, gradient, first, count,
                   std::make_index_sequence<kKept>());
      detail::convert_by_fold(item.floats[0] + first, DType::Float32,
                              static_cast<std::uint16_t*>(item.working) + first, dtype, count);
    }
  }

  // No store can change the arguments, which are copies, so the loop vectorises.
  template <std::size_t... kArray>
  static void update_block(const Update update, const std::array<float*, 1 + kKept> floats,
                           const float* gradient, std::int64_t first, std::int64_t count,
                           std::index_sequence<kArray...>) {
    for (std::int64_t i = 0; i < count; ++i)
      update(floats[0][first + i], gradient[i], floats[1 + kArray][first + i]...);
  }

  detail::ListLauncher<Job> launcher_;
};

}  // namespace rankwise::train

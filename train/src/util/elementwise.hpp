// Applies a function to each element of some tensors, in a loop on the host or in a kernel on a
// GPU. The optimizers, the gradient guard and data parallelism use it with the functions of
// optimizers/updates.hpp. It is also compiled by nvcc, through kernels.cu.
//
// A function is plain data. It takes references to one element of each tensor, and may change all
// but the second, which is a gradient. If its skips() is true, no element is read or written. It
// takes float32 and float64, and also the 16-bit floats if it has a constant kTakesHalves. One that
// reads none but the second has a constant kOnlyWrites.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>

#include "rankwise/detail/tensor_list.hpp"

namespace rankwise::train {

/// A job, as rankwise/detail/kernel.hpp defines it, over a list of items of `kArrays` tensors each.
template <class Function, std::size_t kArrays>
struct ElementwiseJob {
  struct Item {
    std::array<void*, kArrays> arrays;
    std::int64_t elements;
    const Function* stored;  ///< If it is not null, it replaces the job's function.
  };
  /// Each thread has at least two loads in flight.
  static constexpr int kPacks = kArrays == 1 ? 2 : 1;

  Function function;
  detail::TensorList<Item> list;
  std::int64_t count;
  DType dtype;

  template <class Visitor>
  RANKWISE_ELEMENT static void visit(DType type, Visitor visitor) {
    if constexpr (requires { Function::kTakesHalves; }) {
      if (type == DType::Float16) return visitor(Float16());
      if (type == DType::BFloat16) return visitor(BFloat16());
    }
    type == DType::Float64 ? visitor(0.0) : visitor(0.0F);
  }

  RANKWISE_ELEMENT void run(std::int64_t first, std::int64_t stride) const {
    visit(dtype, [&]<class T>(T) {
      list.for_each(first, stride, [&](const Item& item, std::int64_t unit, std::int64_t units) {
        const Function chosen = item.stored != nullptr ? *item.stored : function;
        if (!chosen.skips()) run_unit<T>(chosen, item, unit, units);
      });
    });
  }

 private:
  template <class T>
  using Packs = std::array<detail::Pack<T>, kArrays>;

  template <class T>
  RANKWISE_ELEMENT static void run_unit(const Function& chosen, const Item& item, std::int64_t unit,
                                        std::int64_t units) {
    const auto index = [&](int pack) { return (unit + pack * units) * detail::kLanesOf<T>; };
    std::array<Packs<T>, kPacks> packs;
    RANKWISE_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      RANKWISE_UNROLL
      for (std::size_t a = 0; a < kArrays; ++a)
        packs[p][a] = detail::Pack<T>::load(item.arrays[a], index(p), item.elements);
    }
    RANKWISE_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      const Packs<T> results = apply<T>(chosen, packs[p], std::make_index_sequence<kArrays>());
      RANKWISE_UNROLL
      for (std::size_t a = 0; a < kArrays; ++a) {
        if (a != 1) results[a].store(item.arrays[a], index(p), item.elements);
      }
    }
  }

  template <class T, std::size_t... kArray>
  RANKWISE_ELEMENT static Packs<T> apply(const Function& chosen, const Packs<T>& packs,
                                         std::index_sequence<kArray...>) {
    Packs<T> results;
    RANKWISE_UNROLL
    for (int k = 0; k < detail::kLanesOf<T>; ++k) {
      std::array<T, kArrays> elements{packs[kArray][k]...};
      chosen(elements[kArray]...);
      (results[kArray].set(k, elements[kArray]), ...);
    }
    return results;
  }
};

/// Applies a function to many tensors, with as few launches as their list allows. On a GPU the
/// kernels are queued on the current stream, and kernels.cu must instantiate them.
template <class Function, std::size_t kArrays>
class Elementwise {
 public:
  /// `name` is the kernels'. `stored` holds the functions to which add() points, if there are any.
  Elementwise(Function function, std::string_view name, const Tensor& stored, const CallSite& site)
      : launcher_({.function = function}, on_host, {name, stored}, site) {}

  /// The tensors have one size, dtype and device, and overlap no others. Those on Device::meta()
  /// are skipped. `stored` is null, or points to the function to use, in the memory of that device.
  template <class... More>
  void add(const Function* stored, const Tensor& first, const More&... more) {
    const auto declare = [&](Kernel& kernel) {
      const std::array<const Tensor*, kArrays> tensors{&first, &more...};
      for (std::size_t a = 0; a < kArrays; ++a) {
        if (!kOnlyWrites || a == 1) kernel.reads.push_back(*tensors[a]);
        if (a != 1) kernel.writes.push_back(*tensors[a]);
      }
    };
    launcher_.add({{first.data(), more.data()...}, first.numel(), stored}, first.dtype(),
                  first.device(), declare);
  }

  /// Call it once, after the last add().
  void finish() { launcher_.finish(); }

 private:
  using Job = ElementwiseJob<Function, kArrays>;

  static constexpr bool kOnlyWrites = requires { Function::kOnlyWrites; };

  static void on_host(const Job& job, const typename Job::Item& item, DType dtype) {
    Job::visit(dtype, [&]<class T>(T) {
      loop<T>(item.stored != nullptr ? *item.stored : job.function, item,
              std::make_index_sequence<kArrays>());
    });
  }

  // No store can change the arguments, which are copies, so the loop vectorises.
  template <class T, std::size_t... kArray>
  static void loop(const Function function, const typename Job::Item item,
                   std::index_sequence<kArray...>) {
    if (function.skips()) return;
    for (std::int64_t i = 0; i < item.elements; ++i)
      function(static_cast<T*>(item.arrays[kArray])[i]...);
  }

  detail::ListLauncher<Job> launcher_;
};

/// Applies the function to one tensor, in a kernel with that name.
template <class Function>
void for_each_element(Function function, std::string_view name, const Tensor& tensor,
                      const CallSite& site) {
  Elementwise<Function, 1> one(function, name, {}, site);
  one.add(nullptr, tensor);
  one.finish();
}

}  // namespace rankwise::train

// Measures the fold kernel, which reduces tensors on the CPU, with each instruction set. The kernel
// alternates with a memcpy of the same inputs. Each figure is the median of the kernel's speed
// divided by that of memcpy.

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <vector>

#include "median.hpp"
#include "rankwise/detail/enum_names.hpp"
#include "rankwise/detail/fold.hpp"

namespace {

using namespace rankwise;
using detail::InstructionSet;

struct Case {
  int inputs;
  std::size_t bytes;  // The size of each input.
  bool in_place;      // Whether the output is the first input, as in an allreduce of two ranks.
};

/// Inputs of 32 KiB stay in a core's own cache, and those of 4 MiB do not.
constexpr auto kCases = std::to_array<Case>(
    {{2, 32 << 10, false}, {8, 32 << 10, false}, {2, 32 << 10, true}, {2, 4 << 20, true}});

constexpr auto kInstructionSetNames = std::to_array<detail::EnumName<InstructionSet>>({
    {InstructionSet::Baseline, "baseline"},
    {InstructionSet::Avx2, "avx2"},
    {InstructionSet::Avx512, "avx512"},
});

template <class Work>
double seconds(std::size_t repeats, Work work) {
  const auto start = std::chrono::steady_clock::now();
  for (std::size_t i = 0; i < repeats; ++i) work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double speed_over_memcpy(DType dtype, ReduceOp op, const Case& shape, InstructionSet set) {
  const std::size_t elements = shape.bytes / size_of(dtype);
  const std::size_t repeats = (std::size_t{4} << 20) / shape.bytes;
  const std::vector<Tensor> inputs = Tensor::full({shape.inputs, elements}, 1).to(dtype).unbind();
  const Tensor copy = Tensor::zeros({elements}, dtype);
  const Tensor& out = shape.in_place ? inputs.front() : copy;
  std::vector<double> ratios(21);
  for (double& ratio : ratios) {
    const double copying = seconds(repeats, [&] {
      for (const Tensor& input : inputs) copy.copy_from(input);
    });
    ratio = copying /
            seconds(repeats, [&] { detail::fold_unchecked(inputs, out, op, shape.inputs, set); });
  }
  return median(ratios);
}

}  // namespace

int main() {
  fmt::print("{:9} {:4} {:>6} {:>4} {:8}", "dtype", "op", "inputs", "KiB", "in place");
  for (const InstructionSet set : detail::instruction_sets()) {
    fmt::print(" {:>8}", find_name(kInstructionSetNames, set).value_or("other"));
  }
  for (const DType dtype : {DType::Float32, DType::BFloat16, DType::Float16, DType::Int32}) {
    for (const ReduceOp op : {ReduceOp::Sum, ReduceOp::Avg, ReduceOp::Max}) {
      if (!supports(op, dtype)) continue;
      for (const Case& shape : kCases) {
        fmt::print("\n{:9} {:4} {:6} {:4} {:8}", to_string(dtype), to_string(op), shape.inputs,
                   shape.bytes >> 10, shape.in_place ? "yes" : "no");
        for (const InstructionSet set : detail::instruction_sets()) {
          fmt::print(" {:8.2f}", speed_over_memcpy(dtype, op, shape, set));
        }
      }
    }
  }
  fmt::print("\n");
}

// Implements rankwise/detail/squares.hpp, with plain loops on the CPU and with the jobs of
// squares_job.hpp on a GPU.

#include "rankwise/detail/squares.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "kernels/float_mode.hpp"
#include "kernels/squares_job.hpp"
#include "rankwise/detail/fold.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::detail {
namespace {

std::uint64_t* words_of(const Tensor& tensor) { return static_cast<std::uint64_t*>(tensor.data()); }

template <class T>
std::span<const T> elements_of(const NormPass::Item& item) {
  return {static_cast<const T*>(item.values), static_cast<std::size_t>(item.elements)};
}

// The next three are not inlined, so that the compiler cannot move arithmetic out of the scope of
// the caller's DefaultFloatMode.
[[gnu::noinline, gnu::flatten]] void run_on_host(const LargestJob& job, const NormPass::Item& item,
                                                 DType dtype) {
  visit_float(dtype, [&]<class T>(std::type_identity<T>) {
    LargestMagnitude<T> magnitude;
    for (const T value : elements_of<T>(item)) magnitude.add(value);
    max_atomically(job.largest, magnitude.as_double_bits());
  });
}

[[gnu::noinline, gnu::flatten]] void run_on_host(const SquaresJob& job, const NormPass::Item& item,
                                                 DType dtype) {
  if (*job.largest >= kInfinityBits) return;
  const double scale = power_of_two(-half_exponent_above(*job.largest));
  DigitSums sums{};
  visit_float(dtype, [&]<class T>(std::type_identity<T>) {
    for (std::span rest = elements_of<T>(item); !rest.empty();) {
      const std::size_t count = std::min<std::size_t>(rest.size(), FewSquares::kMax);
      FewSquares few{scale};
      for (const T value : rest.first(count)) few.add(widen(value));
      few.add_to(sums);
      rest = rest.subspan(count);
    }
  });
  add_halves(sums, job.squares);
}

[[gnu::noinline]] void run_on_host(const RootJob& job) { job.run(0, 1); }

/// Runs the job over those of the tensors that are on the device of its result, which is what
/// `kernel` writes.
template <class Job>
void run_pass(const Job& job, const ListKernel& kernel, std::span<const Tensor> tensors,
              const CallSite& site) {
  const auto on_host = [](const Job& queued, const NormPass::Item& item, DType dtype) {
    const DefaultFloatMode mode;
    run_on_host(queued, item, dtype);
  };
  const Device device = kernel.written.device();
  ListLauncher<Job> launcher(job, on_host, kernel, site);
  for (const Tensor& tensor : tensors) {
    if (tensor.device() != device) continue;
    launcher.add({tensor.data(), tensor.numel()}, tensor.dtype(), device,
                 [&](Kernel& declared) { declared.reads.push_back(tensor); });
  }
  launcher.finish();
}

/// Calls `pass` with a result on each device that has elements, and folds those into `result`.
template <class Pass>
void on_each_device(std::span<const Tensor> tensors, const Tensor& result, ReduceOp op,
                    const CallSite& site, Pass pass) {
  pass(result);
  std::vector<Device> done{result.device(), Device::meta()};
  for (const Tensor& tensor : tensors) {
    if (tensor.numel() == 0 || std::ranges::count(done, tensor.device()) > 0) continue;
    done.push_back(tensor.device());
    const Tensor partial = Tensor::zeros(result.shape(), DType::UInt64, tensor.device(), site);
    pass(partial);
    fold_unchecked(std::array{result, partial.to(result.device(), site)}, result, op, 2,
                   instruction_sets().back(), site);
  }
}

}  // namespace

void find_largest(std::span<const Tensor> tensors, const Tensor& largest, const CallSite& site) {
  on_each_device(tensors, largest, ReduceOp::Max, site, [&](const Tensor& result) {
    run_pass(LargestJob{{}, words_of(result)}, {"largest magnitude", {}, result}, tensors, site);
  });
}

std::uint64_t largest_magnitude(std::span<const Tensor> tensors, const CallSite& site) {
  std::uint64_t largest = 0;
  find_largest(tensors, Tensor::wrap(std::span(&largest, 1)), site);
  return largest;
}

void add_squares(std::span<const Tensor> tensors, const Tensor& largest, const Tensor& squares,
                 const CallSite& site) {
  on_each_device(tensors, squares, ReduceOp::Sum, site, [&](const Tensor& result) {
    const Tensor bound = largest.to(result.device(), site);
    run_pass(SquaresJob{{}, words_of(bound), words_of(result)}, {"sum of squares", bound, result},
             tensors, site);
  });
}

void take_root(const Tensor& squares, const Tensor& largest, const Tensor& watched,
               const Tensor& root, const CallSite& site) {
  const RootJob job{words_of(largest), words_of(watched), words_of(squares),
                    static_cast<double*>(root.data())};
  const auto on_host = [job] {
    const DefaultFloatMode mode;
    run_on_host(job);
  };
  queue_kernel(
      root.device(), [&] { return Kernel{"square root", {squares, largest, watched}, {root}}; },
      on_host, [&] { launch_job(job, root.device()); }, site);
}

}  // namespace rankwise::detail

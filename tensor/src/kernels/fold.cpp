// Implements fold(), the element-wise reduction of several tensors. It checks the arguments, and
// then runs fold_kernel.hpp on the CPU or fold_job.hpp on a GPU.

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "kernels/float_mode.hpp"
#include "kernels/fold_job.hpp"
#include "kernels/fold_kernel.hpp"
#include "rankwise/detail/fold.hpp"
#include "rankwise/detail/kernel.hpp"
#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise {
namespace {

using detail::Arrays;

/// Launches a `Job`, which lists the inputs' addresses as runs of equally spaced inputs. Returns
/// false instead if the job cannot hold that many inputs or runs.
template <class Job>
bool launch_fold(Arrays inputs, const Tensor& out, ReduceOp op, std::int64_t divisor) {
  if (std::ssize(inputs) > Job::kMaxInputs) return false;
  Job job{.out = out.data(),
          .elements = out.numel(),
          .divisor = divisor,
          .dtype = out.dtype(),
          .op = op};
  detail::visit_reduction(job.dtype, op, [&]<class T, class Op>(std::type_identity<T>, Op) {
    job.count = detail::packs_of(job.elements, Job::template kFoldLanes<T, Op>);
  });
  for (const void* input : inputs) {
    const auto address = reinterpret_cast<std::uintptr_t>(input);
    if (job.run_count > 0) {
      detail::FoldRun& run = job.runs[job.run_count - 1];
      if (run.inputs == 1) run.distance = static_cast<std::intptr_t>(address - run.first);
      if (address == run.first + run.inputs * run.distance) {
        ++run.inputs;
        continue;
      }
    }
    if (job.run_count == std::ssize(job.runs)) return false;
    job.runs[job.run_count++] = {address, 0, 1};
  }
  detail::launch_job(job, out.device());
  return true;
}

[[gnu::noinline]] void fold_on_gpu(Arrays inputs, const Tensor& out, ReduceOp op,
                                   std::int64_t divisor) {
  if (detail::is_float(out.dtype()) && launch_fold<detail::ShortFoldJob>(inputs, out, op, divisor))
    return;
  if (launch_fold<detail::LongFoldJob>(inputs, out, op, divisor)) return;
  if (std::ssize(inputs) > detail::LongFoldJob::kMaxInputs) {
    throw UsageError(fmt::format("fold on a GPU takes at most {} inputs, not {}",
                                 detail::LongFoldJob::kMaxInputs, inputs.size()));
  }

  const std::vector<Tensor> rows =
      Tensor::zeros({inputs.size(), out.numel()}, out.dtype(), out.device()).unbind();
  std::vector<const void*> copies;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    rows[i].copy_from(Tensor::wrap(inputs[i], {out.numel()}, out.dtype(), out.device()));
    copies.push_back(rows[i].data());
  }
  fold_on_gpu(copies, out, op, divisor);
}

detail::FoldKernel kernel_for(const detail::FoldKernels& kernels, std::size_t inputs) {
  return inputs < kernels.size() ? kernels[inputs] : nullptr;
}

/// Runs `kernel` on `count` elements of each input, which start `offset` bytes into it.
void run_fold_kernel(detail::FoldKernel kernel, Arrays inputs, std::size_t offset, void* out,
                     std::size_t count, std::int64_t divisor) {
  std::array<const void*, detail::kMaxKernelInputs> arrays;
  for (std::size_t k = 0; k < inputs.size(); ++k) {
    arrays[k] = static_cast<const std::byte*>(inputs[k]) + offset;
  }
  kernel(arrays.data(), out, count, divisor);
}

/// Computes the partial results for one block of the inputs.
struct BlockFold {
  /// Partial results are small enough to stay in the L1 cache.
  using Partial = std::array<std::byte, 2048>;

  const detail::FoldKernels& leaves;  // These fold inputs into a partial result.
  detail::FoldKernel merge;           // This folds two partial results into one.
  std::size_t offset;                 // In bytes.
  std::size_t count;

  /// Folds the two subtrees of `inputs`, and then runs `root` on their results. The left one is
  /// kept in `left`, which may be `out`.
  void split(Arrays inputs, Partial& left, detail::FoldKernel root, void* out,
             std::int64_t divisor) const {
    alignas(64) Partial right;
    const std::size_t middle = std::bit_floor(inputs.size() - 1);
    subtree(inputs.first(middle), left);
    subtree(inputs.subspan(middle), right);
    const std::array<const void*, 2> both{left.data(), right.data()};
    root(both.data(), out, count, divisor);
  }

  void subtree(Arrays inputs, Partial& result) const {
    if (const detail::FoldKernel kernel = kernel_for(leaves, inputs.size())) {
      return run_fold_kernel(kernel, inputs, offset, result.data(), count, 1);
    }
    split(inputs, result, merge, result.data(), 1);
  }
};

// This serves any number of inputs that has no kernel of its own. A block's inputs are all read
// before its output is written, which lets the output be one of the inputs.
[[gnu::noinline]] void fold_in_blocks(Arrays inputs, DType in, const Tensor& out, ReduceOp op,
                                      std::int64_t divisor, detail::InstructionSet set) {
  const bool rounds = op != ReduceOp::Max && op != ReduceOp::Min;
  const DType wide = rounds ? detail::accumulator_of(in) : in;
  const detail::FoldKernels& leaves = detail::fold_kernels(in, wide, op, set);
  const detail::FoldKernel merge = detail::fold_kernels(wide, wide, op, set)[2];
  const detail::FoldKernel root = detail::fold_kernels(wide, out.dtype(), op, set)[2];
  const std::size_t in_size = size_of(in);
  const std::size_t out_size = size_of(out.dtype());
  const auto count = static_cast<std::size_t>(out.numel());

  alignas(64) BlockFold::Partial left;
  const std::size_t step = left.size() / size_of(wide);
  for (std::size_t first = 0; first < count; first += step) {
    const BlockFold block{leaves, merge, first * in_size, std::min(step, count - first)};
    block.split(inputs, left, root, static_cast<std::byte*>(out.data()) + first * out_size,
                divisor);
  }
}

}  // namespace

void detail::load_fold_kernel(const Device& gpu) {
  load_kernel<ShortFoldJob>(gpu);
  load_kernel<LongFoldJob>(gpu);
}

[[gnu::flatten]] void detail::fold_arrays(Arrays inputs, DType dtype, const Tensor& out,
                                          ReduceOp op, std::int64_t terms, InstructionSet set) {
  if (device_of(out).kind == Device::Kind::Meta) return;
  const std::int64_t divisor = op == ReduceOp::Avg ? terms : 1;
  if (is_cuda(device_of(out))) return fold_on_gpu(inputs, out, op, divisor);
  const FoldKernels& kernels = fold_kernels(dtype, out.dtype(), op, set);
  const DefaultFloatMode mode;
  if (const FoldKernel kernel = kernel_for(kernels, inputs.size()))
    return kernel(inputs.data(), out.data(), out.numel(), divisor);
  fold_in_blocks(inputs, dtype, out, op, divisor, set);
}

void detail::fold_unchecked(std::span<const Tensor> inputs, const Tensor& out, ReduceOp op,
                            std::int64_t terms, InstructionSet set, const CallSite& site) {
  std::array<const void*, 128> few;
  std::vector<const void*> many(inputs.size() > few.size() ? inputs.size() : 0);
  const std::span arrays(many.empty() ? few.data() : many.data(), inputs.size());
  std::ranges::transform(inputs, arrays.begin(), &Tensor::data);
  const DType dtype = inputs.front().dtype();
  const Device device = out.device();
  if (!is_virtual(device)) return fold_arrays(arrays, dtype, out, op, terms, set);

  const auto on_host = [=, kept = std::vector(arrays.begin(), arrays.end()),
                        result = simulator_view(out)] {
    fold_arrays(kept, dtype, result, op, terms, set);
  };
  device.driver->launch(Stream::current(device), {"fold", {inputs.begin(), inputs.end()}, {out}},
                        on_host, BodyKind::Library, site);
}

void fold(std::span<const Tensor> inputs, const Tensor& out, ReduceOp op, CallSite site) {
  if (inputs.empty()) throw UsageError("fold needs at least one input");
  if (out.read_only()) throw UsageError("fold: out wraps const memory");
  if (!supports(op, out.dtype())) throw UsageError(detail::why_unsupported(op, out.dtype()));
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Tensor& input = inputs[i];
    if (input.shape() != out.shape() || input.dtype() != out.dtype() ||
        input.device() != out.device()) {
      throw UsageError(
          fmt::format("fold: input {} is {}, but out is {}", i, to_string(input), to_string(out)));
    }
    if (detail::overlap(input, out) && input.data() != out.data()) {
      throw UsageError(fmt::format("fold: out overlaps a part of input {}", i));
    }
  }
  for (const Tensor& input : inputs) detail::check_local_read(input, "fold", site);
  detail::check_local_write(out, "fold", site);
  detail::fold_unchecked(inputs, out, op, std::ssize(inputs), detail::instruction_sets().back(),
                         site);
}

}  // namespace rankwise

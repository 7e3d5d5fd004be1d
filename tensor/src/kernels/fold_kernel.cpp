// Compiles the CPU's fold kernels, and selects among them by dtype, reduce op and instruction set.

#include "kernels/fold_kernel.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <array>

#include "kernels/element.hpp"
#include "kernels/fold_loop.hpp"
#include "kernels/half_loop.hpp"
#include "kernels/x86_vectors.hpp"
#include "rankwise/detail/fold.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::detail {
namespace {

constexpr std::array kInstructionSets{InstructionSet::Baseline, InstructionSet::Avx2,
                                      InstructionSet::Avx512};

using KernelsBySet = std::array<FoldKernels, kInstructionSets.size()>;

// Each loop is compiled once for each instruction set. The dispatch is written by hand, because
// target_clones crashes under ThreadSanitizer and clang refuses it on templates.
template <class Loop>
void baseline_kernel(const void* const* inputs, void* out, std::size_t count,
                     std::int64_t divisor) {
  Loop::run(inputs, out, count, divisor);
}

#ifdef __x86_64__
template <class Loop>
[[RANKWISE_AVX2, gnu::flatten]] void avx2_kernel(const void* const* inputs, void* out,
                                                 std::size_t count, std::int64_t divisor) {
  Loop::run(inputs, out, count, divisor);
}

template <class Loop>
[[RANKWISE_AVX512, gnu::flatten]] void avx512_kernel(const void* const* inputs, void* out,
                                                     std::size_t count, std::int64_t divisor) {
  Loop::run(inputs, out, count, divisor);
}
#endif

template <class Loop, std::size_t N>
constexpr void add_loop(KernelsBySet& kernels) {
  kernels[0][N] = baseline_kernel<Loop>;
#ifdef __x86_64__
  kernels[1][N] = avx2_kernel<Loop>;
  kernels[2][N] = avx512_kernel<Loop>;
#endif
}

template <class In, class Out, class Op>
constexpr bool kComparesBits =
    std::is_same_v<In, Out> && (kIsHalf<In> || std::is_same_v<In, float>) &&
    (std::is_same_v<Op, Maximum> || std::is_same_v<Op, Minimum>);

template <class In, class Out, class Op, std::size_t N>
constexpr void add_kernels(KernelsBySet& kernels) {
  if constexpr (kComparesBits<In, Out, Op>) {
    add_loop<ExtremeLoop<In, Op, N>, N>(kernels);
  } else if constexpr (kIsHalf<In> || kIsHalf<Out>) {
    // The portable code for Float16 is so slow that more inputs in a pass would gain nothing.
    if constexpr (N <= 2 || std::is_same_v<In, BFloat16>)
      kernels[0][N] = baseline_kernel<FoldLoop<In, Out, Op, N>>;
#ifdef __x86_64__
    kernels[1][N] = avx2_kernel<HalfLoop<Avx2Floats, In, Out, Op, N>>;
    kernels[2][N] = avx512_kernel<HalfLoop<Avx512Floats, In, Out, Op, N>>;
#endif
  } else {
    add_loop<FoldLoop<In, Out, Op, N>, N>(kernels);
  }
}

template <class In, class Out, class Op>
constexpr KernelsBySet kKernels = [] {
  KernelsBySet kernels{};
  // No op is applied to a single input, so all ops share that kernel.
  add_kernels<Signless<In>, Signless<Out>, Add, 1>(kernels);
  add_kernels<In, Out, Op, 2>(kernels);
  // Every kernel adds to the time of a build, so only the common folds have wider ones.
  if constexpr (kComparesBits<In, Out, Op> ||
                (kAverages<In, Op> && sizeof(In) <= sizeof(Out) && sizeof(In) <= 4)) {
    add_kernels<In, Out, Op, 4>(kernels);
    add_kernels<In, Out, Op, 8>(kernels);
  }
  return kernels;
}();

template <class T, class Op>
const KernelsBySet& kernels_for(DType in, DType out) {
  if constexpr (kIsHalf<T>) {
    if (in == DType::Float32) return kKernels<float, T, Op>;
    if (out == DType::Float32) return kKernels<T, float, Op>;
  }
  return kKernels<T, T, Op>;
}

std::size_t count_instruction_sets() {
#ifdef __x86_64__
  // Older versions of clang do not know F16C in __builtin_cpu_supports().
  std::array<unsigned, 4> id{};
  __get_cpuid(1, id.data(), &id[1], &id[2], &id[3]);
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || (id[2] & bit_F16C) == 0)
    return 1;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? 3 : 2;
#else
  return 1;
#endif
}

}  // namespace

const FoldKernels& fold_kernels(DType in, DType out, ReduceOp op, InstructionSet set) {
  const KernelsBySet* kernels = nullptr;
  visit_reduction(in == DType::Float32 ? out : in, op,
                  [&]<class T, class Op>(std::type_identity<T>, Op) {
                    kernels = &kernels_for<T, Op>(in, out);
                  });
  if (kernels == nullptr) throw UsageError(why_unsupported(op, in));
  return (*kernels)[static_cast<std::size_t>(set)];
}

std::span<const InstructionSet> instruction_sets() {
  static const std::size_t count = count_instruction_sets();
  return std::span(kInstructionSets).first(count);
}

}  // namespace rankwise::detail

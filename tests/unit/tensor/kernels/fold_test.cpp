// Tests the CPU's fold kernels against a serial reference, bit for bit, on every instruction set
// that this processor supports.

#include <bit>
#include <cfenv>
#include <limits>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "rankwise/detail/fold.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("tensor");

void check_every_instruction_set(const std::vector<Tensor>& inputs, ReduceOp op) {
  const Tensor expected = serial_fold(inputs, op);
  for (const detail::InstructionSet set : detail::instruction_sets()) {
    const Tensor out = Tensor::zeros(expected.shape(), expected.dtype());
    detail::fold_unchecked(inputs, out, op, std::ssize(inputs), set);
    CHECK_MESSAGE(same_bits(out, expected), op, " of ", inputs.size(), " times ", to_string(out),
                  " with instruction set ", static_cast<int>(set));
  }
}

TEST_CASE("each kernel gives the serial result, on unaligned arrays of several blocks") {
  for (const DType dtype : all_dtypes()) {
    for (const ReduceOp op : all_ops()) {
      CHECK(supports(op, dtype) == is_defined(op, dtype));
      if (!is_defined(op, dtype)) continue;
      for (const int count : {1, 2, 3, 4, 7, 8}) {
        std::vector<Tensor> inputs = samples(count, dtype, {2100});
        for (Tensor& input : inputs) input = input.slice(1, 2100);
        check_every_instruction_set(inputs, op);
      }
    }
  }
}

TEST_CASE("the tree has its shape for any number of inputs") {
  for (int count = 1; count <= 70; ++count) {
    check_every_instruction_set(samples(count, DType::Float32, {33}, count), ReduceOp::Sum);
  }
  std::vector<Tensor> many(5000);
  for (std::size_t i = 0; i < many.size(); ++i)
    many[i] = tensor({1.0F / static_cast<float>(i + 1)});
  check_every_instruction_set(many, ReduceOp::Avg);
}

TEST_CASE("the output may be any of the inputs") {
  for (int place = 0; place < 5; ++place) {
    const std::vector<Tensor> inputs = samples(5, DType::Float64, {1000});
    const Tensor expected = serial_fold(inputs, ReduceOp::Sum);
    fold(inputs, inputs[place], ReduceOp::Sum);
    CHECK(same_bits(inputs[place], expected));
  }
}

TEST_CASE("partial results in float32 lead to the bits of one fold") {
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    for (const ReduceOp op : all_ops()) {
      if (!is_defined(op, dtype)) continue;
      for (const int count : {2, 3, 7, 13, 20}) {
        const std::vector<Tensor> inputs = samples(count, dtype, {601});
        const Tensor expected = serial_fold(inputs, op);
        const std::size_t left = std::bit_floor(inputs.size() - 1);
        for (const detail::InstructionSet set : detail::instruction_sets()) {
          const std::vector<Tensor> partials = Tensor::zeros({2, 601}).unbind();
          const Tensor out = Tensor::zeros({601}, dtype);
          detail::fold_unchecked(std::span(inputs).first(left), partials[0], op, 1, set);
          detail::fold_unchecked(std::span(inputs).subspan(left), partials[1], op, 1, set);
          detail::fold_unchecked(partials, out, op, count, set);
          CHECK_MESSAGE(same_bits(out, expected), op, " of ", count, " times ", dtype);

          detail::clear(out);
          detail::fold_unchecked(inputs, partials[0], op, 1, set);
          detail::fold_unchecked(std::span(partials).first(1), out, op, count, set);
          CHECK_MESSAGE(same_bits(out, expected), op, " of ", count, " times ", dtype);
        }
      }
    }
  }
}

TEST_CASE("a fold in place handles every length of tail, and writes nothing after it") {
  for (const DType dtype : {DType::Float16, DType::BFloat16, DType::Float32}) {
    for (const ReduceOp op : {ReduceOp::Avg, ReduceOp::Min}) {
      const std::vector<Tensor> inputs = samples(2, dtype, {70});
      const Tensor folded = serial_fold(inputs, op);
      for (int length = 0; length <= 65; ++length) {
        const Tensor expected =
            concatenated({folded.slice(0, length), inputs[1].slice(length, 70)});
        for (const detail::InstructionSet set : detail::instruction_sets()) {
          const Tensor out = inputs[1].clone();
          const std::array pair{inputs[0].slice(0, length).clone(), out.slice(0, length)};
          detail::fold_unchecked(pair, pair[1], op, 2, set);
          CHECK_MESSAGE(same_bits(out, expected), op, " of ", to_string(pair[1]));
        }
      }
    }
  }
}

/// Within its scope, the thread rounds upward. On x86 it also flushes subnormals to zero, and traps
/// every floating-point exception.
class HostileFloatMode {
 public:
  HostileFloatMode() {
    std::fegetenv(&saved_);
    std::fesetround(FE_UPWARD);
#ifdef __x86_64__
    _mm_setcsr(_MM_ROUND_UP | 0x8040U);
#endif
  }
  ~HostileFloatMode() { std::fesetenv(&saved_); }
  HostileFloatMode(const HostileFloatMode&) = delete;
  HostileFloatMode& operator=(const HostileFloatMode&) = delete;

 private:
  std::fenv_t saved_{};
};

void check_in_hostile_mode(const std::vector<Tensor>& inputs, ReduceOp op, const Tensor& expected) {
  for (const detail::InstructionSet set : detail::instruction_sets()) {
    const Tensor out = detail::zeros_like(expected);
    {
      const HostileFloatMode mode;
      detail::fold_unchecked(inputs, out, op, std::ssize(inputs), set);
    }
    CHECK_MESSAGE(same_bits(out, expected), op, " of ", inputs.size(), " times ", inputs[0].dtype(),
                  " into ", out.dtype(), " with instruction set ", static_cast<int>(set));
  }
}

/// Returns all 65,536 values of a 16-bit float. Element i has the bits `i * odd + offset`, with
/// those of `flipped` inverted.
Tensor every_half(DType dtype, unsigned odd = 1, unsigned offset = 0, unsigned flipped = 0) {
  Tensor all = Tensor::zeros({1 << 16}, dtype);
  auto* const bits = static_cast<std::uint16_t*>(all.data());
  for (unsigned i = 0; i < 1U << 16; ++i) {
    bits[i] = static_cast<std::uint16_t>((i * odd + offset) ^ flipped);
  }
  return all;
}

TEST_CASE("every 16-bit float folds as the serial code has it, in any floating-point mode") {
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    const Tensor all = every_half(dtype);
    const Tensor opposite = every_half(dtype, 1, 0, 0x8000);
    const Tensor next = every_half(dtype, 1, 1);
    const Tensor scattered = every_half(dtype, 40503, 77);
    check_in_hostile_mode({all}, ReduceOp::Sum, serial_fold({all}, ReduceOp::Sum));
    for (const ReduceOp op : all_ops()) {
      if (!is_defined(op, dtype)) continue;
      for (const Tensor& other : {opposite, next, scattered}) {
        check_in_hostile_mode({all, other}, op, serial_fold({all, other}, op));
      }
      const std::vector wide{all.to(DType::Float32), opposite.to(DType::Float32)};
      const Tensor partial = serial_fold(wide, op);
      check_in_hostile_mode({all, opposite}, op, partial);
      check_in_hostile_mode(wide, op, partial.to(dtype));
    }
  }
}

TEST_CASE("a float32 rounds to 16 bits correctly at and beside every tie") {
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    const std::vector<float> values = every_half(dtype).to(DType::Float32).to_vector<float>();
    std::vector<std::uint32_t> bits;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const bool subnormal_half = dtype == DType::Float16 && (i & 0x7c00U) == 0;
      const std::uint32_t tie = subnormal_half
                                    ? std::bit_cast<std::uint32_t>((values[i] + values[i + 1]) / 2)
                                    : std::bit_cast<std::uint32_t>(values[i]) +
                                          (dtype == DType::Float16 ? 0x1000 : 0x8000);
      bits.insert(bits.end(), {tie - 1, tie, tie + 1});
    }
    const Tensor floats = Tensor::wrap(bits.data(), {bits.size()}, DType::Float32, Device::cpu());
    check_in_hostile_mode({floats}, ReduceOp::Sum, floats.to(dtype));
  }
}

TEST_CASE("max and min of float32 order zeros, subnormals, infinities and NaNs of both signs") {
  std::vector<std::uint32_t> edges{0,          1,          0x3f800000, 0x7f7fffff,
                                   0x7f800000, 0x7f800001, 0x7fffffff};
  for (std::size_t i = edges.size(); i-- > 0;) edges.push_back(edges[i] | 0x80000000U);
  std::vector<Tensor> inputs;
  const std::size_t count = edges.size() * edges.size() * edges.size();
  for (std::size_t period = 1; period < count; period *= edges.size()) {
    inputs.push_back(Tensor::zeros({count}));
    for (std::size_t i = 0; i < count; ++i) {
      inputs.back().values<float>()[i] = std::bit_cast<float>(edges[i / period % edges.size()]);
    }
  }
  for (const ReduceOp op : {ReduceOp::Max, ReduceOp::Min}) {
    check_every_instruction_set({inputs[0], inputs[1]}, op);
    check_every_instruction_set({inputs[0], inputs[1], inputs[2], inputs[0]}, op);
  }
}

TEST_CASE("any non-zero byte is true, and true comes out as 1") {
  std::array<std::uint8_t, 2> bytes{2, 4};
  const std::vector<Tensor> inputs =
      Tensor::wrap(bytes.data(), {2}, DType::Bool, Device::cpu()).unbind();
  fold(inputs, inputs[0], ReduceOp::BitAnd);
  CHECK(bytes[0] == 1);
}

TEST_CASE("the thread's floating-point mode has no say, and is left as it was") {
  constexpr float kTiny = std::numeric_limits<float>::denorm_min();
  const std::vector inputs{tensor({kTiny, 1.0F}), tensor({kTiny, 0x1p-30F})};
  const Tensor out = Tensor::zeros({2});

  std::fenv_t saved;
  std::fegetenv(&saved);
  std::fesetround(FE_UPWARD);
#ifdef __x86_64__
  const unsigned flushing = _mm_getcsr() | 0x8040U;  // Flush to zero, and denormals are zero.
  _mm_setcsr(flushing);
#endif
  fold(inputs, out, ReduceOp::Sum);
#ifdef __x86_64__
  CHECK(_mm_getcsr() == flushing);
#endif
  std::fesetenv(&saved);
  CHECK(same_bits(out, tensor({2 * kTiny, 1.0F})));
}

TEST_CASE("a fold in the default mode raises no floating-point flag") {
  const std::vector inputs{tensor({1.0F, 3e38F}), tensor({0x1p-30F, 3e38F})};
  std::feclearexcept(FE_ALL_EXCEPT);
  fold(inputs, inputs[0], ReduceOp::Sum);
  CHECK(std::fetestexcept(FE_ALL_EXCEPT) == 0);
}

TEST_CASE("fold refuses what does not fit") {
  const Tensor x = Tensor::zeros({3});
  const std::vector inputs{x.slice(0, 2)};
  CHECK_FAILS(UsageError, "at least one", fold({}, x, ReduceOp::Sum));
  CHECK_FAILS(UsageError, "input 0 is float32[2]", fold(inputs, x, ReduceOp::Sum));
  CHECK_FAILS(UsageError, "overlaps", fold(inputs, x.slice(1, 3), ReduceOp::Sum));
  CHECK_FAILS(UsageError, "bitxor is not defined on float32",
              fold(inputs, inputs[0], ReduceOp::BitXor));
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

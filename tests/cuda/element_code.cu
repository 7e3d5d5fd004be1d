// Compiled, never run: shows that nvcc accepts the element code as device code.

#include "tensor/src/element.hpp"
#include "train/src/updates.hpp"

using namespace rankwise;
using namespace rankwise::detail;

template <class T, class... Op>
__global__ void apply_ops(T* x) {
  ((x[0] = narrow<T>(Op::apply(widen(x[0]), widen(x[1])))), ...);
}

template <class... T>
void launch_arithmetic() {
  (apply_ops<T, Add, Multiply, Larger, Smaller><<<1, 1>>>(nullptr), ...);
}

template <class... T>
void launch_bitwise() {
  (apply_ops<T, BitwiseAnd, BitwiseOr, BitwiseXor><<<1, 1>>>(nullptr), ...);
}

template <class T>
__global__ void apply_updates(train::SgdUpdate sgd, train::AdamWUpdate adamw, T* x) {
  sgd(x[0], x[1], x[2]);
  adamw(x[0], x[1], x[2], x[3]);
}

void launch_all() {
  launch_arithmetic<std::int8_t, std::uint8_t, std::int16_t, std::int32_t, std::uint32_t,
                    std::int64_t, std::uint64_t, Float16, BFloat16, float, double>();
  launch_bitwise<BoolByte, std::uint8_t, std::int16_t, std::uint32_t, std::int64_t>();
  apply_updates<float><<<1, 1>>>({}, {}, nullptr);
  apply_updates<double><<<1, 1>>>({}, {}, nullptr);
}

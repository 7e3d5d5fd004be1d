// Tests the 8-bit floats against the definition of their formats, and against PyTorch 2.16.

#include <bit>
#include <cmath>

#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("tensor");

/// Checks all 256 values of a format, and the rounding at and around each tie between two of them.
/// `largest` has the bits of the largest finite value, and `infinity` those of an infinity, if any.
template <class T>
void check_float8_format(int fraction, int bias, int largest, int infinity) {
  const auto value_of = [&](int bits) {
    const int exponent = bits >> fraction;
    const int significand = bits % (1 << fraction) + (exponent > 0 ? 1 << fraction : 0);
    return std::ldexp(static_cast<float>(significand), std::max(exponent, 1) - bias - fraction);
  };
  for (int bits = 0; bits < 256; ++bits) {
    INFO("bits ", bits);
    const float got = std::bit_cast<T>(static_cast<std::uint8_t>(bits));
    const int magnitude = bits % 128;
    const float sign = bits < 128 ? 1 : -1;
    CHECK(std::signbit(got) == (sign < 0));
    if (magnitude > largest && magnitude != infinity) {
      CHECK(std::isnan(got));
      CHECK(T(got).bits == 0x7f);
      continue;
    }
    CHECK(got == sign * (magnitude == infinity ? INFINITY : value_of(magnitude)));
    CHECK(T(got).bits == bits);
    if (magnitude >= largest) continue;
    const float tie = sign * (value_of(magnitude) + value_of(magnitude + 1)) / 2;
    CHECK(T(tie).bits == bits + bits % 2);
    CHECK(T(std::nextafter(tie, 0.0F)).bits == bits);
    CHECK(T(std::nextafter(tie, 2 * tie)).bits == bits + 1);
  }
}

std::vector<int> bits_as(DType dtype, const Tensor& values) {
  const Tensor narrow = values.to(dtype);
  return Tensor::wrap(narrow.data(), narrow.shape(), DType::UInt8, Device::cpu())
      .to(DType::Int32)
      .to_vector<int>();
}

TEST_CASE("each 8-bit float has its format's value, and ties round to even") {
  check_float8_format<Float8E4M3>(3, 7, 0x7e, -1);
  check_float8_format<Float8E5M2>(2, 15, 0x7b, 0x7c);
}

TEST_CASE("8-bit floats round, overflow and underflow as PyTorch's do") {
  const Tensor values =
      tensor<float>({0.1F, -3.3F, 17, 19, 448, 465, 57344, 61439, 61440, 1e30F, -INFINITY, 0x1p-10F,
                     0x1.8p-9F, 0x1p-17F, 0x1.8p-16F, -0x1p-149F, NAN});
  CHECK(bits_as(DType::Float8E4M3, values) == std::vector{0x1d, 0xc5, 0x58, 0x5a, 0x7e, 0x7e, 0x7e,
                                                          0x7e, 0x7e, 0x7e, 0xfe, 0x00, 0x02, 0x00,
                                                          0x00, 0x80, 0x7f});
  CHECK(bits_as(DType::Float8E5M2, values) == std::vector{0x2e, 0xc3, 0x4c, 0x4d, 0x5f, 0x5f, 0x7b,
                                                          0x7b, 0x7c, 0x7c, 0xfc, 0x14, 0x1a, 0x00,
                                                          0x02, 0x80, 0x7f});
}

TEST_CASE("a double or an integer is rounded to 8 bits only once") {
  CHECK(bits_as(DType::Float8E4M3, tensor({17.0, 17 + 1e-12, 1e300})) ==
        std::vector{0x58, 0x59, 0x7e});
  CHECK(bits_as(DType::Float8E5M2, tensor({18LL, 19LL, -(1LL << 62)})) ==
        std::vector{0x4c, 0x4d, 0xfc});
  CHECK(tensor({-300.0F, 2.5F}).to(DType::Float8E4M3).to(DType::Int8).to_vector<std::int8_t>() ==
        std::vector<std::int8_t>{-128, 2});
}

TEST_CASE("8-bit floats have PyTorch's names, and no reductions") {
  const Tensor data = Tensor::full({2}, Float8E4M3(1.5F));
  CHECK(to_string(data) == "float8_e4m3fn[2]");
  CHECK(parse_dtype("float8_e5m2") == dtype_of<Float8E5M2>());
  CHECK_FAILS(UsageError, "max is not defined on float8_e4m3fn, which has no reductions; convert",
              fold(std::array{data}, data, ReduceOp::Max));
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

// Implements the names and sizes of dtypes, the names of reduce ops, and the rules for which op is
// defined on which dtype.

#include "rankwise/dtype.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <ostream>

#include "rankwise/detail/enum_names.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"

namespace rankwise {
namespace {

constexpr auto kDTypeNames = std::to_array<detail::EnumName<DType>>({
    {DType::Bool, "bool"},
    {DType::Int8, "int8"},
    {DType::UInt8, "uint8"},
    {DType::Int16, "int16"},
    {DType::Int32, "int32"},
    {DType::UInt32, "uint32"},
    {DType::Int64, "int64"},
    {DType::UInt64, "uint64"},
    {DType::Float16, "float16"},
    {DType::BFloat16, "bfloat16"},
    {DType::Float32, "float32"},
    {DType::Float64, "float64"},
    {DType::Float8E4M3, "float8_e4m3fn"},
    {DType::Float8E5M2, "float8_e5m2"},
});

constexpr auto kOpNames = std::to_array<detail::EnumName<ReduceOp>>({
    {ReduceOp::Sum, "sum"},
    {ReduceOp::Avg, "avg"},
    {ReduceOp::Product, "product"},
    {ReduceOp::Max, "max"},
    {ReduceOp::Min, "min"},
    {ReduceOp::And, "and"},
    {ReduceOp::Or, "or"},
    {ReduceOp::BitAnd, "bitand"},
    {ReduceOp::BitOr, "bitor"},
    {ReduceOp::BitXor, "bitxor"},
});

template <class Enum, std::size_t N>
std::string name_of(Enum value, const detail::EnumNames<Enum, N>& names) {
  const std::optional<std::string_view> name = find_name(names, value);
  return name ? std::string(*name) : fmt::format("invalid({})", static_cast<int>(value));
}

template <class Enum, std::size_t N>
Enum parse(std::string_view name, const detail::EnumNames<Enum, N>& names, std::string_view what) {
  if (const std::optional<Enum> value = find_value(names, name)) return *value;
  throw UsageError(fmt::format("{} is not a {}; use one of {}", detail::quote(name), what,
                               fmt::join(names_in(names), ", ")));
}

}  // namespace

void detail::throw_invalid_dtype(DType dtype) {
  throw UsageError(fmt::format("not a DType: {}", static_cast<int>(dtype)));
}

bool supports(ReduceOp op, DType dtype) {
  if (detail::is_float8(dtype)) return false;
  switch (op) {
    case ReduceOp::Sum:
    case ReduceOp::Product:
      return dtype != DType::Bool;
    case ReduceOp::Avg:
      return detail::is_float(dtype);
    case ReduceOp::Max:
    case ReduceOp::Min:
      return true;
    case ReduceOp::And:
    case ReduceOp::Or:
      return dtype == DType::Bool;
    case ReduceOp::BitAnd:
    case ReduceOp::BitOr:
    case ReduceOp::BitXor:
      return !detail::is_float(dtype);
  }
  return false;
}

std::string to_string(DType dtype) { return name_of(dtype, kDTypeNames); }
std::string to_string(ReduceOp op) { return name_of(op, kOpNames); }
DType parse_dtype(std::string_view name) { return parse(name, kDTypeNames, "dtype"); }
ReduceOp parse_reduce_op(std::string_view name) { return parse(name, kOpNames, "reduce op"); }
std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << to_string(dtype); }
std::ostream& operator<<(std::ostream& stream, ReduceOp op) { return stream << to_string(op); }

bool detail::is_float(DType dtype) {
  const DType wide = accumulator_of(dtype);
  return wide == DType::Float32 || wide == DType::Float64;
}

DType detail::accumulator_of(DType dtype) {
  return dtype == DType::Float16 || dtype == DType::BFloat16 ? DType::Float32 : dtype;
}

std::string detail::why_unsupported(ReduceOp op, DType dtype) {
  if (is_float8(dtype)) {
    return fmt::format(
        "{} is not defined on {}, which has no reductions; convert it to bfloat16 or float32 first",
        to_string(op), to_string(dtype));
  }
  std::vector<std::string_view> others;
  for (const auto& [other, name] : kOpNames) {
    if (supports(other, dtype)) others.push_back(name);
  }
  return fmt::format("{} is not defined on {}, which has {}", to_string(op), to_string(dtype),
                     fmt::join(others, ", "));
}

}  // namespace rankwise

#include "rankwise/detail/units.hpp"

#include <fmt/format.h>

#include <array>
#include <charconv>
#include <cmath>
#include <span>

namespace rankwise::detail {
namespace {

struct Unit {
  std::string_view name;
  std::int64_t scale;
};

constexpr std::int64_t kKilo = 1000;
constexpr std::int64_t kMega = kKilo * kKilo;
constexpr std::int64_t kGiga = kKilo * kMega;
constexpr std::int64_t kTera = kKilo * kGiga;

constexpr std::array<Unit, 6> kNanoseconds{{{"h", 3600 * kGiga},
                                            {"min", 60 * kGiga},
                                            {"s", kGiga},
                                            {"ms", kMega},
                                            {"us", kKilo},
                                            {"ns", 1}}};

constexpr std::array<Unit, 10> kBitsPerSecond{{{"b/s", 1},
                                               {"kb/s", kKilo},
                                               {"Mb/s", kMega},
                                               {"Gb/s", kGiga},
                                               {"Tb/s", kTera},
                                               {"B/s", 8},
                                               {"kB/s", 8 * kKilo},
                                               {"MB/s", 8 * kMega},
                                               {"GB/s", 8 * kGiga},
                                               {"TB/s", 8 * kTera}}};

std::optional<double> parse_quantity(std::string_view text, std::span<const Unit> units,
                                     double divisor) {
  double number = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || !std::isfinite(number)) return std::nullopt;
  text.remove_prefix(rest - text.data());
  if (text.starts_with(' ')) text.remove_prefix(1);
  for (const auto [name, scale] : units) {
    if (text == name) return number * static_cast<double>(scale) / divisor;
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::int64_t> parse_integer(std::string_view text) {
  std::int64_t number = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || rest != text.data() + text.size()) return std::nullopt;
  return number;
}

std::optional<double> parse_seconds(std::string_view text) {
  return parse_quantity(text, kNanoseconds, 1e9);
}

std::optional<double> parse_bandwidth(std::string_view text) {
  return parse_quantity(text, kBitsPerSecond, 8);
}

std::string format_duration(std::chrono::nanoseconds duration) {
  for (const auto [name, scale] : kNanoseconds) {
    if (duration.count() != 0 && duration.count() % scale == 0) {
      return fmt::format("{}{}", duration.count() / scale, name);
    }
  }
  return "0s";
}

}  // namespace rankwise::detail

#include "text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <span>
#include <system_error>

#include "rankwise/errors.hpp"

namespace rankwise::cli {
namespace {

std::string scaled(double value, double step, std::span<const std::string_view> units) {
  std::size_t unit = 0;
  for (; std::abs(value) >= 999.5 && unit + 1 < units.size(); ++unit) value /= step;
  const int decimals = unit == 0 || value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2;
  return fmt::format("{:.{}f} {}", value, decimals, units[unit]);
}

[[noreturn]] void refuse_file(std::string_view action, const std::string& file) {
  throw UsageError(
      fmt::format("{}: cannot {} it: {}", file, action, std::generic_category().message(errno)));
}

}  // namespace

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  for (std::size_t end = 0; end != std::string_view::npos; text.remove_prefix(end + 1)) {
    end = text.find(separator);
    pieces.push_back(text.substr(0, end));
  }
  return pieces;
}

std::vector<std::string_view> words_of(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r";
  std::vector<std::string_view> words;
  for (std::size_t begin = 0;
       (begin = text.find_first_not_of(kBlanks, begin)) != std::string_view::npos;) {
    begin +=
        words.emplace_back(text.substr(begin, text.find_first_of(kBlanks, begin) - begin)).size();
  }
  return words;
}

std::optional<double> parse_number(std::string_view text) {
  double number = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || rest != text.data() + text.size() || !std::isfinite(number))
    return std::nullopt;
  return number;
}

std::string time_text(double seconds) {
  return scaled(seconds * 1e9, 1000, std::to_array<std::string_view>({"ns", "us", "ms", "s"}));
}

std::string bytes_text(double bytes) {
  return scaled(bytes, 1024, std::to_array<std::string_view>({"B", "KiB", "MiB", "GiB", "TiB"}));
}

std::string printable(std::string_view text) {
  std::string result(text);
  std::ranges::replace_if(result, [](unsigned char c) { return c < 0x20 || c == 0x7f; }, '?');
  // U+FFFE and U+FFFF are no characters.
  for (const std::string_view banned : {"\xef\xbf\xbe", "\xef\xbf\xbf"}) {
    for (std::size_t at = 0; (at = result.find(banned, at)) != std::string::npos;)
      result.replace(at, banned.size(), "?");
  }
  return result;
}

std::string xml_text(std::string_view text) {
  std::string result;
  for (const char c : printable(text)) {
    const bool special = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    result += special ? fmt::format("&#{};", static_cast<int>(c)) : std::string(1, c);
  }
  return result;
}

std::string table_text(const std::vector<std::vector<std::string>>& rows,
                       std::string_view alignment) {
  std::vector<std::size_t> widths(alignment.size());
  for (const std::vector<std::string>& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      text += alignment[i] == '<' ? fmt::format("  {:<{}}", row[i], widths[i])
                                  : fmt::format("  {:>{}}", row[i], widths[i]);
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

std::string read_file(const std::string& file, std::size_t limit) {
  std::ifstream stream(file, std::ios::binary);
  std::string text;
  for (std::array<char, 1 << 16> block{};
       stream.read(block.data(), block.size()), stream.gcount() > 0;) {
    text.append(block.data(), stream.gcount());
    if (text.size() > limit) {
      throw UsageError(fmt::format("{}: it is over the limit of {}", file,
                                   bytes_text(static_cast<double>(limit))));
    }
  }
  if (!stream.is_open() || stream.bad()) refuse_file("read", file);
  return text;
}

void write_file(const std::string& file, std::string_view text) {
  std::ofstream stream(file, std::ios::binary);
  if (!(stream << text) || !stream.flush()) refuse_file("write", file);
}

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0)
    throw std::system_error(errno, std::generic_category(), "stdout");
}

}  // namespace rankwise::cli

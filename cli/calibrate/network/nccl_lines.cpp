// Implements nccl_lines.hpp. A row is known by its first three cells: two counts and a type.

#include "calibrate/network/nccl_lines.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "rankwise/detail/util/units.hpp"
#include "util/words.hpp"

namespace rankwise::cli {
namespace {

constexpr std::size_t kMaxCellsInRow = 64;

bool is_type(std::string_view word) {
  return std::ranges::any_of(
      std::array{"int", "uint", "float", "double", "half", "bfloat", "char", "f8", "fp8"},
      [&](const char* type) { return word.starts_with(type); });
}

/// Returns the cell at the start of `word`. A debug line may follow a cell without a space.
std::string_view leading_cell(std::string_view word) {
  for (const std::string_view name :
       {"int8",  "int32",  "int64",    "uint8",  "uint32", "uint64", "half",
        "float", "double", "bfloat16", "f8e4m3", "f8e5m2", "sum",    "prod",
        "max",   "min",    "avg",      "mulsum", "none",   "N/A"}) {
    if (word.starts_with(name)) return word.substr(0, name.size());
  }
  double number = 0;
  return {word.begin(), std::from_chars(word.begin(), word.end(), number).ptr};
}

}  // namespace

Words::const_iterator type_in_row(const Words& words) {
  const auto type = std::ranges::find_if(words, is_type);
  const bool row = type != words.end() && type - words.begin() >= 2 &&
                   detail::parse_integer(type[-2]).value_or(-1) >= 0 &&
                   detail::parse_integer(type[-1]);
  return row ? type : words.end();
}

void for_each_own_line(const std::vector<std::string_view>& lines,
                       const std::function<void(const Words&)>& read) {
  Words row;  // The first cells of an interrupted row.
  for (const std::string_view line : lines) {
    const Words words = words_of(line);
    auto next = words.begin();
    // Skip the launcher's label.
    while (!row.empty() && next != words.end() && next->ends_with(':')) ++next;
    if (line.find(" NCCL INFO ") == std::string_view::npos &&
        line.find(" NCCL WARN ") == std::string_view::npos) {
      if (next == words.end()) continue;
      row.insert(row.end(), next, words.end());
      read(std::exchange(row, {}));
      continue;
    }
    bool whole = !row.empty();
    if (const auto type = type_in_row(words); type != words.end()) {
      read(std::exchange(row, {}));
      next = type - 2;
      whole = true;
    }
    for (; whole && next != words.end() && row.size() < kMaxCellsInRow; ++next) {
      const std::string_view cell = leading_cell(*next);
      if (!cell.empty()) row.push_back(cell);
      whole = cell == *next;
    }
  }
  read(row);
}

}  // namespace rankwise::cli

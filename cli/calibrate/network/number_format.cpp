// Implements NumberFormat. Each cell is read once with a decimal point and once with a decimal
// comma. A cell with only one reading shows how the table writes its numbers.

#include "calibrate/network/number_format.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <cmath>

#include "rankwise/errors.hpp"
#include "util/words.hpp"

namespace rankwise::cli {
namespace {

char other_mark(char mark) { return mark == '.' ? ',' : '.'; }

/// Reads `cell` as a number whose decimal mark is `decimal`. The other mark, a space or an
/// apostrophe may stand between its thousands.
std::optional<double> reading_with(char decimal, std::string_view cell) {
  const char thousands = other_mark(decimal);
  std::string text(cell.substr(cell.starts_with('+') ? 1 : 0));
  for (const std::string_view mark : {" ", "'", "\u00a0", "\u202f", "\u2019"})
    boost::replace_all(text, mark, std::string(1, thousands));
  std::size_t end = std::min(text.find(decimal), text.size());
  if (const std::size_t first = text.find(thousands); first != std::string::npos) {
    if (first == 0 || first > 3 || text.front() == '0') return std::nullopt;
    for (; end > first + 3 && text[end - 4] == thousands; end -= 4) text.erase(end - 4, 1);
    if (end != first || text.find(thousands) != std::string::npos) return std::nullopt;
  }
  std::ranges::replace(text, decimal, '.');
  return parse_number(text);
}

/// Returns the decimal marks with which the cell is a number. Where both are possible, a column of
/// whole numbers rules out the one that gives a fraction.
std::string_view possible_marks(std::string_view cell, bool whole) {
  const std::optional<double> point = reading_with('.', cell);
  const std::optional<double> comma = reading_with(',', cell);
  if (!point || !comma) return point ? "." : comma ? "," : "";
  if (whole && *point != std::floor(*point)) return ",";
  return whole && *comma != std::floor(*comma) ? "." : ".,";
}

}  // namespace

void NumberFormat::learn(std::string_view cell, bool whole) {
  const std::string_view marks = possible_marks(cell, whole);
  if (marks.size() != 1) return;
  for (const char c : cell) {
    if (c == marks.front()) decimal_marks_.insert(c);
    if (c == other_mark(marks.front())) thousands_marks_.insert(c);
  }
}

std::optional<double> NumberFormat::parse(std::string_view cell, bool whole) const {
  const std::string_view marks = possible_marks(cell, whole);
  if (marks.empty()) return std::nullopt;
  const std::size_t mark = cell.find_first_of(".,");
  const bool one_reading = marks.size() == 1 || mark == std::string_view::npos;
  return reading_with(one_reading ? marks.front() : decimal_mark_of(cell, cell[mark]), cell);
}

char NumberFormat::decimal_mark_of(std::string_view cell, char mark) const {
  const char other = other_mark(mark);
  const bool is_decimal = decimal_marks_.contains(mark) || thousands_marks_.contains(other);
  const bool is_thousands = thousands_marks_.contains(mark) || decimal_marks_.contains(other);
  if (is_decimal != is_thousands) return is_decimal ? mark : other;
  // Spreadsheets put semicolons between the cells where the comma is the decimal mark.
  if (!is_decimal && (mark == '.' || separator_ == ';')) return mark;
  throw UsageError(fmt::format(
      "{} may be {} or {}, and the table's other numbers do not tell which; save them with "
      "decimal points, and without marks between the thousands",
      cell, reading_with(mark, cell).value(), reading_with(other, cell).value()));
}

}  // namespace rankwise::cli

// Parses the numbers of a table as spreadsheets save them: with a decimal point or a decimal comma,
// and with or without marks between the thousands. Only table.cpp uses it.

#pragma once

#include <optional>
#include <set>
#include <string_view>

namespace rankwise::cli {

/// A number such as 12,345 has two readings. This class learns from the table's other numbers which
/// one is meant.
class NumberFormat {
 public:
  /// `separator` is the character between the table's cells.
  explicit NumberFormat(char separator) : separator_(separator) {}

  /// Takes note of one of the table's numbers. `whole` says that its column has no fractions.
  void learn(std::string_view cell, bool whole);

  /// Returns nothing if the cell is not a number. Throws a UsageError if it has two readings, and
  /// the numbers that were learned do not decide between them.
  std::optional<double> parse(std::string_view cell, bool whole) const;

 private:
  char decimal_mark_of(std::string_view cell, char mark) const;

  char separator_;
  std::set<char> decimal_marks_;
  std::set<char> thousands_marks_;
};

}  // namespace rankwise::cli

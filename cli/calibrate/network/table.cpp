// Reads tables of timings for read_measurements(), as `rankwise bench` prints them and as
// spreadsheets save them. Each heading shows which character separates the cells below it.

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string/replace.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <boost/tokenizer.hpp>
#include <cmath>
#include <span>

#include "calibrate/network/measurements.hpp"
#include "calibrate/network/number_format.hpp"
#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/text.hpp"
#include "rankwise/detail/util/units.hpp"
#include "rankwise/errors.hpp"
#include "util/words.hpp"

namespace rankwise::cli {
namespace {

using Cells = std::vector<std::string>;

/// Splits one line, and removes the blanks around each cell. The separator ' ' stands for any run
/// of blanks.
Cells cells_of(std::string_view line, char separator) {
  if (separator == ' ') {
    const std::vector<std::string_view> words = words_of(line);
    return {words.begin(), words.end()};
  }
  using Separator = boost::escaped_list_separator<char>;
  // CSV has no escape character.
  const Separator csv(/*e=*/"", /*c=*/std::string(1, separator), /*q=*/"\"");
  Cells cells;
  for (const std::string& cell : boost::tokenizer<Separator, std::string_view::iterator>(line, csv))
    cells.push_back(boost::trim_copy_if(cell, is_blank));
  return cells;
}

struct Heading {
  std::size_t line;  // An index into the file's lines.
  char separator;
  Cells names;  // As letters_and_digits_of() returns them.

  std::ptrdiff_t count(std::string_view name) const {
    return std::ranges::count(names, letters_and_digits_of(name));
  }
};

/// Returns the names of a heading's columns. A unit in brackets belongs to the name before it, even
/// where spaces separate the cells.
Cells names_of(std::string_view line, char separator) {
  Cells names;
  for (std::string cell : cells_of(line, separator)) {
    // These are the micro sign, the Greek letter, and the micro sign in Windows-1252.
    for (const char* micro : {"\u00b5", "\u03bc", "\xb5"}) boost::replace_all(cell, micro, "u");
    const bool is_unit = separator == ' ' && (cell.starts_with('(') || cell.starts_with('['));
    if (!is_unit || names.empty()) names.emplace_back();
    names.back() += letters_and_digits_of(cell);
  }
  return names;
}

std::optional<Heading> parse_heading(std::string_view line, std::size_t index) {
  // The search is a shortcut, so that most lines need not be split.
  if (std::ranges::none_of(std::array{"time", "Time", "TIME"}, [&](const char* word) {
        return line.find(word) != std::string_view::npos;
      }))
    return std::nullopt;
  for (const char separator : {',', ';', '\t', '|', ' '}) {
    Heading heading{index, separator, names_of(line, separator)};
    // A title may mention the column too, so a second column must be there.
    if (heading.count("time_us") > 0 &&
        heading.count("op") + heading.count("ranks") + heading.count("bytes") > 0)
      return heading;
  }
  return std::nullopt;
}

/// One line of a table, whose cells are looked up by the names in the heading.
class TableRow {
 public:
  TableRow(const Heading& heading, Cells cells) : heading_(heading), cells_(std::move(cells)) {
    // Either line may end with empty cells that the other lacks.
    const Cells& longer = cells_.size() > heading.names.size() ? cells_ : heading.names;
    const auto surplus = std::span(longer).subspan(std::min(cells_.size(), heading.names.size()));
    if (!std::ranges::all_of(surplus, &std::string::empty)) {
      throw UsageError(
          fmt::format("it has {} cells, and the heading {}", cells_.size(), heading.names.size()));
    }
  }

  void teach(NumberFormat& format) const {
    for (const std::string_view name : {"bytes", "time_us", "algbw_GBps", "busbw_GBps"}) {
      if (heading_.count(name) == 1) format.learn(cell(name), name == "bytes");
    }
  }

  Measurement measurement(const NumberFormat& format) const {
    const auto count = [&](std::string_view name, int most) {
      const double value = number(format, name, 1, most);
      if (value != std::floor(value)) refuse(name, "a whole number");
      return static_cast<int>(value);
    };
    const std::optional<CallKind> kind = parse_op(cell("op"));
    if (!kind) refuse("op", "a collective's name, or sendrecv");
    Measurement row{.kind = *kind,
                    .bytes = number(format, "bytes", 0, 0x1p60),
                    .seconds = number(format, "time_us", 0, 1e12) / 1e6};
    if (heading_.count("ranks_per_node") > 0)
      row.ranks_per_node = count("ranks_per_node", detail::kMaxWorldSize);
    const bool by_nodes =
        heading_.count("nodes") > 0 && row.ranks_per_node && heading_.count("ranks") == 0;
    row.ranks =
        by_nodes ? *row.ranks_per_node * count("nodes", detail::kMaxWorldSize / *row.ranks_per_node)
                 : count("ranks", detail::kMaxWorldSize);
    if (row.seconds < 1e-9 && row.ranks > 1) refuse("time_us", "at least 0.001");
    return row;
  }

 private:
  const std::string& cell(std::string_view name) const {
    if (const std::ptrdiff_t count = heading_.count(name); count != 1) {
      throw UsageError(
          fmt::format("the table has {} column {}", count == 0 ? "no" : "more than one", name));
    }
    return cells_[std::ranges::find(heading_.names, letters_and_digits_of(name)) -
                  heading_.names.begin()];
  }

  double number(const NumberFormat& format, std::string_view name, double least,
                double most) const {
    std::optional<double> value = format.parse(cell(name), name != "time_us");
    if (!value && name == "bytes") value = detail::parse_bytes(cell(name));
    if (!value || *value < least || *value > most)
      refuse(name, fmt::format("a number from {} to {}", least, most));
    return *value;
  }

  [[noreturn]] void refuse(std::string_view name, std::string_view expected) const {
    throw UsageError(fmt::format("{} is {}, but must be {}", name,
                                 detail::quote(cell(name).substr(0, 80)), expected));
  }

  const Heading& heading_;
  Cells cells_;
};

/// Returns whether a line between the rows is empty, a rule, a comment, or a title in one cell.
bool holds_no_timing(std::string_view line, char separator) {
  if (line.find_first_not_of(" \t,;|\"-=:") == std::string_view::npos || line.starts_with('#'))
    return true;
  Cells cells = cells_of(line, separator);
  std::erase(cells, "");
  // A row with other separators than its heading is one cell too, but it begins with an op.
  const std::string_view start = line.substr(0, line.find_first_of(",;|\t"));
  return cells.size() == 1 && !parse_op(start) && !parse_number(start);
}

/// Reads the rows from the heading up to the line `end`, and adds them to `rows`.
void read_rows(const std::vector<std::string_view>& lines, const Heading& heading, std::size_t end,
               std::vector<Measurement>& rows) {
  const auto for_each_row = [&](const auto& use) {
    for (std::size_t i = heading.line + 1; i < end; ++i) {
      try {
        if (!holds_no_timing(lines[i], heading.separator))
          use(TableRow(heading, cells_of(lines[i], heading.separator)));
      } catch (const UsageError& error) {
        throw UsageError(fmt::format("line {}: {}", i + 1, error.what()));
      }
    }
  };
  NumberFormat format(heading.separator);
  std::size_t count = rows.size();
  for_each_row([&](const TableRow& row) {
    require_few_timings(++count);
    row.teach(format);
  });
  for_each_row([&](const TableRow& row) { rows.push_back(row.measurement(format)); });
}

}  // namespace

// A new heading may come at any line, as when several runs were appended to one file.
std::optional<std::vector<Measurement>> read_table(const std::vector<std::string_view>& lines) {
  std::vector<Measurement> rows;
  std::optional<Heading> heading;
  for (std::size_t i = 0; i < lines.size(); ++i) {
    std::optional<Heading> next = parse_heading(lines[i], i);
    if (!next) continue;
    if (heading) read_rows(lines, *heading, i, rows);
    heading = std::move(next);
  }
  if (!heading) return std::nullopt;
  read_rows(lines, *heading, lines.size(), rows);
  return rows;
}

}  // namespace rankwise::cli

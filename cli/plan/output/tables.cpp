// Implements the tables and the CSV of output.hpp. Programs read the CSV's columns by name, so
// those names stay.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>

#include "plan/output/output.hpp"
#include "util/text.hpp"

namespace rankwise::plan {
namespace {

using Row = std::vector<std::string>;

Row summary_header() {
  return {"dp",          "tp",        "pp",     "vpp", "cp",         "ep",  "zero",
          "micro_batch", "recompute", "step_s", "mfu", "memory_GiB", "fits"};
}

Row layout_cells(const Layout& layout) {
  Row row;
  for (const int value : {layout.dp, layout.tp, layout.pp, layout.vpp, layout.cp, layout.ep,
                          layout.zero, layout.micro_batch})
    row.push_back(std::to_string(value));
  row.emplace_back(to_string(layout.recompute));
  return row;
}

/// Formats a header and a row for each layout, and numbers those rows.
template <class Cells>
std::string numbered_table(Row header, std::span<const Prediction> predictions, Cells cells_of) {
  header.insert(header.begin(), "#");
  std::vector<Row> rows{header};
  for (const Prediction& prediction : predictions) {
    Row row = cells_of(prediction);
    row.insert(row.begin(), std::to_string(rows.size()));
    rows.push_back(std::move(row));
  }
  return cli::table_text(rows, std::string(header.size(), '>'));
}

std::string summary_table(std::span<const Prediction> predictions) {
  return numbered_table(summary_header(), predictions, [](const Prediction& one) {
    Row row = layout_cells(one.layout);
    row.insert(row.end(),
               {fmt::format("{:.{}f}", one.time.seconds, one.time.seconds < 1 ? 4 : 2),
                fmt::format("{:.1f}%", 100 * one.mfu),
                fmt::format("{:.1f}", one.memory.allocated() / kGiB), one.fits ? "yes" : "no"});
    return row;
  });
}

std::string time_table(std::span<const Prediction> predictions) {
  const auto percent = [](const Prediction& one, int activity) {
    return 100 * one.time.parts[activity] / one.time.seconds;
  };
  Row header;
  std::vector<int> shown;
  for (int activity = 0; activity < kActivities; ++activity) {
    if (std::ranges::none_of(predictions,
                             [&](const Prediction& one) { return percent(one, activity) >= 0.05; }))
      continue;
    shown.push_back(activity);
    header.emplace_back(kActivityNames[activity]);
  }
  return numbered_table(header, predictions, [&](const Prediction& one) {
    Row row;
    for (const int activity : shown) row.push_back(fmt::format("{:.1f}", percent(one, activity)));
    return row;
  });
}

std::string memory_table(std::span<const Prediction> predictions) {
  Row header(kMemoryPartNames.begin(), kMemoryPartNames.end());
  header.insert(header.end(), {"overhead", "needed", "stage"});
  return numbered_table(header, predictions, [](const Prediction& one) {
    const Memory& memory = one.memory;
    Row row;
    const auto add = [&](double bytes) { row.push_back(fmt::format("{:.1f}", bytes / kGiB)); };
    std::ranges::for_each(memory.parts, add);
    add(memory.overhead());
    add(memory.needed());
    row.push_back(std::to_string(memory.stage));
    return row;
  });
}

}  // namespace

std::string tables_text(std::span<const Prediction> predictions) {
  return fmt::format(
      "{}\nWhere the time goes, in percent of the step:\n{}"
      "\nWhere the largest rank's memory goes, in GiB:\n{}",
      summary_table(predictions), time_table(predictions), memory_table(predictions));
}

std::string csv_text(std::span<const Prediction> predictions) {
  std::string text =
      fmt::format("{},reserved_GiB,{}_s,{}_GiB\n", fmt::join(summary_header(), ","),
                  fmt::join(kActivityNames, "_s,"), fmt::join(kMemoryPartNames, "_GiB,"));
  const auto out = std::back_inserter(text);
  for (const Prediction& one : predictions) {
    fmt::format_to(out, "{},{:.6g},{:.4f},{:.3f},{},{:.3f},{:.6g}",
                   fmt::join(layout_cells(one.layout), ","), one.time.seconds, one.mfu,
                   one.memory.allocated() / kGiB, one.fits ? "yes" : "no",
                   one.memory.reserved() / kGiB, fmt::join(one.time.parts, ","));
    for (const double bytes : one.memory.parts) fmt::format_to(out, ",{:.3f}", bytes / kGiB);
    text += '\n';
  }
  return text;
}

}  // namespace rankwise::plan

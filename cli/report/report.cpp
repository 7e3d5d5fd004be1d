// Implements report.hpp: it reads the trace, draws the picture, and prints the summary.

#include "report/report.hpp"

#include "report/summary.hpp"
#include "util/files.hpp"

namespace rankwise::cli {

void run_report(const Report& report) {
  require_no_overwrite(report.svg, {report.trace});
  const Timeline timeline = read_timeline(report.trace);
  const Summary summary = summarize(timeline);
  if (!report.svg.empty()) {
    const auto straggler =
        summary.straggler ? std::optional(summary.straggler->rank) : std::nullopt;
    write_file(report.svg, timeline_svg(timeline, straggler));
  }
  print(report.json ? summary_json(summary) : summary_text(summary));
}

}  // namespace rankwise::cli

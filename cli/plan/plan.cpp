// Implements plan.hpp: it reads the inputs, runs the search, and writes the outputs.

#include "plan/plan.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>

#include "plan/output/output.hpp"
#include "rankwise/errors.hpp"
#include "util/files.hpp"
#include "util/text.hpp"

namespace rankwise::plan {
namespace {

constexpr std::size_t kShownLayouts = 10;
constexpr std::size_t kListedLayouts = 500;  // In CSV or JSON.

/// Shows on a terminal how much of a search is done, and erases that line in the end.
class ProgressLine {
 public:
  ProgressLine() = default;
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() {
    if (shown_ >= 0) std::fputs("\r                \r", stderr);
  }

  void show(double fraction) {
    const int percent = static_cast<int>(100 * fraction);
    if (!is_terminal_ || percent == shown_) return;
    shown_ = percent;
    std::fprintf(stderr, "\rSearching: %d%%", percent);
  }

 private:
  bool is_terminal_ = isatty(STDERR_FILENO) != 0;
  int shown_ = -1;
};

Training training_of(const cli::Plan& arguments) {
  Training training{.model = load_model(arguments.model),
                    .cluster = Cluster::named(arguments.cluster),
                    .gpus = arguments.gpus,
                    .seq = arguments.seq,
                    .batch = arguments.batch,
                    .sequence_parallel = arguments.sequence_parallel == "on",
                    .flash_attention = arguments.attention == "flash",
                    .overlap = arguments.overlap == "on",
                    .plain_modules = arguments.modules == "plain"};
  const Cluster& cluster = training.cluster;
  if (cluster.nodes && std::int64_t{*cluster.nodes} * cluster.ranks_per_node < training.gpus) {
    throw UsageError(fmt::format("--gpus is {}, but the cluster has room for only {}",
                                 training.gpus, *cluster.nodes * cluster.ranks_per_node));
  }
  return training;
}

Constraints constraints_of(const cli::Plan& arguments) {
  Constraints fixed = arguments.fixed;
  for (const Recompute recompute : {Recompute::None, Recompute::Selective, Recompute::Full}) {
    if (arguments.recompute == to_string(recompute)) fixed.recompute = recompute;
  }
  return fixed;
}

std::string title_of(const cli::Plan& arguments, const Training& training) {
  const double parameters = count_parameters(training.model);
  return cli::printable(fmt::format(
      "{}: {} parameters, {} x {} tokens a step, on {} x {} of {:.0f} GiB", arguments.model,
      parameters < 1e9 ? fmt::format("{:.1f}M", parameters / 1e6)
                       : fmt::format("{:.2f}B", parameters / 1e9),
      training.batch, training.seq, training.gpus, arguments.cluster,
      static_cast<double>(training.cluster.gpu.memory) / kGiB));
}

std::string misfit_text(const Training& training, const SearchResult& result) {
  return fmt::format(
      "{} {:.1f} GiB with the overhead of the allocator and of CUDA, and a GPU has {:.1f} GiB",
      result.possible == 1 ? "the layout does not fit: it needs"
                           : "no layout fits: the smallest needs",
      result.least_needed / kGiB, static_cast<double>(training.cluster.gpu.memory) / kGiB);
}

}  // namespace
}  // namespace rankwise::plan

void rankwise::cli::run_plan(const Plan& arguments) {
  using namespace plan;
  const Training training = training_of(arguments);
  const std::string config = model_file(arguments.model);
  require_no_overwrite(arguments.svg, {config, arguments.cluster});
  require_no_overwrite(arguments.trace, {config, arguments.cluster, arguments.svg});

  const SearchResult result = [&] {
    ProgressLine line;
    return search(training, constraints_of(arguments),
                  arguments.csv || arguments.json ? kListedLayouts : kShownLayouts,
                  [&](double fraction) { line.show(fraction); });
  }();
  const auto shown = std::span(result.best).first(std::min(kShownLayouts, result.best.size()));
  const std::string title = title_of(arguments, training);
  if (!arguments.trace.empty())
    write_file(arguments.trace, trace_json(training, shown.front().layout));
  if (!arguments.svg.empty())
    write_file(arguments.svg, picture_svg(title, training.cluster, shown));

  if (arguments.json) {
    print(result_json(arguments.model, arguments.cluster, training, result));
  } else if (arguments.csv) {
    print(csv_text(result.best));
  } else {
    const std::string count = result.possible > 1 ? fmt::format("{} of {} layouts fit.\n",
                                                                result.fitting, result.possible)
                                                  : "";
    print(fmt::format("{}\n{}\n{}", title, count, tables_text(shown)));
  }
  if (result.fitting == 0) print_note("warning: " + misfit_text(training, result));
}

// Implements trace_json() of output.hpp. Each stage is a process, with a row for its passes, one
// for its kernels, and one for each stream of calls. No text in it comes from the user.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>

#include "plan/output/output.hpp"
#include "rankwise/errors.hpp"

namespace rankwise::plan {
namespace {

constexpr std::int64_t kMaxTracedPasses = 1 << 19;
constexpr std::size_t kMaxTracedOperators = 1 << 20;  // Of one micro-batch.

constexpr int kPassRow = 0;
constexpr int kKernelRow = 1;
/// The calls of an activity are on the row with that activity's number.
static_assert(kTensor > kKernelRow);

std::string row_name(int row) {
  if (row == kPassRow) return "passes";
  if (row == kKernelRow) return "kernels";
  return fmt::format("{} calls", row == kGradientReduce ? "dp" : kActivityNames[row]);
}

class StageWriter {
 public:
  StageWriter(std::string& json, int stage) : out_(json), process_(100 * (stage + 1)) {}

  void name_process(std::string_view name) {
    fmt::format_to(out_, R"({{"ph":"M","name":"process_name","pid":{},"args":{{"name":"{}"}}}})",
                   process_, name);
  }

  /// Perfetto drops slices of a row that overlap, so each is moved behind the one before it.
  void slice(int row, std::string_view category, std::string_view name, double begin, double end) {
    const auto [found, is_new] = row_ends_.try_emplace(row, 0);
    const int thread = process_ + 1 + row;
    if (is_new) {
      fmt::format_to(
          out_,
          ",\n"
          R"({{"ph":"M","name":"thread_name","pid":{},"tid":{},"args":{{"name":"{}"}}}})",
          process_, thread, row_name(row));
    }
    const double start = std::max(nanoseconds(begin), found->second);
    const double duration = std::max(nanoseconds(end) - nanoseconds(begin), 1.0);
    found->second = start + duration;
    fmt::format_to(
        out_,
        ",\n"
        R"({{"ph":"X","cat":"{}","name":"{}","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f}}})",
        category, name, process_, thread, start / 1e3, duration / 1e3);
  }

  void activations(double time, double bytes) {
    fmt::format_to(
        out_,
        ",\n"
        R"({{"ph":"C","name":"activations","pid":{},"ts":{:.3f},"args":{{"bytes":{:.0f}}}}})",
        process_, time * 1e6, std::max(bytes, 0.0));
  }

 private:
  static double nanoseconds(double seconds) { return std::round(seconds * 1e9); }

  std::back_insert_iterator<std::string> out_;
  int process_;
  std::map<int, double> row_ends_;
};

}  // namespace

std::string trace_json(const Training& training, const Layout& layout) {
  const std::int64_t passes =
      std::int64_t{2} * layout.chunks() * micro_batches_of(training, layout);
  if (passes > kMaxTracedPasses) {
    throw UsageError(fmt::format("the step has {} passes, which is over a trace's limit of {}",
                                 passes, kMaxTracedPasses));
  }
  Timers timers(training);
  const Blocks blocks(training, layout, timers);
  if (const std::size_t operators = blocks.operators_of_layers(training.model);
      operators > kMaxTracedOperators) {
    throw UsageError(
        fmt::format("a micro-batch has {} operators, which is over a trace's limit of {}",
                    operators, kMaxTracedOperators));
  }
  Recording recording;
  replay_step(training, layout, blocks, timers, &recording);

  std::string json = "{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n";
  for (int stage = 0; stage < layout.pp; ++stage) {
    if (stage > 0) json += ",\n";
    StageWriter writer(json, stage);
    writer.name_process(fmt::format("stage {} (rank {})", stage, stage * layout.ranks_per_stage()));
    double saved = 0;
    for (const auto& [pass, begin, end] : recording.stages[stage].passes) {
      const std::string chunk = layout.vpp > 1 ? fmt::format(", chunk {}", pass.chunk) : "";
      writer.slice(
          kPassRow, "pass",
          fmt::format("{} {}{}", pass.backward ? "backward" : "forward", pass.micro_batch, chunk),
          begin, end);
      const double bytes =
          Chunk(training.model, layout, pass.chunk).sum(blocks, [](const Block& block) {
            return block.saved;
          });
      writer.activations(end, saved += pass.backward ? -bytes : bytes);
    }
    for (const auto& [op, begin, end] : recording.stages[stage].operators) {
      writer.slice(op.kind == Operator::Kind::Kernel ? kKernelRow : stream_of(op.activity),
                   kActivityNames[op.activity], op.name, begin, end);
    }
  }
  return json + "\n]}\n";
}

}  // namespace rankwise::plan

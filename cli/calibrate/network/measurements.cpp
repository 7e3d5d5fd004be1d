// Reads a file of timings with the reader of its format. A file is a table if some line of it is a
// heading with a time_us column. Any other file is taken for a log of nccl-tests.

#include "calibrate/network/measurements.hpp"

#include <fmt/format.h>

#include "rankwise/detail/operation/signature.hpp"
#include "rankwise/errors.hpp"
#include "util/files.hpp"
#include "util/words.hpp"

namespace rankwise::cli {
namespace {

constexpr std::size_t kMaxFileBytes = std::size_t{256} << 20;

}  // namespace

std::string_view op_name(CallKind kind) {
  return kind == CallKind::Send ? "sendrecv" : detail::name_of(kind);
}

std::optional<CallKind> parse_op(std::string_view name) {
  const std::string letters = letters_and_digits_of(name);
  for (const auto& [kind, unused] : detail::kCallKinds) {
    if (kind == CallKind::Recv || kind == CallKind::Allocate || detail::is_one_sided(kind))
      continue;
    if (letters == letters_and_digits_of(op_name(kind))) return kind;
  }
  return std::nullopt;
}

void require_few_timings(std::size_t count) {
  if (count > kMaxTimings)
    throw UsageError(fmt::format("the timings are over the limit of {}", kMaxTimings));
}

std::vector<Measurement> read_measurements(const std::string& file, std::optional<CallKind> op,
                                           const std::function<void(const std::string&)>& warn) {
  const std::string text = read_file(file, kMaxFileBytes);
  try {
    const std::vector<std::string_view> lines = lines_of(text);
    std::set<std::string> warnings;
    std::optional<std::vector<Measurement>> table = read_table(lines);
    std::vector<Measurement> rows = table ? std::move(*table) : read_nccl_log(lines, op, warnings);
    for (const std::string& warning : warnings) warn(warning);
    if (rows.empty()) {
      throw UsageError(
          "it holds no timings; give nccl-tests' output, or a table like that of `rankwise bench`, "
          "whose heading has op, ranks, bytes and time_us, which is the time in microseconds; a "
          "trace of PyTorch's profiler must be a file that begins with {");
    }
    std::erase_if(rows, [](const Measurement& row) { return row.ranks == 1; });
    if (rows.empty()) throw UsageError("its runs have one rank, which says nothing about any link");
    return rows;
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("{}: {}", file, error.what()));
  }
}

}  // namespace rankwise::cli

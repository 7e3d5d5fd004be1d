// Implements calibrate_gpu.hpp. It reads the files, chooses the GPU to start from, runs the fit,
// and words the summary.

#include "calibrate/gpu/calibrate_gpu.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <fstream>

#include "calibrate/gpu/gpu_fit.hpp"
#include "calibrate/least_squares.hpp"
#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/errors.hpp"
#include "util/files.hpp"
#include "util/text.hpp"

namespace rankwise::cli {
namespace {

constexpr std::size_t kMaxGpuFileBytes = std::size_t{1} << 30;

bool begins_as_json(const std::string& file) {
  // What is read from a pipe is gone, and the reader of logs will name a file that is missing.
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(file, ignored)) return false;
  std::string head(256, ' ');
  std::ifstream(file, std::ios::binary).read(head.data(), std::ssize(head));
  if (head.starts_with("\x1f\x8b"))
    throw UsageError(fmt::format("{}: it is compressed; unpack it first, with gunzip", file));
  // These are blanks, and the bytes of a byte-order mark or of UTF-16.
  using namespace std::string_view_literals;
  const std::size_t first = head.find_first_not_of(" \t\r\n\xef\xbb\xbf\xff\xfe\0"sv);
  return first != std::string::npos && head[first] == '{';
}

GpuMeasurements read_gpu_file(const std::string& file) {
  const std::string text = read_file(file, kMaxGpuFileBytes);
  if (text.find("\"busbw_GBps\"") != std::string::npos)
    throw UsageError(file + ": it is from `rankwise bench --json`; give the output of --csv");
  try {
    return text.find("\"traceEvents\"") != std::string::npos ? read_profiler_trace(text)
                                                             : read_operator_table(text);
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("{}: {}", file, error.what()));
  }
}

GpuMeasurements read_gpu_files(const std::vector<std::string>& files) {
  GpuMeasurements all;
  std::map<std::string, double> counts;
  for (const std::string& file : files) {
    const GpuMeasurements one = read_gpu_file(file);
    if (one.device && all.device && one.device->name != all.device->name) {
      throw UsageError(fmt::format("{}: its GPU is {}, but that of an earlier file is {}", file,
                                   detail::quote(one.device->name),
                                   detail::quote(all.device->name)));
    }
    if (one.device) all.device = one.device;
    all.timings.insert(all.timings.end(), one.timings.begin(), one.timings.end());
    if (all.timings.size() > kMaxOperatorTimings) {
      throw UsageError(
          fmt::format("the distinct operators are over the limit of {}", kMaxOperatorTimings));
    }
    all.host = {all.host.seconds + one.host.seconds, all.host.operators + one.host.operators,
                all.host.views + one.host.views};
    for (const auto& [name, value] : one.constants)
      all.constants[name] += (value - all.constants[name]) / ++counts[name];
    for (const std::string& note : one.notes)
      all.notes.push_back(fmt::format("{}: {}", file, note));
  }
  return all;
}

bool describes(const Cluster::Gpu& gpu, const DeviceProperties& device) {
  const double ratio = static_cast<double>(device.memory) / static_cast<double>(gpu.memory);
  return gpu.multiprocessors == device.multiprocessors && std::abs(ratio - 1) < 0.1;
}

/// Returns the preset that has this GPU. Boards for PCIe have other peaks than the presets' do.
std::optional<std::string> preset_with(const DeviceProperties& device) {
  const auto has = [&](const char* part) { return device.name.find(part) != std::string::npos; };
  if (has("PCI") || has("NVL")) return std::nullopt;
  for (const auto& [part, preset] :
       {std::pair("GH200", "gh200"), std::pair(" H100", "h100"), std::pair(" H200", "h200"),
        std::pair(" B200", "b200"), std::pair("A100", "a100"), std::pair("A100", "a100-40")}) {
    if (has(part) && describes(Cluster::preset(preset).gpu, device)) return preset;
  }
  return std::nullopt;
}

/// Returns the cluster to start from, with the traced GPU in it, and adds that to the summary.
Cluster start_of_gpu_fit(const Calibration& calibration, const GpuMeasurements& measured,
                         std::string& summary) {
  const std::optional<std::string> preset =
      measured.device ? preset_with(*measured.device) : std::nullopt;
  const std::string like = !calibration.like.empty()
                               ? calibration.like
                               : preset.value_or(std::string(detail::kDefaultCluster));
  Cluster cluster = Cluster::named(like);
  if (cluster.algorithms == Cluster::Algorithms::Ideal) {
    throw UsageError(fmt::format(
        R"({}: with "algorithms": "ideal", its GPU always reaches its peaks; start from another)",
        like));
  }
  summary += fmt::format("Started from {}", like);
  if (measured.device) {
    const DeviceProperties& device = *measured.device;
    if (device.memory < 1024 || device.memory > std::int64_t{1} << 53 ||
        device.multiprocessors < 1 || device.multiprocessors > detail::kMaxWorldSize)
      throw UsageError("the trace's deviceProperties lack a valid totalGlobalMem or numSms");
    const bool is_given = calibration.keep_bandwidths ||
                          (!calibration.like.empty() && describes(cluster.gpu, device));
    if (!is_given && preset) cluster.gpu = Cluster::preset(*preset).gpu;
    cluster.gpu.memory = device.memory >> 20 > 0 ? device.memory >> 20 << 20 : device.memory;
    cluster.gpu.multiprocessors = device.multiprocessors;
    summary += fmt::format(", for the GPU {}", detail::quote(device.name));
    if (!is_given && !preset) {
      if (!fit_gpu_peaks(cluster, measured.timings)) {
        throw UsageError(fmt::format(
            "no preset has the GPU {}, and no operator takes the {:.0f} us that show its bandwidth "
            "and flops; record larger tensors, or give them with --like and --keep-bandwidths",
            detail::quote(device.name), kShortestForRates * 1e6));
      }
      summary += ". No preset has it, so its bandwidth and flops are estimates from the timings";
    }
  }
  summary += ".\n";
  return cluster;
}

/// Scales the host's two costs alike, because a trace cannot tell whose time lies between two
/// operators.
void add_host_constants(const Cluster& cluster, GpuMeasurements& measured) {
  const detail::GpuTuning tuning = detail::gpu_tuning_of(cluster);
  const HostTiming& host = measured.host;
  const double expected = host.operators * tuning.host_operator + host.views * tuning.host_view;
  if (host.operators == 0 || expected == 0) return;
  const double scale = host.seconds * 1e6 / expected;
  measured.constants["host_operator"] = std::min(scale * tuning.host_operator, 1e6);
  measured.constants["host_view"] = std::min(scale * tuning.host_view, 1e6);
  measured.constants["host_backward"] = 0;  // The times between the operators include it.
}

std::string gpu_errors_text(const Cluster& start, const Cluster& fitted,
                            const std::vector<OperatorTiming>& timings) {
  struct Sums {
    std::size_t count = 0;
    double weight = 0;
    double before = 0;
    double after = 0;
    double bias = 0;
  };
  const std::vector<double> before = predict_operators(start, timings);
  const std::vector<double> after = predict_operators(fitted, timings);
  std::map<std::string, Sums> groups;
  for (std::size_t i = 0; i < timings.size(); ++i) {
    const OperatorTiming& timing = timings[i];
    const bool is_left_out = timing.weight == 0;
    const double weight = is_left_out ? 1 : timing.weight;
    Sums& sums = groups[printable(timing.group) + (is_left_out ? " (left out)" : "")];
    ++sums.count;
    sums.weight += weight;
    sums.before += weight * std::abs(before[i] / timing.seconds - 1);
    sums.after += weight * std::abs(after[i] / timing.seconds - 1);
    sums.bias += weight * (after[i] / timing.seconds - 1);
  }
  std::vector<std::vector<std::string>> table{{"", "timings", "error before", "after", "bias"}};
  for (const auto& [group, sums] : groups) {
    const double percent = 100 / sums.weight;
    table.push_back({group, std::to_string(sums.count),
                     fmt::format("{:.1f}%", sums.before * percent),
                     fmt::format("{:.1f}%", sums.after * percent),
                     fmt::format("{:+.1f}%", sums.bias * percent)});
  }
  return table_text(table, "<>>>>");
}

void require_gpu_options(const Calibration& calibration) {
  for (const auto& [is_given, option] :
       {std::pair(!calibration.op.empty(), "--op"), std::pair(calibration.leave_out, "--leave-out"),
        std::pair(!calibration.svg.empty(), "--svg")}) {
    if (is_given)
      throw UsageError(fmt::format("{} is for timings of a network, and not of a GPU", option));
  }
  const std::span parameters = detail::gpu_tuning_parameters();
  for (const std::string& name : calibration.keep) {
    if (std::ranges::count(parameters, name, &detail::GpuTuningParameter::name) == 0)
      throw UsageError(
          fmt::format("--keep names {}, which is no key of \"gpu.tuning\"", detail::quote(name)));
  }
}

}  // namespace

bool measures_a_gpu(const std::vector<std::string>& files) {
  const auto count = std::ranges::count_if(files, begins_as_json);
  if (count == 0 || count == std::ssize(files)) return count > 0;
  const std::string& other = *std::ranges::find_if_not(files, begins_as_json);
  read_file(other, kMaxGpuFileBytes);  // A file that is missing gets its own error.
  throw UsageError(fmt::format(
      "{}: it is no trace, as other files are; calibrate the network and the GPU in two runs, and "
      "give the first one's result to the second as --like",
      other));
}

CalibratedCluster calibrate_gpu(const Calibration& calibration) {
  require_gpu_options(calibration);
  GpuMeasurements measured = read_gpu_files(calibration.files);
  std::string summary;
  for (const std::string& note : measured.notes) summary += note + "\n";
  const Cluster start = start_of_gpu_fit(calibration, measured, summary);
  add_host_constants(start, measured);

  Cluster fitted = start;
  fitted.ranks_per_node = calibration.ranks_per_node.value_or(fitted.ranks_per_node);
  std::set<std::string> settled(calibration.keep.begin(), calibration.keep.end());
  for (const auto& [name, value] : measured.constants) {
    if (settled.insert(name).second) fitted.gpu.tuning[name] = three_digits(value);
  }
  const GpuTuningFit fit = fit_gpu_tuning(fitted, measured.timings, settled);
  settled.insert(fit.fitted.begin(), fit.fitted.end());
  settled.insert(fit.too_short.begin(), fit.too_short.end());
  fitted.about = fmt::format("{}{}Its GPU is fitted to {} timings.", start.about,
                             start.about.empty() ? "" : " ", measured.timings.size());
  if (calibration.like.empty()) {
    fitted.about = fmt::format("Its GPU is fitted to {} timings. Its network is a preset's.",
                               measured.timings.size());
  }

  summary += gpu_errors_text(start, fitted, measured.timings);
  if (!fit.too_short.empty()) {
    summary += fmt::format(
        "Unchanged, because only operators below {:.0f} us depend on them: {}. To fit these rates, "
        "record larger tensors.\n",
        kShortestForRates * 1e6, fmt::join(fit.too_short, ", "));
  }
  std::vector<std::string_view> unseen;
  for (const detail::GpuTuningParameter& parameter : detail::gpu_tuning_parameters()) {
    if (!settled.contains(std::string(parameter.name))) unseen.push_back(parameter.name);
  }
  if (!unseen.empty())
    summary += fmt::format("Without evidence, and so unchanged: {}.\n", fmt::join(unseen, ", "));
  return {fitted, summary};
}

}  // namespace rankwise::cli

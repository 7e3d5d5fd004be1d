// The entry point of the `rankwise` command. It parses the command line, runs the subcommand, and
// turns any exception into a message and exit status 1. It is the only file of the tool that
// includes CLI11.

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>

#include "bench/bench.hpp"
#include "calibrate/calibrate.hpp"
#include "export/export.hpp"
#include "plan/model.hpp"
#include "plan/plan.hpp"
#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/config/launcher.hpp"
#include "rankwise/detail/util/units.hpp"
#include "report/report.hpp"
#include "run/job.hpp"
#include "simulate/simulate.hpp"
#include "util/files.hpp"

namespace {

/// Fills in the defaults for `rankwise check`. A config with a mesh and no world size is meant to
/// get its size from a launcher, so its mesh is not checked against the default of one rank.
rankwise::Config resolved_for_check(const rankwise::Config& config) {
  rankwise::Config unmeshed = config;
  unmeshed.mesh.clear();
  rankwise::Config resolved = rankwise::detail::resolve(unmeshed);
  if (config.mesh.empty() || config.world_size || resolved.world_size != 1)
    return rankwise::detail::resolve(config);
  resolved.world_size.reset();
  resolved.mesh = config.mesh;
  return resolved;
}

/// Accepts a whole number from `least` to `most`. The number is always read as decimal, whereas
/// CLI11 would read 010 as 8.
CLI::Validator count_from(int least, int most = rankwise::detail::kMaxWorldSize) {
  const auto check = [least, most](std::string& text) -> std::string {
    const std::int64_t count = rankwise::detail::parse_integer(text).value_or(-1);
    if (count < least || count > most)
      return fmt::format("{} is no whole number from {} to {}", text, least, most);
    text = std::to_string(count);
    return "";
  };
  return {check, ""};
}

/// Adds -n, with the names that mpirun and torchrun have for it.
void add_ranks(CLI::App& command, std::optional<int>& ranks) {
  command
      .add_option("-n,--np,--nproc-per-node,--nproc_per_node", ranks,
                  "Number of ranks (default: the config's world_size, or 1)")
      ->transform(count_from(1));
}

/// Accepts the options with which torchrun is told to do what `rankwise run` always does.
void add_torchrun_options(CLI::App& run) {
  const auto one_host = [](const std::string& count) {
    return count == "1" || count == "1:1"
               ? ""
               : "`rankwise run` starts ranks on this host only; for several hosts, use srun, "
                 "mpirun or torchrun";
  };
  run.add_flag("--standalone,--no-python,--no_python")
      ->description("No effect; accepted as by torchrun");
  run.add_option("--nnodes", "Must be 1; accepted as by torchrun")->type_name("1")->check(one_host);
}

/// Removes the user's program and its arguments from those of `rankwise run`, and returns them.
/// They begin after "--", or else at the first word that is neither an option nor its value. CLI11
/// does not get to see them, because it would rewrite those that look like lists.
std::vector<std::string> take_program(const CLI::App& run, std::vector<std::string>& arguments) {
  auto next = arguments.begin() + 1;
  while (next != arguments.end() && next->starts_with('-') && *next != "--") {
    const CLI::Option* option = run.get_option_no_throw(*next == "-np" ? "-n" : *next);
    const bool has_value = option != nullptr && option->get_items_expected_min() > 0;
    if (++next != arguments.end() && has_value && *next != "--") ++next;
  }
  std::vector<std::string> program(next + (next != arguments.end() && *next == "--" ? 1 : 0),
                                   arguments.end());
  arguments.erase(next, arguments.end());
  return program;
}

void add_config(CLI::App& command, std::string& file) {
  // An empty name is refused, so that an unset shell variable cannot start the default world.
  const auto named = [](const std::string& name) { return name.empty() ? "it is empty" : ""; };
  command.add_option("--config", file, "The world's JSON file")
      ->type_name("FILE")
      ->envname("RANKWISE_CONFIG")
      ->check(named);
}

CLI::Option* add_json(CLI::App& command, bool& json) {
  return command.add_flag("--json", json, "Print one JSON document");
}

void add_csv_or_json(CLI::App& command, bool& csv, bool& json) {
  CLI::Option* option = command.add_flag("--csv", csv, "Print comma-separated values");
  add_json(command, json)->excludes(option);
}

CLI::App* add_calibrate(CLI::App& app, rankwise::cli::Calibration& options) {
  CLI::App* command = app.add_subcommand("calibrate", "Fit a cluster file to measurements");
  command
      ->add_option("FILES", options.files,
                   "nccl-tests' output, that of bench --csv, or traces of PyTorch's profiler")
      ->required();
  command->add_option("-o,--output", options.output, "The cluster file (default: standard output)");
  command->add_option("--like", options.like,
                      "The preset or file to start from (default: the nearest preset)");
  command
      ->add_option("--ranks-per-node", options.ranks_per_node,
                   "The ranks on a node, for tables that do not say")
      ->transform(count_from(1));
  command->add_option("--op", options.op, "The call, for logs that do not tell");
  command->add_flag("--keep-bandwidths", options.keep_bandwidths,
                    "Fit only the latencies and the software's constants");
  command->add_option("--keep", options.keep, "Constants of the GPU not to fit, as gap,launch")
      ->delimiter(',')
      ->allow_extra_args(false);
  command->add_flag("--leave-out", options.leave_out, "Judge each sweep by a fit without it");
  command->add_option("--svg", options.svg, "Plot measured and predicted times to this file");
  return command;
}

CLI::App* add_plan(CLI::App& app, rankwise::cli::Plan& plan) {
  CLI::App* command =
      app.add_subcommand("plan", "Predict a transformer's step time and memory, for each layout");
  command->footer("The parts of the layout that are not given are searched.");
  const auto count = [&](const char* name, auto& value, const char* help) {
    return command->add_option(name, value, help)->transform(count_from(1));
  };
  const auto choice = [&](const char* name, std::string& value, const char* help,
                          const std::vector<std::string>& choices) {
    command->add_option(name, value, help)
        ->transform(CLI::IsMember(choices, CLI::ignore_case))
        ->capture_default_str();
  };
  command
      ->add_option("--model", plan.model,
                   "Hugging Face's config.json, or one of " + rankwise::plan::model_presets())
      ->required();
  command->add_option("--cluster", plan.cluster, "A preset, such as h100, or a cluster file")
      ->required();
  count("--gpus", plan.gpus, "The number of GPUs")->required();
  command->add_option("--seq", plan.seq, "The tokens in a sequence")
      ->transform(count_from(1, 1 << 24))
      ->required();
  count("--batch", plan.batch, "The sequences in a step, over all GPUs")->required();
  count("--micro-batch", plan.fixed.micro_batch, "The sequences in one pass");
  count("--tp", plan.fixed.tp, "The size of tensor parallelism");
  count("--pp", plan.fixed.pp, "The number of pipeline stages");
  count("--vpp", plan.fixed.vpp, "The chunks of layers on each stage, which are interleaved");
  count("--cp", plan.fixed.cp, "The size of context parallelism");
  count("--ep", plan.fixed.ep, "The size of expert parallelism");
  command
      ->add_option("--zero", plan.fixed.zero,
                   "Shard nothing (0), the optimizer (1), gradients too (2), or weights too (3)")
      ->transform(count_from(0, 3));
  choice("--recompute", plan.recompute, "What runs again in the backward pass",
         {"none", "selective", "full"});
  choice("--sequence-parallel", plan.sequence_parallel,
         "Whether tensor parallelism also splits the norms' tokens", {"on", "off"});
  choice("--attention", plan.attention, "A fused kernel, or products and a softmax",
         {"flash", "plain"});
  choice("--overlap", plan.overlap, "Whether communication runs beside compute", {"on", "off"});
  choice("--modules", plan.modules, "A framework's fused kernels, or PyTorch's operators",
         {"fused", "plain"});
  add_csv_or_json(*command, plan.csv, plan.json);
  command->add_option("--trace", plan.trace, "Write the first layout's step, for Perfetto")
      ->type_name("FILE");
  command->add_option("--svg", plan.svg, "Draw the layouts' time and memory")->type_name("FILE");
  return command;
}

int dispatch(int argc, char** argv) {
  CLI::App app("Starts, checks, times and explains Rankwise worlds.", "rankwise");
  app.set_version_flag("--version", RANKWISE_VERSION);
  app.require_subcommand(1);
  app.failure_message([](const CLI::App* parsed, const CLI::Error& error) {
    return parsed->get_subcommands().empty() ? fmt::format("{}\n\n{}", error.what(), parsed->help())
                                             : CLI::FailureMessage::simple(parsed, error);
  });

  rankwise::cli::Job job;
  CLI::App* run = app.add_subcommand("run", "Start a program's ranks on this host");
  add_ranks(*run, job.ranks);
  add_config(*run, job.config_file);
  run->add_option(
         "--max-restarts,--max_restarts", job.max_restarts,
         "Start all ranks anew this often after a failure; with --elastic, replace this many")
      ->transform(count_from(0));
  run->add_flag("--elastic", job.elastic, "Let the others go on when a process is lost");
  run->add_flag("--prefix-output", job.prefix_output, "Begin each line of output with its rank");
  add_torchrun_options(*run);
  run->add_option("PROGRAM", job.command, "The program and its arguments, after all options");

  // This is only for the help. Python parses the options of `simulate`.
  app.add_subcommand("simulate", "Run a PyTorch script as all ranks of a simulated cluster");

  std::string file;
  CLI::App* check = app.add_subcommand("check", "Print a config with its defaults, or its error");
  check->add_option("FILE", file, "The world's JSON file")->required();

  rankwise::cli::Bench bench;
  CLI::App* timing =
      app.add_subcommand("bench", "Time a call at several sizes; on sim, predict it");
  add_ranks(*timing, bench.ranks);
  add_config(*timing, bench.config_file);
  timing->add_option("--op", bench.op, "A collective's name, or sendrecv")->capture_default_str();
  timing->add_option("--sizes", bench.sizes, "In bytes, as 8,64KiB,1GiB")
      ->delimiter(',')
      ->capture_default_str();
  add_csv_or_json(*timing, bench.csv, bench.json);

  rankwise::cli::Calibration calibration;
  const CLI::App* calibrate = add_calibrate(app, calibration);

  rankwise::cli::Plan plan;
  const CLI::App* planning = add_plan(app, plan);

  rankwise::cli::Report reporting;
  CLI::App* report = app.add_subcommand("report", "Say where a trace's time goes");
  report->add_option("TRACE", reporting.trace, "The file that the config's \"trace\" named")
      ->required();
  report->add_option("--svg", reporting.svg, "Draw the ranks' timeline to this file");
  add_json(*report, reporting.json);

  std::string output;
  rankwise::train::ExportOptions exporting;
  CLI::App* join = app.add_subcommand("export", "Join a checkpoint into one safetensors file");
  join->add_option("CHECKPOINT", file, "Its folder, or a run's folder for the latest")->required();
  join->add_option("FILE,-o,--output", output, "The file to write")->required();
  join->add_flag("--weights-only", exporting.weights_only, "Leave out all but the parameters");

  std::vector<std::string> arguments(argv + 1, argv + argc);
  if (!arguments.empty() && arguments.front() == "simulate") rankwise::cli::exec_simulate(argv + 1);
  std::vector<std::string> program;
  if (!arguments.empty() && arguments.front() == "run") program = take_program(*run, arguments);
  // CLI11 allows only one letter after a single dash, and takes its arguments in reverse.
  std::ranges::replace(arguments, std::string("-np"), std::string("-n"));
  std::ranges::reverse(arguments);
  try {
    app.parse(arguments);
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  }

  if (*check)
    rankwise::cli::print(resolved_for_check(rankwise::Config::load(file)).to_json() + "\n");
  if (*timing) rankwise::cli::run_bench(bench);
  if (*calibrate) rankwise::cli::calibrate(calibration);
  if (*planning) rankwise::cli::run_plan(plan);
  if (*report) rankwise::cli::run_report(reporting);
  if (*join) rankwise::cli::export_file(file, output, exporting);
  if (!*run) return 0;
  if (!job.command.empty() || program.empty())
    throw std::runtime_error(
        "name the program after the options: rankwise run -n 4 PROGRAM ARGS...");
  job.command = std::move(program);
  return rankwise::cli::run_job(job);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return dispatch(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "rankwise: %s\n", error.what());
    return 1;
  }
}

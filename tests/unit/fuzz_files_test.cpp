// Fuzzes the readers of users' files and environment variables, by damaging valid input at random.
// Each reader must either succeed or throw its own type of error. The sanitizer builds catch any
// other fault.

#include "calibrate/network/measurements.hpp"
#include "dataset.hpp"
#include "fuzzing.hpp"
#include "rankwise/detail/config/launcher.hpp"
#include "report/analysis.hpp"
#include "scratch.hpp"
#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("fuzz");

/// Calls `read` on `valid` and on damaged copies of it, and checks that some copies, but not all,
/// throw an E. A slow reader gets fewer copies: their number is divided by `slowdown`.
template <class E>
void fuzz(const std::string& valid, const std::function<void(const std::string&)>& read,
          int slowdown = 1) {
  read(valid);
  const int iterations = fuzz_rounds() / slowdown;
  int refused = 0;
  for (int seed = 0; seed < iterations; ++seed) {
    const std::string text = spoiled(valid, seed);
    INFO(text);
    try {
      read(text);
    } catch (const E&) {
      ++refused;
    }
  }
  CHECK((refused > 0 && refused < iterations));
}

TEST_CASE("a spoiled config is refused, or prints as one that reads back the same") {
  const std::string valid = R"({  // All keys.
    "backend": "tcp", "world_size": "8", "rank": 3.0, "timeout": "1.5min", "seed": 7,
    "device": "cpu", "check_finite": true, "mesh": {"tp": 2, "dp": -1}, /* And a comment. */
    "trace": "run.json", "trace_limit": "1MiB", "tcp": {"address": "[::1]:80", "interface": "ib0",},
    "nccl": {"exact": "true", "check": false},
    "sim": {"ranks_per_node": 2, "jitter": 0.1, "stuck_after": 2,
      "cluster": {"algorithms": "nccl", "nodes": 4, "nic": {"latency": 1e-6, "bandwidth": "2Gbps"},
        "rack": {"nodes": 2, "oversubscription": 2}, "tuning": {"ramp": 0.5}},
      "faults": [{"kind": "flip_bit", "rank": 1, "at_call": 5, "bit": 30},
        {"kind": "slow_link", "rank": 0, "peer": 1, "at_time": 1, "duration": 3, "factor": 2},]}})";
  fuzz<ConfigError>(valid, [](const std::string& text) {
    const std::string printed = Config::parse(text).to_json();
    std::string again;
    CHECK_NOTHROW(again = Config::parse(printed).to_json());
    CHECK(again == printed);
  });
}

TEST_CASE("spoiled UTF-16") {
  std::string valid = "\xff\xfe";
  for (const char c : std::string_view(R"({"world_size": 4} // Any text may stand here.)"))
    (valid += c) += '\0';
  fuzz<ConfigError>(valid, [](const std::string& text) { Config::parse(text); });
}

TEST_CASE("spoiled variables of a launcher") {
  for (const char* valid :
       {"RANK 1\nWORLD_SIZE 2\nMASTER_ADDR [::1]\nMASTER_PORT 29500\nLOCAL_RANK 1",
        "SLURM_PROCID 1\nSLURM_STEP_ID 0\nSLURM_STEP_NUM_TASKS 4\n"
        "SLURM_STEP_NODELIST rack[1-2]node[001,007-015],b"}) {
    fuzz<ConfigError>(valid, [](const std::string& text) {
      std::map<std::string, std::string> variables;
      std::istringstream words(text);
      for (std::string name; words >> name;) words >> variables[name];
      const auto environment = [&](const std::string& name) {
        return variables.contains(name) ? std::optional(variables[name]) : std::nullopt;
      };
      const Config config = detail::resolve({}, environment);
      CHECK(config.rank.value_or(0) < config.world_size);
      const int local = detail::place(config, config.rank.value_or(0), environment).local_rank;
      CHECK((local >= 0 && local < config.world_size));
    });
  }
}

TEST_CASE("spoiled measurements are refused, or can be fitted to") {
  const Scratch scratch;
  for (const char* valid :
       {"op,ranks,ranks_per_node,bytes,time_us\nallreduce,4,2,1024,12.5\n\"sendrecv\",2,1,8,3\n",
        "#  Rank  0 Group  0 Pid 11 on alpha device  0 [0x19] H100\n"
        "#  Rank  1 Group  0 Pid 12 on beta device  0 [0x19] H100\n"
        "#  size  count  type  redop  root  time  algbw  busbw  #wrong  time  algbw  busbw  "
        "#wrong\n"
        " 1024  256  float  sum  -1alpha:11:90 [0] NCCL INFO Connected all trees\n"
        "  12.50  0.08  0.08  0  12.40  0.08  0.08  0\n"
        " 4096  1024  float  sum  -1  20.0  0.2  0.2  0  20.0  0.2  0.2  0\n"}) {
    fuzz<UsageError>(valid, [&](const std::string& text) {
      std::ofstream(scratch / "run.log") << text;
      for (const cli::Measurement& row : cli::read_measurements(scratch / "run.log", {}))
        CHECK((row.ranks > 1 && row.ranks_per_node != 0 && row.bytes >= 0 && row.seconds > 0));
    });
  }
}

TEST_CASE("a spoiled trace is refused, or can be analysed and drawn") {
  const Scratch scratch;
  Config config = slow_cluster(2);
  config.trace = scratch / "run.json";
  simulate(config, [](ProcessGroup& world) {
    const Span span(world, "step");
    world.elapse(world.rank() * 1ms);
    world.allreduce(tensor({1}));
  });
  const auto read = [&](const std::string& text) {
    std::ofstream(config.trace) << text;
    const cli::Timeline timeline = cli::read_timeline(config.trace);
    CHECK(std::isfinite(cli::analyse(timeline).total_time()));
    CHECK(cli::timeline_svg(timeline, std::nullopt).ends_with("</svg>\n"));
  };
  fuzz<UsageError>(contents_of(config.trace), read, 4);
}

TEST_CASE("the examples' spoiled images and labels are refused, or fit each other") {
  using namespace std::string_literals;
  const std::string labels = "\0\0\x08\1\0\0\0\1\7"s;
  const std::string images = "\0\0\x08\3\0\0\0\1\0\0\0\x1c\0\0\0\x1c"s + std::string(kPixels, ' ');
  for (const std::string damaged : {"train-labels-idx1-ubyte", "train-images-idx3-ubyte"}) {
    const Scratch scratch;
    for (const std::string set : {"train", "t10k"}) {
      std::ofstream(scratch / (set + "-labels-idx1-ubyte")) << labels;
      std::ofstream(scratch / (set + "-images-idx3-ubyte")) << images;
    }
    const auto read = [&](const std::string& bytes) {
      std::ofstream(scratch / damaged) << bytes;
      const Images train = load_fashion(scratch / "").train;
      CHECK(std::ssize(train.pixels) == train.size() * kPixels);
      CHECK(std::ranges::max(train.labels) < kClasses);
    };
    fuzz<std::runtime_error>(contents_of(scratch / damaged), read, 3);
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

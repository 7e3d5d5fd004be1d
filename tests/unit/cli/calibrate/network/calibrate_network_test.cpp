// Tests how `rankwise calibrate` reads measurements and fits a cluster to them. The logs here are
// made up, in the formats of nccl-tests.

#include <cmath>

#include "calibrate/network/fit.hpp"
#include "scratch.hpp"
#include "testing.hpp"
#include "util/words.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("timing");

using cli::Measurement;

/// Reads `text` as a file of measurements, and lists the rows as "allreduce 4/2 1024B 12.5us; ...".
/// The 4/2 stands for 4 ranks with 2 on each node.
std::string read_back(const std::string& text, std::optional<CallKind> op = std::nullopt) {
  const Scratch scratch;
  std::ofstream(scratch / "run.log") << text;
  std::ostringstream rows;
  for (const Measurement& row : cli::read_measurements(scratch / "run.log", op)) {
    rows << cli::op_name(row.kind) << ' ' << row.ranks << '/' << row.ranks_per_node.value_or(0)
         << ' ' << static_cast<std::int64_t>(row.bytes) << "B " << row.seconds * 1e6 << "us; ";
  }
  return rows.str();
}

const std::string kFourRanks = R"(# Using devices
#  Rank  0 Group  0 Pid     11 on      alpha device  0 [0000:19:00] NVIDIA H100
#  Rank  1 Group  0 Pid     12 on      alpha device  1 [0000:3b:00] NVIDIA H100
#  Rank  2 Group  0 Pid     11 on       beta device  0 [0000:19:00] NVIDIA H100
#  Rank  3 Group  0 Pid     12 on       beta device  1 [0000:3b:00] NVIDIA H100
)";
const std::string kNewColumns =
    "#  size  count  type  redop  root  time  algbw  busbw  #wrong  time  algbw  busbw  #wrong\n";

TEST_CASE("a new log, with debug lines between and within its rows") {
  CHECK(read_back("# Collective test starting: all_reduce_perf\n" + kFourRanks +
                  "alpha:11:11 [0] NCCL INFO Using network IB\n" + kNewColumns + R"(
           0             0     float     sum      -1     0.20    0.00    0.00      0     0.19    0.00    0.00      0
        1024           256     float     sum      -1alpha:11:90 [0] NCCL INFO Connected all trees
beta:11:91 [0] NCCL INFO Connected all rings
    12.50    0.08    0.12      0    12.40    0.08    0.12      0
  1073741824     268435456     float     sum      -1  1.1e+04   97.61  146.42      0    11001   97.60  146.41      0
# Avg bus bandwidth    : 48.8
# Collective test concluded: all_reduce_perf
)") == "allreduce 4/2 1024B 12.5us; allreduce 4/2 1073741824B 11000us; ");
}

TEST_CASE(
    "old logs, whose columns differ by collective, one after the other and labelled by mpirun") {
  const std::string ranks =
      "#   Rank  0 Pid 7 on  solo device  0 [0x07] A100\n#   Rank  1 Pid 7 on  solo device  1 "
      "[0x0f] A100\n";
  CHECK(read_back(
            ranks + R"(#  size  count  type  time  algbw  busbw  error  time  algbw  busbw  error
[1,0]<stdout>:  4000000   500000   float   40.0  100.00  50.00  0e+00  40.0  100.00  50.00  0e+00
)" + ranks + R"(#  size  count  type  root  time  algbw  busbw  error  time  algbw  busbw  error
  4000000  1000000   float   0   50.0  80.00  80.00  0e+00  50.0  80.00  80.00  0e+00
)" + kFourRanks +
            "#  size  count  type  redop  time  algbw  busbw  error  time  algbw  busbw  error\r\n"
            "  4000000  1000000  half  sum  80.0  50.00  75.00  2e-07  80.0  50.00  75.00  "
            "2e-07\r\n") ==
        "allgather 2/2 4000000B 40us; broadcast 2/2 4000000B 50us; allreduce 4/2 4000000B 80us; ");
}

TEST_CASE("a log that does not name its collective shows it by its columns, or needs --op") {
  const auto log = [](const std::string& row) {
    return kFourRanks + kNewColumns + "4000000 1000000 float " + row + "\n";
  };
  for (const auto& [row, op] : std::vector<std::pair<std::string, std::string>>{
           {"sum -1 40 100 75 0 40 100 75 0", "reduce_scatter "},
           {"none -1 40 100 75 0 40 100 75 0", "allgather "},
           {"none -1 40 100 75 0 40 100 75 N/A", "alltoall "},
           {"sum -1 40 100 100 0 40 100 100 N/A", "sendrecv "},
           {"sum 0 40 100 100 0 40 100 100 0", "reduce "},
           {"sum -1 40 100 150 N/A 40 100 150 N/A", "allreduce "}}) {
    CHECK_MESSAGE(read_back(log(row)).starts_with(op), row);
  }
  for (const std::string row :
       {"none 0 40 100 75 0 40 100 75 0", "none -1 40 100 75 N/A 40 100 75 N/A"}) {
    CHECK_FAILS(UsageError, "run.log: it does not tell which collective", read_back(log(row)));
    CHECK(read_back(log(row), CallKind::Gather).starts_with("gather "));
  }
}

TEST_CASE("a row goes on after a debug line under any label, with the cell that it stuck to") {
  const std::string ranks =
      "0: #   Rank  0 Pid 7 on  solo device  0 [0x07] A100\n0: #   Rank  1 Pid 7 on  solo device  "
      "1 [0x0f] A100\n";
  CHECK(read_back(ranks + R"(0: #  size  count  type  root  time  algbw  busbw  error
0:  4000000  1000000   float   0solo:7:7 [0] NCCL INFO Broadcast: opCount 0
1: solo:8:8 [1] NCCL INFO Broadcast: opCount 0
0:   50.0  80.00  80.00  0e+00[2025-01-02 03:04:05] solo:7:7 [0] NCCL INFO Broadcast: opCount 1
0:   50.0  80.00  80.00  0e+00
)" + ranks + R"(0: #  size  count  type  time  algbw  busbw  error
[1,0]<stdout>:  4000000   500000   floatsolo:7:7 [0] NCCL INFO AllGather: opCount 0
[1,0]<stdout>:   40.0  100.00  50.00  0e+00  40.0  100.00  50.00  0e+00
)") == "broadcast 2/2 4000000B 50us; allgather 2/2 4000000B 40us; ");
}

TEST_CASE("a run's ranks are those of rank 0's group, and none of a run that crashed before it") {
  const std::string table =
      kNewColumns + "4000000 1000000 float sum -1 40 100 100 0 40 100 100 0\n";
  std::string split = kFourRanks;
  for (const char* rank : {"1 Group  ", "3 Group  "}) split[split.find(rank) + 9] = '1';
  CHECK(read_back(split + table) == "allreduce 2/1 4000000B 40us; ");
  const std::string two = kFourRanks.substr(0, kFourRanks.find("#  Rank  2"));
  CHECK(read_back(kFourRanks + two + table) == "allreduce 2/2 4000000B 40us; ");
}

TEST_CASE("tables, and what is wrong with a file") {
  const std::string heading = "op,ranks,bytes,time_us,algbw_GBps,busbw_GBps\n";
  CHECK(read_back(heading + "sendrecv,2,8,1.5,0,0\n\n,,,,,\n" + heading +
                  "barrier,4,0,9,0,0\nreduce,1,8,0,0,0\n") ==
        "sendrecv 2/0 8B 1.5us; barrier 4/0 0B 9us; ");
  CHECK(read_back("op,nodes,ranks_per_node,bytes,time_us\r\nall_gather, 3, 2, 64, 7\r\n") ==
        "allgather 6/2 64B 7us; ");
  CHECK(read_back(R"("op",note,ranks,bytes,"time_us")"
                  "\n"
                  R"("reduce","a ""b"", c\",2,8,"3")") == "reduce 2/0 8B 3us; ");
  for (const auto& [text, error] : std::vector<std::pair<std::string, std::string>>{
           {"", "it holds no timings"},
           {heading + "allreduce;2;8;15;0;0\n", "line 2: it has 1 cells"},
           {heading + "allreduce,2,8,1,5,0,0\n", "line 2: it has 7 cells"},
           {"op,ranks,bytes,time_us,Time_us\nreduce,2,8,1,2\n", "more than one column time_us"},
           {"op\tranks\tbytes\ttime_us\nreduce\t2\t8\t1,234\n",
            "line 2: 1,234 may be 1.234 or 1234"},
           {"op;ranks;bytes;time_us\nreduce;2;8;1,23,4\n", "time_us is \"1,23,4\""},
           {heading + "allreduce,1,8,1,0,0\n", "its runs have one rank"},
           {heading + "allreduce,2,8\n", "line 2: it has 3 cells"},
           {heading + "sum,2,8,1,0,0\n", "line 2: op is \"sum\""},
           {heading + "allreduce,2.5,8,1,0,0\n", "a whole number"},
           {heading + "allreduce,2,8,nan,0,0\n", "time_us is \"nan\""},
           {kNewColumns + "8 2 float sum -1 5 0 0 0 5 0 0 0\n", "lacks some of the lines"}}) {
    CHECK_FAILS(UsageError, error, read_back(text));
  }
}

TEST_CASE("a table reads the same however a person or a spreadsheet has saved it") {
  for (const std::string text : {
           "op,ranks,bytes,time_us\nallreduce,2,1024,12.345\nreduce_scatter,4,1048576,1234.5\n",
           "op,ranks,bytes,time_us\rallreduce,2,1024,12.345\rreduce_scatter,4,1048576,1234.5",
           "op;ranks;bytes;time_us\nallreduce;2;1024;12.345\nreduce_scatter;4;1048576;1234.5\n",
           "op;ranks;bytes;time_us\nallreduce;2;1024;12,345\nreduce_scatter;4;1048576;1234,5\n",
           "op;ranks;bytes;time_us\nallreduce;2;1.024;12,345\nreduce_scatter;4;1.048.576;1.234,5\n",
           "op;ranks;bytes;time_us\nallreduce;2;1 "
           "024;12,345\nreduce_scatter;4;1\u00a0048\u00a0576;1 234,5",
           "op\tranks\tbytes\ttime_us\nallreduce\t2\t1,024\t12.345\nreduce_scatter\t4\t1MiB\t1,234."
           "5",
           "op,ranks,bytes,time_us\nallreduce,2,1024,\"12,345\"\nreduce_scatter,4,1048576,\"1234,"
           "5\"",
           "op,ranks,bytes,Time [\u00b5s]\nallreduce,2,1024,12.345\nreduce_scatter,4,1MiB,1234.5",
           "op;ranks;bytes;Time (\xb5s)\nallreduce;2;1024;12,345\nreduce_scatter;4;1MiB;1234,5",
           "op  ranks  bytes  Time (us)\nallreduce 2 1024 12.345\nreduce_scatter 4 1MiB 1234.5",
           "OP,Ranks,Bytes,Time (us)\nALLREDUCE,2,1024,12.345\nReduce Scatter,4,1048576,1234.5\n",
           "op      ranks  bytes  time_us\nallreduce  2  1024  12.345\nreduce_scatter 4 1048576 "
           "1234.5",
           "| op | ranks | bytes | time_us |\n|---|--:|--:|--:|\n| allreduce | 2 | 1024 | 12.345 "
           "|\n"
           "| reduce_scatter | 4 | 1048576 | 1234.5 |\n",
           "sep=;\nOur time_us, in "
           "May;;;\n;;;\nop;ranks;bytes;time_us;\nallreduce;2;1024;12,345\n;;;\n\n"
           "# Rack 2\nSecond run;;;\nop,ranks,bytes,time_us\nreduce_scatter,4,1048576,1234.5,,\n",
       }) {
    CHECK_MESSAGE(
        read_back(text) == "allreduce 2/0 1024B 12.345us; reduce_scatter 4/0 1048576B 1234.5us; ",
        text);
  }
  CHECK(read_back("op,ranks,bytes,time_us\nreduce,2,\"1,024\",\"12,345\"\n") ==
        "reduce 2/0 1024B 12345us; ");
}

TEST_CASE("a log of the host's times, or of wrong results, is refused") {
  const std::string row = "4000000 1000000 float sum -1 40 100 150 0 40 100 150 0\n";
  const std::string good = kFourRanks + kNewColumns + row;
  const std::string expected = "allreduce 4/2 4000000B 40us; ";
  CHECK_FAILS(UsageError, "run.log: its column \"cputime\"",
              read_back(good + "# size count type redop root cputime algbw busbw #wrong\n" + row));
  CHECK_FAILS(UsageError, "Out of bounds values : 2 FAILED",
              read_back(good + "0: # Out of bounds values : 2 FAILED\n"));
  const std::string before_counts = good + "8000000 2000000 float sum -1 40 100 150 ";
  for (const char* counts : {"7 40 100 150 0", "0 40 100 150 7"}) {
    CHECK_FAILS(UsageError, "counts 7 wrong values at 8000000 bytes",
                read_back(before_counts + counts));
  }
  CHECK(read_back(good + "# Out of bounds values : 0 OK\n") == expected);
  // The host 3f2a's debug line sticks to a count of 0.
  CHECK(read_back(good.substr(0, good.size() - 1) + "3f2a:7:7 [0] NCCL INFO Test FAILED\n") ==
        expected);

  for (const std::string line :
       {"# Avg bus bandwidth : 1.5 FAILED", "beta: Test NCCL failure common.cu:9"}) {
    const std::string text = good + line;
    std::set<std::string> warnings;
    CHECK(cli::read_nccl_log(cli::lines_of(text), {}, warnings).size() == 1);
    REQUIRE(warnings.size() == 1);
    CHECK(warnings.begin()->find(line) != std::string::npos);
  }
}

std::vector<Measurement> runs_on(const Cluster& cluster, const std::vector<int>& sizes) {
  std::vector<Measurement> rows;
  for (const int ranks : sizes) {
    for (const CallKind kind : {CallKind::AllReduce, CallKind::AllGather, CallKind::Send}) {
      for (int power = 8; power <= 29; power += 3)
        rows.push_back({kind, ranks, {}, std::ldexp(1, power)});
    }
  }
  const std::vector<double> seconds = cli::predict(cluster, rows);
  for (std::size_t i = 0; i < rows.size(); ++i) rows[i].seconds = seconds[i];
  return rows;
}

TEST_CASE(
    "a fit finds a slower network again, outliers and all, and predicts other sizes of world") {
  Cluster truth = Cluster::preset("ethernet");
  truth.nic = {1e9 / 8, 300us};
  std::vector<Measurement> rows = runs_on(truth, {2, 4});
  rows[7].seconds *= 3;
  rows[20].seconds /= 2;
  const Cluster fitted = cli::fit(Cluster::preset("ethernet"), rows, false);
  CHECK(fitted.nic.bandwidth == doctest::Approx(truth.nic.bandwidth).epsilon(0.06));
  CHECK(fitted.link == truth.link);  // No run uses the link within a node.
  const std::vector<Measurement> others = runs_on(truth, {3, 8});
  const std::vector<double> predicted = cli::predict(fitted, others);
  for (std::size_t i = 0; i < others.size(); ++i)
    CHECK(std::abs(predicted[i] / others[i].seconds - 1) < 0.03);
}

TEST_CASE("what a fit goes by is what the simulator gives") {
  for (const std::string name : {"h100", "ethernet"}) {
    Config config = world_of("sim", 16);
    config.sim.cluster = Cluster::preset(name);
    const std::vector<double> expected = cli::predict(
        config.sim.cluster, std::vector<Measurement>{{CallKind::AllGather, 16, {}, 1 << 24},
                                                     {CallKind::Send, 16, {}, 1 << 24}});
    const auto times = simulate(config, [](ProcessGroup& world) {
      const Tensor whole = Tensor::zeros({16, 1 << 18}, DType::Float32, Device::meta());
      world.allgather(whole.slice(0, 1));
      Batch(world)
          .send(whole, (world.rank() + 1) % 16)
          .recv(whole, (world.rank() + 15) % 16)
          .submit()
          .wait();
      return std::chrono::duration<double>(world.now()).count();
    });
    CHECK(std::abs(std::ranges::max(times) - expected[0] - expected[1]) < 5e-9);
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

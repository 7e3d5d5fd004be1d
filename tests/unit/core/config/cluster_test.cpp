// Tests how a cluster is read from a preset, an object or a file, and the errors for a bad one.

#include <cmath>

#include "scratch.hpp"
#include "source_tree.hpp"
#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("config");

TEST_CASE("the presets are the files of configs/clusters, and h100 is the default") {
  CHECK(Cluster::presets() == std::vector<std::string>{"h100", "a100", "h200", "a100-40", "b200",
                                                       "gh200", "aws-p5", "pcie5", "ethernet"});
  for (const std::string& name : Cluster::presets()) {
    const Cluster preset = Cluster::preset(name);
    CHECK(preset == Cluster::load(source_path("configs/clusters/" + name + ".json")));
    CHECK(preset == Cluster::parse(preset.to_json()));
  }
  CHECK(Config().sim.cluster == Cluster::preset("h100"));
}

TEST_CASE("a cluster is a preset, an object that changes one, or a file beside the config") {
  const Cluster changed =
      config_on(R"({"like": "a100", "nodes": 4, "nic": {"latency": "9µs", "bandwidth": "200 Gbps"},
      "rack": {"nodes": 2}, "tuning": {"ramp": 0}})",
                1)
          .sim.cluster;
  CHECK(changed.nic == Cluster::Link{25e9, 9us});
  CHECK(changed.tuning.at("ramp") == 0);
  CHECK(changed.tuning.at("own_share") == Cluster::preset("a100").tuning.at("own_share"));
  CHECK(config_on(R"({"nodes": 4})", 1).sim.cluster.link == Cluster::preset("h100").link);

  const Scratch scratch;
  std::ofstream(scratch / "mine.json") << changed.to_json();
  std::ofstream(scratch / "run.json") << R"({"sim": {"cluster": "mine.json"}})";
  const Config config = Config::load(scratch / "run.json");
  CHECK(config.sim.cluster == changed);
  CHECK(Config::parse(config.to_json()).sim.cluster == changed);
  CHECK_FAILS(ConfigError,
              "\"world_size\" is 33, but must be at most the cluster's 4 nodes of 8 ranks",
              simulate(config_on(R"({"nodes": 4})", 33), [](ProcessGroup&) {}));
}

TEST_CASE("h200 and a100-40 differ from h100 and a100 only in their GPU's memory") {
  CHECK(Cluster::preset("h100").gpu == Cluster::Gpu());
  for (const auto& [name, like, gibibytes, bandwidth] :
       {std::tuple("h200", "h100", 141LL, 4.8e12), std::tuple("a100-40", "a100", 40LL, 1.555e12)}) {
    Cluster expected = Cluster::preset(like);
    expected.about = Cluster::preset(name).about;
    expected.gpu.memory = gibibytes << 30;
    expected.gpu.bandwidth = bandwidth;
    if (expected.gpu.tuning.empty()) expected.gpu.tuning = Cluster::preset(name).gpu.tuning;
    CHECK(Cluster::preset(name) == expected);
  }
}

TEST_CASE("a key of the GPU, or one dtype's rate, leaves the rest of the preset alone") {
  Cluster::Gpu expected = Cluster::preset("a100").gpu;
  expected.memory = 24'000'000'000;
  expected.host_bandwidth = 16e9;
  expected.multiprocessors = 56;
  expected.tuning["launch"] = 2.5;
  expected.flops["float32"] = 156e12;
  expected.flops["int8"] = 624e12;
  expected.flops["float64"] = 0.5e12;
  const Cluster cluster = Cluster::parse(R"({"like": "A100", "gpu": {"memory": "24 gb",
      "bandwidth": null, "host_bandwidth": "16 GBps", "multiprocessors": 56,
      "tuning": {"launch": 2.5},
      "flops": {"float32": " 156 TFLOPS", "int8": "624 TOPS", "float64": "500gflop/s"}}})");
  CHECK(cluster.gpu == expected);
  CHECK(Cluster::parse(cluster.to_json()) == cluster);
}

TEST_CASE("a GPU that is set from code is printed exactly, and is checked") {
  Config config;
  config.sim.cluster.gpu = {
      .memory = 77, .bandwidth = 1e12 / 3, .flops = {{"float32", 1e3 / 7}}, .host_bandwidth = 9};
  CHECK(Config::parse(config.to_json()).sim.cluster == config.sim.cluster);

  const auto run_on = [&](const Cluster::Gpu& gpu) {
    config.sim.cluster.gpu = gpu;
    simulate(config, [](ProcessGroup&) {});
  };
  CHECK_FAILS(ConfigError, R"("sim.cluster.gpu.memory" is -1B)", run_on({.memory = -1}));
  CHECK_FAILS(ConfigError, R"("sim.cluster.gpu.bandwidth" is nan)", run_on({.bandwidth = NAN}));
  CHECK_FAILS(ConfigError, R"(host_bandwidth" is 0B/s)", run_on({.host_bandwidth = 0}));
  CHECK_FAILS(ConfigError, R"(flops.float32" is inf)", run_on({.flops = {{"float32", HUGE_VAL}}}));
  CHECK_FAILS(ConfigError, R"(unknown key "sim.cluster.gpu.tuning.ramp")",
              run_on({.tuning = {{"ramp", 1}}}));
  CHECK_FAILS(ConfigError, R"(flops" needs "float32")", run_on({.flops = {{"float16", 1e12}}}));
  CHECK_FAILS(ConfigError, R"(unknown key "sim.cluster.gpu.flops.bf16")",
              run_on({.flops = {{"float32", 1e12}, {"bf16", 1e12}}}));
}

TEST_CASE("a bad cluster names its key") {
  for (const auto& [cluster, text] : std::vector<std::pair<std::string, std::string>>{
           {R"("h300")", "is \"h300\", but must be a file, or one of h100, a100"},
           {R"("absent.json")", "absent.json: cannot read it"},
           {"7", "\"sim.cluster\" is 7, but must be an object"},
           {R"({"like": "v100"})", "\"sim.cluster.like\" is \"v100\", but must be one of h100"},
           {R"({"nic": {"bandwidth": "5 Gb"}})", "\"sim.cluster.nic.bandwidth\" is \"5 Gb\""},
           {R"({"link": {"bandwidth": "0B/s"}})", "at least 1B/s"},
           {R"({"link": {"latency": -1}})", "\"sim.cluster.link.latency\" is -1s"},
           {R"({"rack": {"oversubscription": 2}})", "with the key \"nodes\""},
           {R"({"rack": {"nodes": 2, "oversubscription": 0.5}})", "from 1 to"},
           {R"({"gpu": "h100"})", R"("sim.cluster.gpu" is "h100", but must be an object)"},
           {R"({"gpu": {"memory": 80}})", R"(with its unit, such as "80GiB")"},
           {R"({"gpu": {"memory": "0GiB"}})", R"("sim.cluster.gpu.memory" is 0B)"},
           {R"({"gpu": {"bandwidth": 3.35}})", R"("sim.cluster.gpu.bandwidth" is 3.35)"},
           {R"({"gpu": {"flops": 989e12}})", "but must be an object"},
           {R"({"gpu": {"memory_bandwidth": "2TB/s"}})", R"(did you mean "bandwidth"?)"},
           {R"({"gpu": {"flops": {"bf16": 1e12}}})", R"(did you mean "bfloat16"?)"},
           {R"({"gpu": {"bandwidth": 3350}})", R"(with its unit, such as "3.35TB/s")"},
           {R"({"gpu": "a100"})", R"(goes under "like")"},
           {R"({"gpu": {"flops": {"float16": 989}}})", R"(with its unit, such as "989TFLOP/s")"},
           {R"({"gpu": {"flops": {"float16": "fast"}}})", "must be operations a second"},
           {R"({"gpu": {"flops": {"float16": "-1TFLOPS"}}})", "at least 1FLOP/s"},
           {R"({"gpu": {"flops": {"bfloat": 1e12}}})", R"(did you mean "bfloat16"?)"},
           {R"({"gpu": {"multiprocessors": 0}})", R"("sim.cluster.gpu.multiprocessors" is 0)"},
           {R"({"gpu": {"tuning": {"lanch": 1}}})", R"(did you mean "launch"?)"},
           {R"({"gpu": {"tuning": {"memory_efficiency": 90}}})", "from 1e-06 to 1"},
           {R"({"tuning": {"ramps": 1}})", "unknown key \"sim.cluster.tuning.ramps\""},
           {R"({"tuning": {"transfer_gb_per_s": 0}})", "transfer_gb_per_s\" is 0"},
           {R"({"tuning": {"ring_efficiency": 0}})",
            "\"sim.cluster.tuning.ring_efficiency\" is 0"}}) {
    CHECK_FAILS(ConfigError, text, config_on(cluster, 1));
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

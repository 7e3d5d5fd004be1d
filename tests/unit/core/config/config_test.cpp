// Tests that every key of a config is parsed and printed, and that each invalid value gives an
// error which names the key and says what is allowed.

#include <map>
#include <rankwise/primitive.hpp>

#include "rankwise/detail/config/config_support.hpp"
#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("config");

TEST_CASE("every key is read, and survives printing") {
  const Config first = Config::parse(R"({
    "backend": "tcp",  // A comment.
    "world_size": 8, "rank": 3, "timeout": "1.5 min", "seed": 18446744073709551615, "device": "cpu",
    "check_finite": true, "mesh": {"tp": 2, "dp": -1},
    "sim": {"cluster": {"nic": {"latency": "1500ns", "bandwidth": "25Gb/s"}}, "ranks_per_node": 2,
            "jitter": 0.1, "stuck_after": 2, "strict": true, "ignore": ["drift:a.*", "compare"],
            "faults": [{"kind": "flip_bit", "rank": 9, "at_call": 5, "bit": 30},
                       {"kind": "slow_link", "rank": 0, "peer": 1, "at_time": "1ms",
                        "duration": 3, "factor": 2.5},
                       {"kind": "partition", "rank": 1, "side": [4, 2], "at_message": 7}]},
    "tcp": {"address": "[::1]:29500", "interface": "ib0", "shared_memory": false}, 
    "trace": "run.json", "trace_limit": "1MiB",
    "nccl": {"exact": true, "check": false, "copy_allgather": true, "copy_transfers": true,
             "register_buckets": true}
  })");
  for (const Config& config :
       {first, Config::parse(first.to_json()), Config::parse(detail::brief_json(first))}) {
    CHECK(config.backend == "tcp");
    CHECK(config.world_size == 8);
    CHECK(config.rank == 3);
    CHECK(config.timeout == 90s);
    CHECK(config.seed == UINT64_MAX);
    CHECK(config.device == "cpu");
    CHECK((config.nccl.exact && !config.nccl.check));
    CHECK((config.nccl.copy_allgather && config.nccl.copy_transfers));
    CHECK(config.nccl.register_buckets);
    CHECK(config.sim.cluster.nic.latency == 1500ns);
    CHECK(config.sim.cluster.nic.bandwidth == 3.125e9);
    CHECK(config.sim.ranks_per_node == 2);
    CHECK((config.trace == "run.json" && config.trace_limit == 1 << 20));
    CHECK(config.tcp.interface == "ib0");
    CHECK_FALSE(config.tcp.shared_memory);
    CHECK(config.check_finite);
    CHECK((config.mesh == std::vector<Mesh::Axis>{{"tp", 2}, {"dp", -1}}));
    CHECK(config.sim.jitter == 0.1);
    CHECK(config.sim.stuck_after == 2s);
    CHECK(config.sim.strict);
    CHECK(config.sim.ignore == std::vector<std::string>{"drift:a.*", "compare"});
    CHECK(config.sim.faults ==
          std::vector<Fault>{
              {.kind = Fault::Kind::FlipBit, .rank = 9, .at_call = 5, .bit = 30},
              {.kind = Fault::Kind::SlowLink,
               .at_time = 1ms,
               .duration = 3s,
               .peer = 1,
               .factor = 2.5},
              {.kind = Fault::Kind::Partition, .rank = 1, .side = {4, 2}, .at_message = 7}});
    CHECK(detail::parse_address(config.tcp.address, "").host == "::1");
  }
  CHECK(Config::parse(R"({"timeout": 0.25})").timeout == 250ms);
}

TEST_CASE("an empty text means none, where a key can have none") {
  CHECK(Config::parse(R"({"backend": "", "trace": "", "tcp": {"address": "", "interface": ""},
                          "$schema": "", "mesh": {}})")
            .to_json() == Config().to_json());
  CHECK(Cluster::parse(R"({"about": ""})") == Cluster::parse("{}"));
  Cluster wordy = Cluster::preset("a100");
  wordy.about = std::string(5000, 'a') + "\nand a second line";
  CHECK(Cluster::parse(wordy.to_json()) == wordy);
  for (const char* json :
       {R"({"world_size": ""})", R"({"timeout": ""})", R"({"seed": ""})", R"({"trace_limit": ""})",
        R"({"sim": {"cluster": ""}})", R"({"sim": {"cluster": {"like": ""}}})"})
    CHECK_FAILS(ConfigError, "is \"\", but must be", Config::parse(json));
}

TEST_CASE("ranks need not share the keys that concern one process") {
  const Config own = Config::parse(R"({
    "timeout": 5, "device": "cpu", "check_finite": true, "trace": "mine.json", "trace_limit": "1MiB",
    "sim": {"jitter": 1}, "tcp": {"address": "a:1", "interface": "ib0", "shared_memory": false},
    "nccl": {"exact": true}})");
  CHECK(detail::shared_settings(own) == detail::shared_settings(Config()));
  CHECK(detail::shared_settings({.backend = "tcp"}) !=
        detail::shared_settings({.backend = "nccl"}));
}

TEST_CASE("a mesh that cannot be made is refused") {
  const auto mesh = [](const std::string& axes) {
    Config::parse(R"({"world_size": 8, "mesh": )" + axes + "}");
  };
  CHECK_FAILS(ConfigError,
              R"("mesh" is {"dp": 2, "tp": 2}, but that takes 4 ranks, and there are 8)",
              mesh(R"({"dp": 2, "tp": 2})"));
  CHECK_FAILS(ConfigError, "only one size may be -1", mesh(R"({"dp": -1, "tp": -1})"));
  CHECK_FAILS(ConfigError, "a size must be above 0", mesh(R"({"dp": 0, "tp": -1})"));
  CHECK_FAILS(ConfigError, "\"mesh.dp\" is -2", mesh(R"({"dp": -2})"));
  CHECK_FAILS(ConfigError, "no axis can be named \"world\"", mesh(R"({"world": 8})"));
  CHECK_FAILS(ConfigError, "at most 1048576 ranks", mesh(R"({"a": 65536, "b": 65536, "c": -1})"));
  CHECK_FAILS(ConfigError, "must be an object", mesh("[2, 4]"));
  std::string many = "{";
  for (int key = 0; key < 300; ++key) many += "\"" + std::to_string(key) + "\": 1,";
  CHECK_FAILS(ConfigError, "at most 256 keys", mesh(many));
}

TEST_CASE("an error names the key, the value and what fits") {
  const std::map<std::string, std::string> cases{
      {R"({"backend": "tpc"})",
       R"("backend" is "tpc", but must be one of sim, tcp, nccl; did you mean "tcp"?)"},
      {R"({"backend": "ncll"})", R"(nccl; did you mean "nccl"?)"},
      {R"({"backend": 3})", R"("backend" is 3, but must be one of)"},
      {R"({"worldSize": 2})", R"(did you mean "world_size"?)"},
      {R"({"size": 2})", R"(did you mean "world_size"?)"},
      {R"({"cluster": "h100"})", R"(did you mean "sim": {"cluster": ...}?)"},
      {R"({"sim": {"cluster": "h1000"}})", R"(did you mean "h100"?)"},
      {R"({"sim": {"faults": [{}, {"rank": 1, "rank": 2}]}})",
       R"("sim.faults[1].rank" stands twice)"},
      {R"({"sim": {"cluster": {"nic": {"bandwidth": 400}}}})", "given with its unit"},
      {R"({"sim": {"cluster": {"nic": {"bandwidth": "100gb/s"}}}})", "capitals count"},
      {R"({"sim": {"cluster": {"link": {"latency": 5}}}})", R"(its unit, such as "5us")"},
      {R"({"sim.cluster": "h100"})", R"(did you mean "sim": {"cluster": ...}?)"},
      {Cluster::preset("a100").to_json(), R"("link" is a cluster's key; a config names)"},
      {R"({"world_size": "4.5"})", R"(is "4.5", but must be a whole number)"},
      {R"({"world_size": true})", "is true, but must be a whole number"},
      {R"({"seed": 9007199254740993.0})", "must be a whole number"},
      {R"({"check_finite": "yes"})", "true or false"},
      {R"({"trace": "a\u0000b"})", "without a NUL"},
      {"{,}", "not valid JSON"},
      {R"({"seed": 1,,})", "not valid JSON"},
      {"{} /* no end", "not valid JSON"},
      {"/* one\ntwo */ {\n\"seed\": 1,\n\"rank\" }", "line 4, column 8"},
      {"\xff\xfe{", "begins as UTF-16"},
      {R"({"world_size": 0})", R"("world_size" is 0, but must be a whole number from 1 to)"},
      {R"({"world_size": 2.5})", "is 2.5"},
      {R"({"world_size": 4294967298})", "is 4294967298"},
      {R"({"world_size": 2, "rank": 2})", R"("rank" is 2, but must be from 0 to 1)"},
      {R"({"sim": {"ignore": ["drift", "drfit:w"]}})",
       R"("sim.ignore[1]" is "drfit:w", but must be KIND or KIND:PATTERN, where KIND is one of )"
       R"(drift, same-batches, same-dropout, same-order, different-batches, file-race, compare, )"
       R"(branch; did you mean "drift"?)"},
      {R"({"sim": {"ignore": ["drift:"]}})", "or have a pattern after the colon"},
      {R"({"sim": {"ignore": ["same-order:w"]}})", "that check takes no pattern"},
      {R"({"seed": -1})", R"("seed" is -1)"},
      {R"({"timeout": "soon"})", R"("timeout" is "soon", but must be seconds)"},
      {R"({"timeout": "nan s"})", "must be seconds"},
      {R"({"timeout": 0})", "must be above 0"},
      {R"({"timeout": 1e300})", "shorter than"},
      {R"({"device": "gpu"})", R"(one of auto, cpu, cuda, virtual, meta; did you mean "cuda"?)"},
      {R"({"tcp": {"address": "node0"}})", "host:port"},
      {R"({"tcp": {"address": " 127.0.0.1:80"}})", R"(is " 127.0.0.1:80")"},
      {R"({"tcp": {"address": "node0:66660"}})", "1 to 65535"},
      {R"({"tcp": {"adress": 1}})",
       R"(unknown key "tcp.adress"; the keys here are address, interface, shared_memory; did you mean "address"?)"},
      {R"({"seed": 1, "seed": 2})", R"("seed" stands twice)"},
      {"[]", "the config is [], but must be an object"},
      {"{\n\"seed\" 1}", "line 2"},
      {"", "not valid JSON"},
      {std::string("{}\0x", 4), "NUL"},
      {std::string(100'000, '['), "32 deep"},
      {std::string(2 << 20, ' '), "1 MiB"}};
  for (const auto& entry : cases)
    CHECK_FAILS(ConfigError, entry.second, Config::parse(entry.first));
  CHECK_FAILS(ConfigError, "no/such.json: cannot read it: No such file",
              Config::load("no/such.json"));
  CHECK_FAILS(ConfigError, ".: cannot read it: Is a directory", Config::load("."));
}

TEST_CASE("a fault that makes no sense is refused") {
  const std::map<std::string, std::string> cases{
      {R"(3)", R"("sim.faults[1]" is 3, but must be an object)"},
      {R"({"rank": 0})", R"(with the key "kind")"},
      {R"({"kind": "crash"})", R"(with the key "rank")"},
      {R"({"kind": "kill", "rank": 0})", "one of crash, stall, slow_rank"},
      {R"({"kind": "crash", "rank": 4})", R"("sim.faults[1].rank" is 4, but must be from 0 to 3)"},
      {R"({"kind": "crash", "rank": 0, "at_call": 0})", "from 1 to"},
      {R"({"kind": "crash", "rank": 0, "at_time": -1})", "from 0 to 10000h"},
      {R"({"kind": "crash", "rank": 0, "at_call": 1, "at_time": 1})", "keep one"},
      {R"({"kind": "crash", "rank": 0, "duration": 1})", R"("duration", which a crash does not)"},
      {R"({"kind": "stall", "rank": 0, "factor": 2})", R"("factor", which a stall does not)"},
      {R"({"kind": "slow_rank", "rank": 0})", R"(needs a "factor")"},
      {R"({"kind": "slow_rank", "rank": 0, "factor": 0.5})", "from 1 to"},
      {R"({"kind": "crash", "rank": 0, "at_time": 1, "at_message": 1})", "keep one"},
      {R"({"kind": "preempt", "rank": 0, "duration": 1})", "which a preempt does not"},
      {R"({"kind": "restart", "rank": 4})", "from 0 to 3"},
      {R"({"kind": "stall", "rank": 0, "side": [1]})", R"("side", which a stall does not)"},
      {R"({"kind": "partition", "rank": 0, "side": [1, 4]})", R"(side[1]" is 4)"},
      {R"({"kind": "partition", "rank": 0, "side": [0]})", "another rank"},
      {R"({"kind": "partition", "rank": 0, "side": [1, 1]})", "lists rank 1 twice"},
      {R"({"kind": "cut_link", "rank": 1, "peer": 1})", "another rank"}};
  for (const auto& entry : cases) {
    const std::string faults = R"([{"kind": "stall", "rank": 0}, )" + entry.first + "]";
    CHECK_FAILS(ConfigError, entry.second,
                simulate(Config::parse(R"({"world_size": 4, "sim": {"faults": )" + faults + "}}"),
                         [](ProcessGroup&) {}));
  }
  CHECK_FAILS(ConfigError, "must be a list", Config::parse(R"({"sim": {"faults": {}}})"));
}

TEST_CASE("a config from code is checked too") {
  const auto nothing = [](ProcessGroup&) {};
  CHECK_FAILS(ConfigError, "\"world_size\" is 0", simulate(0, nothing));
  CHECK_FAILS(ConfigError, "\"backend\" is \"mpi\"", run(world_of("mpi", 2), nothing));
}

TEST_CASE("outside backends are named in JSON once they are known") {
  const Backends mine{{"mine", [](const Config&) { return Primitives(); }}};
  const Config config = Config::parse(R"({"backend": "mine"})", mine);
  CHECK_FAILS(BackendError, "must return 1 primitives", run(config, [](ProcessGroup&) {}));
  CHECK_FAILS(ConfigError, "cannot be named \"tcp\"",
              Config::parse("{}", {{"tcp", mine.at("mine")}}));
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

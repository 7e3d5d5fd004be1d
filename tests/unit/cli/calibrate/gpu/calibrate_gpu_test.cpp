// Tests how `rankwise calibrate` fits a GPU. The traces here are made up, in the format of
// PyTorch's profiler, with the times that the model gives for a GPU whose constants are known.

#include "calibrate/gpu/calibrate_gpu.hpp"

#include <nlohmann/json.hpp>

#include "calibrate/gpu/gpu_measurements.hpp"
#include "calibrate/gpu/traced_call.hpp"
#include "scratch.hpp"
#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("timing");

using TraceJson = nlohmann::json;

/// Writes a trace in which the host runs ahead of the GPU.
class ProfilerTrace {
 public:
  static constexpr double kGap = 2;
  static constexpr double kHostTime = 30;
  static constexpr std::size_t kQueue = 1024;

  explicit ProfilerTrace(Cluster truth) : truth_(std::move(truth)) { truth_.gpu.tuning["gap"] = 0; }

  /// Adds an operator on bfloat16 tensors of these shapes, within one that has no model.
  void add(const std::string& name, const TraceJson& shapes, const sim::Workload& kernel,
           double slowdown = 0) {
    const TraceJson args{{"Input Dims", shapes},
                         {"Input type", std::vector<std::string>(shapes.size(), "c10::BFloat16")}};
    const TraceJson link{{"correlation", events_.size()}, {"device", 1}, {"stream", 7}};
    const double us = 1e6 * sim::KernelModel(truth_).seconds(kernel) * (1 + slowdown);
    // The launch blocks until the queue has room.
    starts_.push_back(gpu_);
    const double blocked =
        starts_.size() > kQueue ? std::max(0.0, starts_[starts_.size() - kQueue - 1] - host_) : 0;
    event("kernel", "some_kernel", 7, gpu_, us, link);
    if (slowdown > 0) event("kernel", "ncclDevKernel_AllGather", 9, gpu_, us, {{"device", 1}});
    event("cuda_runtime", "cudaLaunchKernel", 1, host_ + 3, 4 + blocked, link);
    event("cpu_op", name, 1, host_ + 1, 10 + blocked, args);
    event("cpu_op", "aten::linear", 1, host_, 12 + blocked, args);
    gpu_ += us + kGap;
    host_ += kHostTime + blocked;
  }

  void add_step(double slowdown = 0) {
    for (const std::int64_t n : {1024, 2048, 4096, 8192, 16384}) {
      add("aten::mm", {{8192, 4096}, {4096, n}}, sim::MatrixProduct{8192, n, 4096}, slowdown);
      add("aten::mm", {{8192, n}, {n, 4096}}, sim::MatrixProduct{8192, 4096, n}, slowdown);
      for (int i = 0; i < 3; ++i) {
        add("aten::add", {{32768, n}, {32768, n}},
            sim::MemoryBound{6.0 * 32768 * static_cast<double>(n)}, slowdown);
      }
    }
  }

  TraceJson json(const std::string& gpu = "NVIDIA H100 80GB HBM3",
                 int multiprocessors = 132) const {
    const TraceJson device{
        {"id", 1}, {"name", gpu}, {"totalGlobalMem", 81079LL << 20}, {"numSms", multiprocessors}};
    return {{"deviceProperties", {{{"id", 0}, {"name", "another"}}, device}},
            {"traceEvents", events_}};
  }

 private:
  void event(const char* category, const std::string& name, int thread, double start,
             double duration, const TraceJson& args) {
    events_.push_back({{"ph", "X"},
                       {"cat", category},
                       {"name", name},
                       {"tid", thread},
                       {"ts", start},
                       {"dur", duration},
                       {"args", args}});
  }

  Cluster truth_;
  TraceJson events_ = TraceJson::array();
  std::vector<double> starts_;
  double host_ = 1e12;
  double gpu_ = 1e12 + 100;
};

struct GpuFit {
  Cluster cluster;
  std::string summary;
};

GpuFit gpu_fitted_to(const std::string& text, cli::Calibration calibration = {}) {
  const Scratch scratch;
  std::ofstream(scratch / "trace.json") << text;
  calibration.files = {scratch / "trace.json"};
  const bool is_of_a_gpu = cli::measures_a_gpu(calibration.files);
  REQUIRE(is_of_a_gpu);
  const cli::CalibratedCluster fitted = cli::calibrate_gpu(calibration);
  std::ofstream(scratch / "mine.json") << fitted.cluster.to_json();
  return {Cluster::load(scratch / "mine.json"), fitted.summary};
}

doctest::Approx to_3_percent(double value) { return doctest::Approx(value).epsilon(0.03).scale(0); }

TEST_CASE("a trace gives back the GPU's constants, and says which it cannot") {
  Cluster truth = Cluster::preset("h100");
  truth.gpu.tuning = {{"product_efficiency", 0.6}, {"memory_efficiency", 0.7}};
  ProfilerTrace trace(truth);
  trace.add_step();
  trace.add_step(0.25);
  const auto [fitted, summary] = gpu_fitted_to(trace.json().dump());
  const detail::GpuTuning tuning = detail::gpu_tuning_of(fitted);
  CHECK(tuning.product_efficiency == to_3_percent(0.6));
  CHECK(tuning.memory_efficiency == to_3_percent(0.7));
  CHECK(tuning.gap == to_3_percent(ProfilerTrace::kGap));
  CHECK(tuning.host_operator == to_3_percent(ProfilerTrace::kHostTime));
  CHECK(tuning.overlap_slowdown == to_3_percent(0.25));
  CHECK(fitted.gpu.memory == 81079LL << 20);
  CHECK(fitted.tuning == truth.tuning);
  for (const char* name : {"attention_efficiency", "sustained_efficiency"}) {
    CHECK(!fitted.gpu.tuning.contains(name));
    CHECK(summary.find(name, summary.find("Without evidence")) != std::string::npos);
  }
  CHECK(!gpu_fitted_to(trace.json().dump(), {.keep = {"memory_efficiency"}})
             .cluster.gpu.tuning.contains("memory_efficiency"));
}

TEST_CASE("short kernels leave the rates alone, however many there are") {
  ProfilerTrace trace(Cluster::preset("h100"));
  for (int i = 0; i < 40; ++i) {
    // These take twice as long as the model says, as short kernels may.
    trace.add("aten::mm", {{1024, 2048}, {2048, 1024}}, sim::MatrixProduct{1024, 1024, 4096});
    trace.add("aten::add", {{4096, 2048}, {4096, 2048}}, sim::MemoryBound{12.0 * 4096 * 2048});
  }
  const auto [fitted, summary] = gpu_fitted_to(trace.json().dump());
  CHECK(!fitted.gpu.tuning.contains("product_efficiency"));
  CHECK(!fitted.gpu.tuning.contains("memory_efficiency"));
  CHECK(summary.find("below 50 us depend on them: memory_efficiency, product_efficiency") !=
        std::string::npos);
  CHECK_FAILS(UsageError, "record larger tensors",
              gpu_fitted_to(trace.json("NVIDIA X1", 200).dump()));

  trace.add("aten::mm", {{4096, 4096}, {4096, 4096}}, sim::MatrixProduct{4096, 4096, 4096});
  CHECK(detail::gpu_tuning_of(gpu_fitted_to(trace.json().dump()).cluster).product_efficiency ==
        to_3_percent(detail::GpuTuning().product_efficiency));
}

TEST_CASE("launches that block on a full queue do not count as the host's time") {
  ProfilerTrace trace(Cluster::preset("h100"));
  for (int i = 0; i < 1300; ++i)
    trace.add("aten::mm", {{4096, 4096}, {4096, 8192}}, sim::MatrixProduct{4096, 8192, 4096});
  CHECK(gpu_fitted_to(trace.json().dump()).cluster.gpu.tuning.at("host_operator") ==
        to_3_percent(ProfilerTrace::kHostTime));
}

TEST_CASE("the traced GPU replaces that of --like, and an unknown one has its peaks estimated") {
  ProfilerTrace a100(Cluster::preset("a100"));
  a100.add_step();
  const Cluster known =
      gpu_fitted_to(a100.json("NVIDIA A100-SXM4-80GB", 108).dump(), {.like = "aws-p5"}).cluster;
  CHECK(known.gpu.flops == Cluster::preset("a100").gpu.flops);
  CHECK(known.nic == Cluster::preset("aws-p5").nic);

  Cluster truth = Cluster::preset("h100");
  truth.gpu.multiprocessors = 200;
  truth.gpu.bandwidth = 9e12;
  truth.gpu.flops["bfloat16"] = 300e12;
  ProfilerTrace other(truth);
  other.add_step();
  const auto [fitted, summary] = gpu_fitted_to(other.json("NVIDIA X1", 200).dump());
  CHECK(fitted.gpu.multiprocessors == 200);
  CHECK(fitted.gpu.bandwidth == to_3_percent(9e12));
  CHECK(fitted.gpu.flops.at("bfloat16") == to_3_percent(300e12));
  CHECK(summary.find("No preset has it") != std::string::npos);
}

TEST_CASE("a result's shape, dtype and layout are inferred from the arguments") {
  using Lengths = std::vector<std::int64_t>;
  const sim::TensorSpec transposed{"bfloat16", 2, {4, 5, 6}, {30, 1, 5}};
  const auto result = [](const sim::OperatorCall& call) {
    return cli::completed_call(call).value_or(call).results.at(0);
  };
  const sim::TensorSpec sum =
      result({"aten::add", {sim::TensorSpec{"float32", 4, {6}}, transposed}});
  CHECK(sum.shape == transposed.shape);
  CHECK(sum.strides == transposed.strides);
  CHECK(sum.width == 4);
  CHECK(result({"aten::mul", {transposed, sim::TensorSpec{"float64", 8}}}).width == 2);
  CHECK(result({"aten::sum", {transposed, Lengths{0, -1}, 0.0}}).shape == Lengths{5});
  CHECK(!cli::completed_call({"aten::_to_copy", {transposed}}));
}

TEST_CASE("a trace that cannot serve says why") {
  ProfilerTrace trace(Cluster::preset("h100"));
  trace.add("aten::mm", {{8, 8}, {8, 8}}, sim::MatrixProduct{8, 8, 8});
  const auto changed = [&](const std::string& from, const std::string& to) {
    std::string text = trace.json().dump();
    for (std::size_t at = 0; (at = text.find(from)) != std::string::npos;)
      text.replace(at, from.size(), to);
    return text;
  };
  for (const auto& [text, reason] : std::vector<std::pair<std::string, std::string>>{
           {changed("Input Dims", "other"), "has no shapes of operators; record it with"},
           {changed("\"kernel\"", "\"other\""), "has no kernels of a GPU"},
           {changed("aten::mm", "triton_mm"), "belongs to an operator that has a model"},
           {changed("[8,8]", "[-8,8]"), "shape or strides are out of range"},
           {changed("\"numSms\":132", "\"numSms\":0"), "valid totalGlobalMem or numSms"},
           {changed("\"ts\"", "\"time\""), "the trace is damaged"},
           {trace.json().dump().substr(0, 400), "damaged or cut short"},
           {R"({"results": [{"busbw_GBps": 1}]})", "give the output of --csv"},
           {"\x1f\x8b\x08", "unpack it first, with gunzip"},
           {R"({"like": "h100"})", R"(line 1 is no row of a table of operators: unknown key)"}}) {
    CHECK_FAILS(UsageError, reason, gpu_fitted_to(text));
  }
  CHECK_FAILS(UsageError, "no key of", gpu_fitted_to(trace.json().dump(), {.keep = {"ramp"}}));

  const Scratch scratch;
  std::ofstream(scratch / "trace.json") << trace.json();
  std::ofstream(scratch / "run.log") << "[1,0]<stdout>:# nThread 1\n";
  CHECK(!cli::measures_a_gpu({scratch / "run.log"}));
  CHECK_FAILS(UsageError, "in two runs",
              cli::measures_a_gpu({scratch / "trace.json", scratch / "run.log"}));
}

TEST_CASE(
    "a table's bursts and long runs give the sustained rate, and rows of no weight judge it") {
  const auto row = [](const char* method, double us, double weight) {
    const TraceJson matrix{{"dtype", "bfloat16"}, {"width", 2}, {"shape", {16384, 16384}}};
    const TraceJson call{{"op", "aten::mm"}, {"args", {matrix, matrix}}, {"count", 2}};
    return TraceJson{{"calls", {call}}, {"method", method}, {"us", us}, {"weight", weight}}.dump() +
           "\n";
  };
  const auto [fitted, summary] =
      gpu_fitted_to(row("burst", 24000, 10) + row("training", 40000, 10) + row("burst", 12000, 0));
  CHECK(fitted.gpu.tuning.at("sustained_efficiency") == to_3_percent(0.6));
  CHECK(summary.find("operators (left out)") != std::string::npos);
  CHECK_FAILS(UsageError, "line 2 is no row",
              gpu_fitted_to(row("burst", 1, 1) + row("slow", 1, 1)));
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

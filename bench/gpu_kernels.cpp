// Measures the bandwidth of Rankwise's kernels on the first GPU, as a share of a device-to-device
// copy's in the same run:
//
//   bench_gpu_kernels [--brief]
//
// A kernel's bytes are those that it reads and writes, and a norm reads its elements twice. Each
// figure is the median of 9 runs, which queue the work 5 times and then wait for the stream. With
// --brief, it only checks that everything runs.

#include <fmt/format.h>

#include <chrono>
#include <cstdio>
#include <functional>
#include <rankwise/rankwise.hpp>
#include <rankwise/train.hpp>

#include "median.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace {

using namespace rankwise;

const Device kGpu = Device::cuda(0);
constexpr int kManyTensors = 512;

class Meter {
 public:
  explicit Meter(bool brief)
      : elements_(brief ? 4 * kManyTensors : 128 << 20),
        runs_(brief ? 1 : 9),
        calls_(brief ? 1 : 5) {
    const Tensor from = filled(DType::Float32);
    const Tensor to = filled(DType::Float32);
    copy_ = bandwidth(8, [&] { to.copy_from(from); });
    fmt::print("{} elements; a copy moves {:.0f} GB/s, and the goal is a share of 0.90\n",
               elements_, copy_ / 1e9);
  }

  /// Zeros would take other paths through divisions and square roots than real data does.
  Tensor filled(DType dtype) const {
    const Tensor tensor = Tensor::zeros({elements_}, dtype, kGpu);
    const Tensor start = Tensor::zeros({kManyTensors});
    Random random;
    for (float& value : start.values<float>()) value = static_cast<float>(random.normal());
    tensor.slice(0, kManyTensors).copy_from(start.to(dtype));
    for (std::int64_t done = kManyTensors; done < elements_; done *= 2)
      tensor.slice(done, 2 * done).copy_from(tensor.slice(0, done));
    return tensor;
  }

  void report(const std::string& name, std::size_t bytes_per_element,
              const std::function<void()>& queue) const {
    fmt::print("  {:<36} {:.2f}\n", name, bandwidth(bytes_per_element, queue) / copy_);
  }

 private:
  double bandwidth(std::size_t bytes_per_element, const std::function<void()>& queue) const {
    std::vector<double> seconds;
    // The first run is not counted, because it loads the kernels.
    for (int run = -1; run < runs_; ++run) {
      Stream::current(kGpu).synchronize();
      const auto start = std::chrono::steady_clock::now();
      for (int call = 0; call < calls_; ++call) queue();
      Stream::current(kGpu).synchronize();
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
      if (run >= 0) seconds.push_back(time.count() / calls_);
    }
    return static_cast<double>(bytes_per_element * elements_) / median(seconds);
  }

  std::int64_t elements_;
  int runs_;
  int calls_;
  double copy_ = 0;
};

std::vector<Tensor> cut(const Tensor& whole, int parts) {
  return whole.reshape({parts, whole.numel() / parts}).unbind();
}

void measure_folds(const Meter& meter) {
  for (const DType dtype : {DType::Float32, DType::BFloat16, DType::Float16}) {
    const Tensor out = meter.filled(dtype);
    std::vector<Tensor> inputs;
    for (const std::size_t count : {2, 8, 16}) {
      while (inputs.size() < count) inputs.push_back(meter.filled(dtype));
      meter.report(fmt::format("sum of {}, {}", count, to_string(dtype)),
                   (count + 1) * size_of(dtype), [&] { fold(inputs, out, ReduceOp::Sum); });
    }
  }
}

void measure_conversions(const Meter& meter) {
  const Tensor wide = meter.filled(DType::Float32);
  const Tensor narrow = meter.filled(DType::BFloat16);
  meter.report("float32 to bfloat16", 6, [&] { convert(wide, narrow); });
  meter.report("bfloat16 to float32", 6, [&] { convert(narrow, wide); });
  meter.report("to(bfloat16), with its allocation", 6,
               [&] { std::ignore = wide.to(DType::BFloat16); });
}

void measure_norms(const Meter& meter, const ProcessGroup& world) {
  const Tensor norm = Tensor::zeros({}, DType::Float64, kGpu);
  for (const DType dtype : {DType::Float32, DType::BFloat16}) {
    const Tensor whole = meter.filled(dtype);
    for (const int parts : {1, kManyTensors}) {
      const std::vector<Tensor> shards = cut(whole, parts);
      meter.report(fmt::format("global_norm of {}, {}", parts, to_string(dtype)),
                   2 * size_of(dtype), [&] { global_norm(world, shards, norm); });
    }
  }
}

void measure_optimizers(const Meter& meter) {
  for (const int parts : {1, kManyTensors}) {
    const std::vector<Tensor> values = cut(meter.filled(DType::Float32), parts);
    const std::vector<Tensor> gradients = cut(meter.filled(DType::Float32), parts);
    train::Parameters model;
    for (int i = 0; i < parts; ++i) model.push_back({std::to_string(i), values[i], gradients[i]});
    train::AdamW adamw(model);
    meter.report(fmt::format("AdamW on {}", parts), 28, [&] { adamw.step(); });
    train::Sgd sgd(model, {.momentum = 0.9});
    meter.report(fmt::format("Sgd with momentum on {}", parts), 20, [&] { sgd.step(); });
  }
}

}  // namespace

int main(int argc, char** argv) {
  const bool brief = argc == 2 && argv[1] == std::string_view("--brief");
  if (argc != (brief ? 2 : 1)) {
    std::fputs("usage: bench_gpu_kernels [--brief]\n", stderr);
    return 2;
  }
  try {
    // On NCCL, the norm's collectives do not make the host wait.
    Config config;
    config.backend = "nccl";
    config.world_size = 1;
    run(config, [&](ProcessGroup& world) {
      const StreamScope scope(Stream::create(kGpu));
      const Meter meter(brief);
      measure_folds(meter);
      measure_conversions(meter);
      measure_norms(meter, world);
      measure_optimizers(meter);
    });
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "bench_gpu_kernels: %s\n", error.what());
    return 1;
  }
}

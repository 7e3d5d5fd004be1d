// Implements kernel_cost.hpp. docs/kernels.md explains the model. The constants here describe how
// the libraries' kernels are built, which is much the same on all GPUs.

#include "rankwise/detail/kernel_cost.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::sim {
namespace {

constexpr double kMicrosecond = 1e-6;
constexpr double kNanosecond = 1e-9;

struct Tile {
  double m;
  double n;
};

/// The library picks the fastest of its tiles for each product.
constexpr std::array<Tile, 12> kTiles{{{256, 128},
                                       {128, 256},
                                       {192, 128},
                                       {128, 192},
                                       {128, 128},
                                       {256, 64},
                                       {64, 256},
                                       {128, 64},
                                       {64, 128},
                                       {64, 64},
                                       {64, 16},
                                       {16, 64}}};
/// A tile with fewer multiplications for each element that it loads has to wait for its loads.
constexpr double kFullSpeedReuse = 54;
/// The share of the last wave's idle time that is lost. The library wins the rest back with tiles
/// of other sizes, and by sharing the last tiles out.
constexpr double kWaveLoss = 0.3;
/// A product with few tiles is split along k, into parts no shorter than this.
constexpr double kShortestSplit = 512;
/// Adding up those parts takes as long as this many empty kernels.
constexpr double kSplitLaunches = 3;
/// The fast kernels of a product need rows whose bytes are a multiple of this.
constexpr std::int64_t kVectorBytes = 16;
/// Moving single elements takes longer than moving vectors, by this fraction.
constexpr double kUnalignedTraffic = 1.5;
/// The rate of 8-bit products, relative to that of 16-bit ones. Their peak is twice as high.
constexpr double kFp8Speedup = 1.7;

/// Attention works on square blocks of this many queries and keys.
constexpr double kAttentionBlock = 128;
/// The memory-efficient kernel's rate of arithmetic, relative to that of FlashAttention-2.
constexpr double kMemoryEfficientRate = 0.55;

/// The share of the time that data in the cache saves.
constexpr double kCacheSaving = 0.55;
/// The driver copies this much pageable memory through a pinned buffer without waiting.
constexpr double kStagedBytes = 1 << 20;

double as_real(std::int64_t count) { return static_cast<double>(count); }
double width_of(DType dtype) { return static_cast<double>(size_of(dtype)); }
bool is_16_bit(DType dtype) { return dtype == DType::BFloat16 || dtype == DType::Float16; }
bool uses_tf32(const MatrixProduct& p) { return p.tf32 && p.dtype == DType::Float32; }

/// Returns how many elements the product can load at once, or nothing if that is a whole vector.
std::optional<double> narrow_loads(const MatrixProduct& product) {
  if (product.fp8 || (size_of(product.dtype) > 2 && !uses_tf32(product))) return std::nullopt;
  const std::int64_t vector = kVectorBytes / static_cast<std::int64_t>(size_of(product.dtype));
  const std::int64_t loaded =
      std::gcd(vector, product.alignment != 0 ? product.alignment : std::gcd(product.n, product.k));
  return loaded < vector ? std::optional(as_real(loaded)) : std::nullopt;
}

/// Returns the time of two things that overlap well, but not perfectly.
double overlapped(double a, double b) { return std::cbrt(a * a * a + b * b * b); }

}  // namespace

KernelModel::KernelModel(const Cluster& cluster)
    : KernelModel(cluster, detail::gpu_tuning_of(cluster)) {}

KernelModel::KernelModel(const Cluster& cluster, const detail::GpuTuning& tuning)
    : bandwidth_(cluster.gpu.bandwidth),
      host_bandwidth_(cluster.gpu.host_bandwidth),
      multiprocessors_(cluster.gpu.multiprocessors),
      is_ideal_(cluster.algorithms == Cluster::Algorithms::Ideal),
      tuning_(tuning) {
  const auto& flops = cluster.gpu.flops;
  for (std::size_t i = 0; i < peaks_.size(); ++i) {
    const auto found = flops.find(to_string(static_cast<DType>(i)));
    peaks_[i] = found != flops.end() ? found->second : flops.at("float32");
    // The tensor cores take 8-bit floats at twice the rate of bfloat16.
    if (found == flops.end() && detail::is_float8(static_cast<DType>(i)))
      peaks_[i] = 2 * peak(DType::BFloat16);
  }
}

double KernelModel::seconds(const Workload& workload) const {
  return (tuning_.launch + tuning_.gap) * kMicrosecond +
         std::visit([this](const auto& kernel) { return this->time_of(kernel); }, workload);
}

double KernelModel::tf32_peak() const {
  return std::max(peak(DType::BFloat16) / 2, peak(DType::Float32));
}

double KernelModel::rate_of(const MatrixProduct& product) const {
  const detail::GpuTuning& t = tuning_;
  const bool is_tf32 = uses_tf32(product);
  if (product.fp8) {
    return peak(DType::BFloat16) * (is_ideal_ ? 2 : kFp8Speedup) * t.product_efficiency *
           t.sustained_efficiency;
  }
  if (!is_tf32 && size_of(product.dtype) > 2) return peak(product.dtype) * t.float32_efficiency;

  const double top = is_tf32 ? tf32_peak() : peak(product.dtype);
  const double efficiency =
      (is_tf32 ? t.tf32_efficiency : t.product_efficiency) * t.sustained_efficiency;
  const std::optional<double> loaded = narrow_loads(product);
  if (!loaded) return top * efficiency;
  // Loads of two or four elements win back part of the loss.
  return top * std::min(efficiency, t.unaligned_efficiency * std::pow(*loaded, 0.75));
}

double KernelModel::tiled_time(const MatrixProduct& product, double rate, double bytes) const {
  const double m = as_real(product.m);
  const double n = as_real(product.n);
  const double k = as_real(product.k);
  const double batch = as_real(product.batch);
  const double latency = tuning_.product_latency * kMicrosecond;
  const double memory = bytes / (bandwidth_ * tuning_.product_memory_efficiency);
  if (is_ideal_ || m * n * batch == 0)
    return latency + std::max(2 * m * n * k * batch / rate, memory);

  // A tile's overhead is a time that grows with the bytes of its result, whatever the rate is.
  const double result_width = product.accumulates ? 4 : width_of(product.dtype);
  const double overhead = tuning_.tile_overhead * result_width / 2 *
                          std::min(1.0, rate / (peak(DType::BFloat16) * tuning_.product_efficiency *
                                                tuning_.sustained_efficiency));
  const double most_splits = std::max(1.0, std::floor(k / kShortestSplit));
  double arithmetic = HUGE_VAL;
  for (const Tile& tile : kTiles) {
    const double tiles = std::ceil(m / tile.m) * std::ceil(n / tile.n) * batch;
    const double splits = std::clamp(std::floor(multiprocessors_ / tiles), 1.0, most_splits);
    const double full = tiles * splits / multiprocessors_;
    const double waves = std::max(1.0, full + kWaveLoss * (std::ceil(full) - full));
    const double waiting = std::max(1.0, kFullSpeedReuse * (1 / tile.m + 1 / tile.n));
    const double one = 2 * tile.m * tile.n * (k / splits + overhead) * multiprocessors_ / rate;
    const double adding = splits > 1 ? kSplitLaunches * tuning_.launch * kMicrosecond : 0;
    arithmetic = std::min(arithmetic, waves * one * waiting + adding);
  }
  return latency + overlapped(arithmetic, memory);
}

double KernelModel::time_of(const MatrixProduct& product) const {
  const double width = width_of(product.dtype);
  const double factors = (as_real(product.m) + as_real(product.n)) * as_real(product.k);
  const double result = as_real(product.m) * as_real(product.n);
  const double bytes =
      factors * (product.fp8 ? 1 : width) + result * (product.accumulates ? 8 : width);
  const std::optional<double> loaded = is_ideal_ ? std::nullopt : narrow_loads(product);
  const double waste = loaded ? 1 + kUnalignedTraffic / *loaded : 1;
  return tiled_time(product, rate_of(product), as_real(product.batch) * bytes * waste);
}

double KernelModel::time_of(const Attention& attention) const {
  using Implementation = Attention::Implementation;
  const Attention& a = attention;
  const detail::GpuTuning& t = tuning_;
  const Implementation implementation =
      is_16_bit(a.dtype) ? a.implementation : Implementation::MemoryEfficient;
  const bool is_tuned = implementation == Implementation::Tuned;
  // float32 keeps its precision by three TF32 products in place of each one.
  double rate = (is_16_bit(a.dtype) ? peak(a.dtype) : tf32_peak() / 3) *
                (is_tuned ? t.attention_efficiency : t.flash2_efficiency);
  if (implementation == Implementation::MemoryEfficient && !is_ideal_) rate *= kMemoryEfficientRate;
  if (a.backward) rate *= t.attention_backward_efficiency;

  // The forward pass has two products, and the backward pass five. The softmax overlaps them.
  const double passes = a.backward ? 2.5 : 1;
  const double products = 4 * as_real(a.head_dim) * multiprocessors_ / rate;
  const double score =
      passes * std::hypot(products, t.attention_score * kNanosecond) / t.sustained_efficiency;

  const double queries = as_real(a.queries);
  const double keys = as_real(a.keys);
  const double heads = as_real(a.batch) * as_real(a.heads);
  const double vectors = heads * queries + as_real(a.batch) * as_real(a.kv_heads) * keys;
  const double bytes = (a.backward ? 5 : 2) * vectors * as_real(a.head_dim) * width_of(a.dtype);
  const double memory = bytes / (bandwidth_ * t.product_memory_efficiency);
  const double latency = t.attention_latency * kMicrosecond;
  if (is_ideal_) {
    const double masked = a.causal ? std::pow(std::min(queries, keys), 2) / 2 : 0;
    return latency + std::max(heads * (queries * keys - masked) * score / multiprocessors_, memory);
  }

  // A causal kernel skips the blocks above the diagonal, but computes those on it in full.
  const double rows = std::ceil(queries / kAttentionBlock);
  const double columns = std::ceil(keys / kAttentionBlock);
  const double diagonal = std::min(rows, columns);
  const double blocks = rows * columns - (a.causal ? diagonal * (diagonal - 1) / 2 : 0);
  const double shared = heads * blocks / multiprocessors_;
  // One multiprocessor does a whole row of blocks, so the others idle while the last rows end. A
  // tuned kernel starts the longest rows first, and splits the keys if there are few queries.
  const double longest = std::min(rows, columns);
  const double span =
      std::max(shared, longest) + (is_tuned ? 0.2 : 0.8) * std::min(shared, longest);
  const double filled = std::min(1.0, 2 * queries / kAttentionBlock);
  return latency + memory + span * filled * kAttentionBlock * kAttentionBlock * score;
}

double KernelModel::time_of(const Convolution& convolution) const {
  const Convolution& c = convolution;
  const std::int64_t groups = std::max<std::int64_t>(c.groups, 1);
  const std::int64_t inputs = c.input_channels / groups;
  const std::int64_t outputs = c.output_channels / groups;
  const std::int64_t pixels = c.batch * c.output_positions;
  const double results = as_real(pixels) * as_real(c.output_channels);
  const double bytes =
      width_of(c.dtype) *
      (as_real(c.batch) * as_real(c.input_positions) * as_real(c.input_channels) + results +
       as_real(c.output_channels) * as_real(inputs) * as_real(c.filter_positions));
  // A depthwise convolution has no product. Each thread reuses a load for about four taps.
  if (groups > 1 && inputs == 1) {
    return time_of(
        MemoryBound{bytes, MemoryBound::Kind::Strided, results * as_real(c.filter_positions) / 4});
  }

  // The library pads the channels to a multiple of eight, so the product is always aligned.
  const auto padded = [](std::int64_t channels) { return (channels + 7) / 8 * 8; };
  MatrixProduct product{.batch = groups, .dtype = c.dtype, .tf32 = c.tf32, .alignment = 8};
  const bool backward = c.pass == Convolution::Pass::InputGradient;
  product.m = pixels;
  product.n = padded(backward ? inputs : outputs);
  product.k = padded(backward ? outputs : inputs) * c.filter_positions;
  if (c.pass == Convolution::Pass::WeightGradient) std::swap(product.m, product.k);
  return tiled_time(product, rate_of(product) * tuning_.convolution_efficiency, bytes);
}

double KernelModel::time_of(const MemoryBound& kernel) const {
  using Kind = MemoryBound::Kind;
  const detail::GpuTuning& t = tuning_;
  const double filled = t.cache > 0 ? std::min(1.0, kernel.bytes / (t.cache * 1e6)) : 1;
  const double at_peak = kernel.bytes / bandwidth_ * (1 - kCacheSaving * (1 - filled * filled));
  switch (kernel.kind) {
    case Kind::Elementwise:
      break;
    case Kind::Strided: {
      const double elements = kernel.elements > 0 ? kernel.elements : kernel.bytes / 4;
      return std::hypot(at_peak / t.memory_efficiency,
                        elements * t.strided_element * kNanosecond / multiprocessors_);
    }
    case Kind::Reduction:
      return t.reduction_latency * kMicrosecond + at_peak / t.memory_efficiency;
    case Kind::Normalization:
      return t.launch * kMicrosecond + at_peak / t.normalization_efficiency;
    case Kind::Softmax:
      return t.launch * kMicrosecond + at_peak / t.softmax_efficiency;
    // An optimizer's tensors were last used long ago, so they are not in the cache.
    case Kind::MultiTensor:
      return kernel.bytes / (bandwidth_ * t.foreach_efficiency);
  }
  return at_peak / t.memory_efficiency;
}

double KernelModel::time_of(const Roofline& kernel) const {
  const double rate = rate_of({.dtype = kernel.dtype, .alignment = kVectorBytes});
  return std::max(kernel.flops / rate, time_of(MemoryBound{kernel.bytes}));
}

double KernelModel::time_of(const HostCopy& copy) const {
  const double slow = copy.is_pinned ? 0 : std::max(0.0, copy.bytes - kStagedBytes);
  return (slow / tuning_.pageable_copy_efficiency +
          (copy.bytes - slow) / tuning_.pinned_copy_efficiency) /
         host_bandwidth_;
}

}  // namespace rankwise::sim

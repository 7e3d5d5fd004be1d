// Eigen's bits depend on the alignment of a reduction's destination and on the cache sizes that it
// detects. Both are fixed here: every Tensor has aligned storage of its own, and the sizes are set.

#include "mlp.hpp"

#include <Eigen/Core>
#include <cmath>
#include <numeric>
#include <random>

namespace {

using Eigen::Index;
using Eigen::MatrixXf;
using rankwise::Tensor;
using rankwise::train::Parameters;

constexpr int kHidden = 128;
enum : std::uint8_t { kHiddenWeight, kHiddenBias, kOutputWeight, kOutputBias };

/// A weight [inputs, outputs] is the column-major matrix outputs x inputs; a bias is one column.
Eigen::Map<MatrixXf, Eigen::Aligned64> matrix(const Tensor& tensor) {
  const Index rows = tensor.shape()[tensor.shape().size() - 1];
  return {tensor.values<float>().data(), rows, tensor.numel() / rows};
}

void add_layer(Parameters& parameters, const std::string& name, int inputs, int outputs,
               std::mt19937_64& random) {
  const Tensor weight = Tensor::zeros({inputs, outputs});
  const float bound = std::sqrt(6.0F / static_cast<float>(inputs + outputs));
  // The standard fixes the generator's numbers, but not a distribution's.
  for (float& w : weight.values<float>()) {
    w = bound * (static_cast<float>(random() >> 40) * 0x1p-23F - 1);
  }
  parameters.push_back({name + ".weight", weight, Tensor::zeros(weight.shape())});
  parameters.push_back({name + ".bias", Tensor::zeros({outputs}), Tensor::zeros({outputs})});
}

/// One column for each image.
struct Activations {
  MatrixXf input;
  MatrixXf hidden;
  MatrixXf logits;
};

Activations forward(const Parameters& p, const Images& images,
                    std::span<const std::int64_t> indices) {
  using Image = Eigen::Map<const Eigen::Matrix<std::uint8_t, kPixels, 1>>;
  Activations a{.input = MatrixXf(kPixels, std::ssize(indices))};
  for (Index i = 0; i < a.input.cols(); ++i) {
    a.input.col(i) = Image(&images.pixels[indices[i] * kPixels]).cast<float>() / 255;
  }
  a.hidden.noalias() = matrix(p[kHiddenWeight].value) * a.input;
  a.hidden = (a.hidden.colwise() + matrix(p[kHiddenBias].value).col(0)).cwiseMax(0);
  a.logits.noalias() = matrix(p[kOutputWeight].value) * a.hidden;
  a.logits.colwise() += matrix(p[kOutputBias].value).col(0);
  return a;
}

/// Turns one image's logits into the loss's gradient by them, and returns the loss.
double cross_entropy(std::span<float> logits, int label) {
  const float highest = std::ranges::max(logits);
  const float chosen = logits[label] - highest;
  float total = 0;
  for (float& x : logits) total += x = std::exp(x - highest);
  for (float& x : logits) x /= total;
  logits[label] -= 1;
  return std::log(total) - chosen;
}

}  // namespace

Mlp::Mlp(std::uint64_t seed) {
  [[maybe_unused]] static const bool pinned = [] {
    Eigen::setCpuCacheSizes(32 << 10, 512 << 10, 8 << 20);
    return true;
  }();
  std::mt19937_64 random(seed);
  add_layer(parameters_, "hidden", kPixels, kHidden, random);
  add_layer(parameters_, "output", kHidden, kClasses, random);
}

double Mlp::backward(const Images& images, std::span<const std::int64_t> indices,
                     const std::function<void(const char*)>& ready) {
  Activations a = forward(parameters_, images, indices);
  double loss = 0;
  for (Index i = 0; i < a.logits.cols(); ++i) {
    loss += cross_entropy({a.logits.col(i).data(), kClasses}, images.labels[indices[i]]);
  }

  const auto finish_layer = [&](int weight, int bias, const MatrixXf& in, const MatrixXf& by_out) {
    matrix(parameters_[bias].gradient) = by_out.rowwise().sum();
    ready(parameters_[bias].name.c_str());
    matrix(parameters_[weight].gradient).noalias() = by_out * in.transpose();
    ready(parameters_[weight].name.c_str());
  };
  finish_layer(kOutputWeight, kOutputBias, a.hidden, a.logits);
  MatrixXf by_hidden = matrix(parameters_[kOutputWeight].value).transpose() * a.logits;
  by_hidden = (a.hidden.array() > 0).select(by_hidden, 0);
  finish_layer(kHiddenWeight, kHiddenBias, a.input, by_hidden);
  return loss;
}

double Mlp::accuracy(const Images& images) const {
  std::vector<std::int64_t> all(images.size());
  std::iota(all.begin(), all.end(), 0);
  const MatrixXf logits = forward(parameters_, images, all).logits;
  std::int64_t right = 0;
  for (Index i = 0; i < logits.cols(); ++i) {
    Index guess = 0;
    logits.col(i).maxCoeff(&guess);
    if (guess == images.labels[i]) ++right;
  }
  return static_cast<double>(right) / static_cast<double>(images.size());
}

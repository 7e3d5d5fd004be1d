// A small model that guesses a text's next byte from the two before it. It knows nothing of
// Rankwise, and stands for the model that you already have. docs/porting.md ports its trainer.

#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <span>
#include <string_view>
#include <vector>

struct Model {
  static constexpr int kBytes = 128;
  static constexpr std::string_view kText =
      "Each rank computes the gradient of its own samples. The ranks add up those gradients, and "
      "each then takes the same step, so that all of them keep the same weights.";
  static constexpr std::int64_t kSamples = kText.size() - 2;

  /// Returns the sum of the samples' losses, and adds its gradient to `gradients`.
  double backward(std::span<const std::int64_t> samples) {
    double loss = 0;
    for (const std::int64_t i : samples) {
      const std::array<int, 2> rows{kText[i] * kBytes, (kBytes + kText[i + 1]) * kBytes};
      std::array<float, kBytes> odds{};
      float sum = 0;
      for (int b = 0; b < kBytes; ++b)
        sum += odds[b] = std::exp(weights[rows[0] + b] + weights[rows[1] + b]);
      loss -= std::log(odds[kText[i + 2]] / sum);
      for (const int row : rows) {
        for (int b = 0; b < kBytes; ++b) gradients[row + b] += odds[b] / sum;
        gradients[row + kText[i + 2]] -= 1;
      }
    }
    return loss;
  }

  /// Prints the mean loss over the whole text. It changes the gradients.
  void report() {
    double loss = 0;
    for (std::int64_t i = 0; i < kSamples; ++i) loss += backward({&i, 1});
    std::printf("loss=%.4f exactly %a\n", loss / kSamples, loss / kSamples);
  }

  std::vector<float> weights = std::vector<float>(2 * kBytes * kBytes);
  std::vector<float> gradients = std::vector<float>(weights.size());
};

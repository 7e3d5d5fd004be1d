#pragma once

// The arithmetic of dense layers, on float32 tensors of the host that are aligned to 64 bytes.
// Activations have a row for each sample, and a weight is [inputs, outputs].

#include <cstdint>
#include <rankwise/tensor.hpp>
#include <span>

#include "dataset.hpp"

namespace dense {

using rankwise::Tensor;

/// Fills `out` with these images, from 0 to 1.
void load_pixels(const Images& images, std::span<const std::int64_t> indices, const Tensor& out);

void multiply(const Tensor& in, const Tensor& weight, const Tensor& out);
void add_bias(const Tensor& bias, const Tensor& out);
void relu(const Tensor& out);

// Each `by_x` is the loss's gradient by x. Those by parameters are sums over the samples.
void input_gradient(const Tensor& by_out, const Tensor& weight, const Tensor& by_in);
void weight_gradient(const Tensor& in, const Tensor& by_out, const Tensor& by_weight);
void bias_gradient(const Tensor& by_out, const Tensor& by_bias);
void relu_gradient(const Tensor& out, const Tensor& by_out);

/// Turns the logits into the gradient by them, and returns the sum of the losses.
double cross_entropy(const Tensor& logits, const Images& images,
                     std::span<const std::int64_t> indices);
std::int64_t count_right(const Tensor& logits, const Images& images,
                         std::span<const std::int64_t> indices);

}  // namespace dense

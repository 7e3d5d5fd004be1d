// The arithmetic of GPT-2, with no communication. Each function queues kernels on the current
// stream of its tensors' device, which is the host or a virtual GPU. Tensors are float32 or
// bfloat16, and activations have a row for each token. A variable `dx` is the gradient of the loss
// with respect to `x`. Kernels add to the gradients of weights, which may be float32 when all else
// is bfloat16.

#pragma once

#include <cstdint>
#include <rankwise/tensor.hpp>

namespace gpt {

using rankwise::Tensor;

/// Returns a matrix of zeros with the dtype and the device of `like`.
Tensor zeros(std::int64_t rows, std::int64_t columns, const Tensor& like);
Tensor zeros_like(const Tensor& like);
/// Adds `x` to `y`, and returns `y`.
Tensor add(const Tensor& y, const Tensor& x);

/// Returns x w + bias. The bias may be empty.
Tensor linear(const Tensor& x, const Tensor& w, const Tensor& bias = {});
/// Returns dy wᵀ.
Tensor input_gradient(const Tensor& dy, const Tensor& w);
/// Adds xᵀ dy to `dw`, and the rows of `dy` to `dbias`, unless that is empty.
void weight_gradient(const Tensor& x, const Tensor& dy, const Tensor& dw, const Tensor& dbias = {});

Tensor layer_norm(const Tensor& x, const Tensor& w, const Tensor& bias);
Tensor layer_norm_backward(const Tensor& x, const Tensor& w, const Tensor& dy, const Tensor& dw,
                           const Tensor& dbias);

Tensor gelu(const Tensor& x);
Tensor gelu_backward(const Tensor& x, const Tensor& dy);

/// Looks up the Int32 `ids` in a table that begins with the id `first`. Other ids give zeros.
Tensor embed(const Tensor& ids, const Tensor& table, std::int64_t first);
void embed_backward(const Tensor& ids, const Tensor& dy, const Tensor& dtable, std::int64_t first);

/// Returns a copy of the columns [begin, end).
Tensor columns(const Tensor& x, std::int64_t begin, std::int64_t end);
Tensor join_columns(const Tensor& left, const Tensor& right);

/// Causal attention, which takes the keys and values one block at a time, as FlashAttention does.
/// A block has a row for each query, with the keys and then the values. Within each sequence, query
/// i sees the block's rows before i, and also row i unless the block is `later`.
struct Attention {
  Attention(const Tensor& queries, std::int64_t sequence_length, std::int64_t head_width);

  /// Updates `y`, which is then the result over all blocks so far. The first block is not later.
  void forward(const Tensor& kv, bool first, bool later) const;
  /// Adds to `dq`, and sets `dkv`.
  void backward(const Tensor& kv, bool later, const Tensor& dy, const Tensor& dq,
                const Tensor& dkv) const;

  std::int64_t length;
  std::int64_t head_size;
  Tensor q;
  Tensor y;
  Tensor log_sums;  // The logarithm of the softmax's denominator, for each query and head.
};

/// Returns, for each row of a part of the logits, its log-sum-exp and its logit of the target. The
/// part begins with the id `first`.
Tensor logit_statistics(const Tensor& logits, const Tensor& targets, std::int64_t first);
/// Overwrites the part with its gradient, and adds the rows' losses to the Float64 `loss`.
/// `statistics` has those of all parts.
void cross_entropy(const Tensor& logits, const Tensor& targets, std::int64_t first,
                   const Tensor& statistics, const Tensor& loss);

/// Each token's likeliest experts under the softmax of the router's logits.
struct Choices {
  Tensor experts;  // Int32
  Tensor gates;    // Their probabilities.
};
Choices top_k(const Tensor& logits, std::int64_t k);
Tensor top_k_backward(const Tensor& logits, const Tensor& experts, const Tensor& dgates);

/// Sets `y` to the rows of `x`, each times its gate.
void gate(const Tensor& x, const Tensor& gates, const Tensor& y);
/// Returns dx, and sets `dgates`.
Tensor gate_backward(const Tensor& x, const Tensor& gates, const Tensor& dy, const Tensor& dgates);

}  // namespace gpt

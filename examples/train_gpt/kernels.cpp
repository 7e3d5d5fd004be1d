// Implements the kernels with Eigen. Each declares its name, what it reads, what it writes and what
// it computes, from which a virtual GPU finds races and predicts time. All compute in float32.

#include "kernels.hpp"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <rankwise/stream.hpp>

namespace gpt {
namespace {

using Eigen::Index;
using rankwise::BFloat16;
using rankwise::DType;
using rankwise::Kernel;
using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Row = Eigen::Array<float, 1, Eigen::Dynamic>;

constexpr float kNormEpsilon = 1e-5F;
constexpr float kGeluScale = 0.7978845608F;  // The root of 2 / pi.
constexpr float kGeluCubic = 0.044715F;

Index rows_of(const Tensor& x) { return x.shape()[0]; }
Index columns_of(const Tensor& x) {
  return std::accumulate(x.shape().begin() + 1, x.shape().end(), Index{1}, std::multiplies());
}

/// Shows a kernel's tensors as float32. One in bfloat16 is widened into a copy.
class Floats {
 public:
  Eigen::Map<Matrix> operator()(const Tensor& x) { return {data(x), rows_of(x), columns_of(x)}; }
  Eigen::Map<Row> flat(const Tensor& x) { return {data(x), x.numel()}; }
  Eigen::Map<Row> row(const Tensor& x, Index i) {
    return {data(x) + i * columns_of(x), columns_of(x)};
  }

  void round_back(const Tensor& x) {
    if (x.dtype() != DType::BFloat16) return;
    std::ranges::transform(std::span(data(x), x.numel()), x.values<BFloat16>().begin(),
                           [](float value) { return BFloat16(value); });
  }

 private:
  float* data(const Tensor& x) {
    if (x.dtype() != DType::BFloat16) return x.values<float>().data();
    const auto narrow = x.values<const BFloat16>();
    return wide_.try_emplace(x.data(), narrow.begin(), narrow.end()).first->second.data();
  }

  std::map<void*, std::vector<float>> wide_;
};

/// Queues a kernel, unless it has nothing to write. Empty tensors are left out of its declaration.
void launch(Kernel kernel, const std::function<void(Floats&)>& body,
            const rankwise::CallSite& site = std::source_location::current()) {
  // The bits of a product depend on these sizes. A small first cache makes Eigen add its terms in
  // short runs, which rounds less.
  [[maybe_unused]] static const bool pinned = [] {
    Eigen::setCpuCacheSizes(4 << 10, 512 << 10, 8 << 20);
    return true;
  }();
  const auto is_empty = [](const Tensor& x) { return x.numel() == 0; };
  std::erase_if(kernel.reads, is_empty);
  std::erase_if(kernel.writes, is_empty);
  if (kernel.writes.empty()) return;
  const auto in_floats = [&] {
    Floats m;
    body(m);
    for (const Tensor& x : kernel.writes) m.round_back(x);
  };
  rankwise::Stream::current(kernel.writes[0].device()).launch(kernel, in_floats, site);
}

/// Sets `unit` to the row with a mean of 0 and a variance of 1, and returns the factor.
float normalize(const Eigen::Map<Row>& x, Row& unit) {
  unit = x - x.mean();
  const float factor = 1 / std::sqrt(unit.square().mean() + kNormEpsilon);
  unit *= factor;
  return factor;
}

float log_sum_exp(const Eigen::Ref<const Row>& x) {
  const float highest = x.maxCoeff();
  return highest + std::log((x - highest).exp().sum());
}

/// Calls `visit(row, index)` for each row whose id lies among the `count` from `first` on.
void for_each_id(const Tensor& ids, Index first, Index count,
                 const std::function<void(Index, Index)>& visit) {
  const auto values = ids.values<const std::int32_t>();
  for (Index i = 0; i < ids.numel(); ++i) {
    if (values[i] >= first && values[i] < first + count) visit(i, values[i] - first);
  }
}

/// One head of one sequence.
struct Head {
  /// Returns its part of `x`. Values lie a query's width to the right of keys.
  auto of(Eigen::Map<Matrix> x, Index shift = 0) const {
    return Eigen::Map<Matrix, 0, Eigen::OuterStride<>>(&x(row, shift + index * size), length, size,
                                                       Eigen::OuterStride<>(x.cols()));
  }

  Index row;
  Index index;
  Index length;
  Index size;
};

std::vector<Head> heads_of(const Attention& a) {
  std::vector<Head> heads;
  for (Index row = 0; row < rows_of(a.q); row += a.length) {
    for (Index index = 0; index < columns_of(a.log_sums); ++index)
      heads.push_back({row, index, a.length, a.head_size});
  }
  return heads;
}

Kernel::Attention pass_of(const Attention& a, bool backward) {
  return {rows_of(a.q) / a.length,
          columns_of(a.log_sums),
          a.length,
          a.length,
          a.head_size,
          true,
          backward};
}

}  // namespace

Tensor zeros(std::int64_t rows, std::int64_t columns, const Tensor& like) {
  return Tensor::zeros({rows, columns}, like.dtype(), like.device());
}

Tensor zeros_like(const Tensor& like) {
  return Tensor::zeros(like.shape(), like.dtype(), like.device());
}

Tensor add(const Tensor& y, const Tensor& x) {
  launch({"add", {x, y}, {y}}, [&](Floats& m) { m.flat(y) += m.flat(x); });
  return y;
}

Tensor linear(const Tensor& x, const Tensor& w, const Tensor& bias) {
  const Tensor y = zeros(rows_of(x), columns_of(w), x);
  const Kernel::Product product{rows_of(x), columns_of(w), rows_of(w)};
  launch({.name = "linear", .reads = {x, w, bias}, .writes = {y}, .computes = product},
         [&](Floats& m) {
           if (bias.numel() > 0) m(y).rowwise() = m.flat(bias).matrix();
           m(y).noalias() += m(x) * m(w);
         });
  return y;
}

Tensor input_gradient(const Tensor& dy, const Tensor& w) {
  const Tensor dx = zeros(rows_of(dy), rows_of(w), dy);
  const Kernel::Product product{rows_of(dy), rows_of(w), columns_of(w)};
  launch({.name = "input gradient", .reads = {dy, w}, .writes = {dx}, .computes = product},
         [&](Floats& m) { m(dx).noalias() = m(dy) * m(w).transpose(); });
  return dx;
}

void weight_gradient(const Tensor& x, const Tensor& dy, const Tensor& dw, const Tensor& dbias) {
  const Kernel::Product product{rows_of(dw), columns_of(dw), rows_of(x)};
  launch({.name = "weight gradient", .reads = {x, dy, dw}, .writes = {dw}, .computes = product},
         [&](Floats& m) { m(dw).noalias() += m(x).transpose() * m(dy); });
  launch({"bias gradient", {dy}, {dbias}}, [&](Floats& m) {
    for (Index i = 0; i < rows_of(dy); ++i) m.flat(dbias) += m.row(dy, i);
  });
}

Tensor layer_norm(const Tensor& x, const Tensor& w, const Tensor& bias) {
  const Tensor y = zeros_like(x);
  const Kernel kernel{
      .name = "norm", .reads = {x, w, bias}, .writes = {y}, .computes = Kernel::Normalization()};
  launch(kernel, [&](Floats& m) {
    Row unit;
    for (Index i = 0; i < rows_of(x); ++i) {
      normalize(m.row(x, i), unit);
      m.row(y, i) = unit * m.flat(w) + m.flat(bias);
    }
  });
  return y;
}

Tensor layer_norm_backward(const Tensor& x, const Tensor& w, const Tensor& dy, const Tensor& dw,
                           const Tensor& dbias) {
  const Tensor dx = zeros_like(x);
  const Kernel kernel{.name = "norm backward",
                      .reads = {x, w, dy},
                      .writes = {dx, dw, dbias},
                      .computes = Kernel::Normalization()};
  launch(kernel, [&](Floats& m) {
    Row unit;
    Row dunit;
    for (Index i = 0; i < rows_of(x); ++i) {
      const float factor = normalize(m.row(x, i), unit);
      dunit = m.row(dy, i) * m.flat(w);
      m.row(dx, i) = factor * (dunit - dunit.mean() - unit * (dunit * unit).mean());
      m.flat(dw) += m.row(dy, i) * unit;
      m.flat(dbias) += m.row(dy, i);
    }
  });
  return dx;
}

Tensor gelu(const Tensor& x) {
  const Tensor y = zeros_like(x);
  launch({"gelu", {x}, {y}}, [&](Floats& m) {
    const auto v = m.flat(x);
    m.flat(y) = 0.5F * v * (1 + (kGeluScale * (v + kGeluCubic * v.cube())).tanh());
  });
  return y;
}

Tensor gelu_backward(const Tensor& x, const Tensor& dy) {
  const Tensor dx = zeros_like(x);
  launch({"gelu backward", {x, dy}, {dx}}, [&](Floats& m) {
    const auto v = m.flat(x);
    const Row t = (kGeluScale * (v + kGeluCubic * v.cube())).tanh();
    m.flat(dx) = m.flat(dy) * 0.5F *
                 (1 + t + v * (1 - t.square()) * kGeluScale * (1 + 3 * kGeluCubic * v.square()));
  });
  return dx;
}

Tensor embed(const Tensor& ids, const Tensor& table, std::int64_t first) {
  const Tensor y = zeros(ids.numel(), columns_of(table), table);
  launch({"embedding", {table, ids}, {y}}, [&](Floats& m) {
    for_each_id(ids, first, rows_of(table),
                [&](Index i, Index id) { m.row(y, i) = m.row(table, id); });
  });
  return y;
}

void embed_backward(const Tensor& ids, const Tensor& dy, const Tensor& dtable, std::int64_t first) {
  if (ids.numel() == 0) return;
  launch({"embedding backward", {dy, ids}, {dtable}}, [&](Floats& m) {
    for_each_id(ids, first, rows_of(dtable),
                [&](Index i, Index id) { m.row(dtable, id) += m.row(dy, i); });
  });
}

Tensor columns(const Tensor& x, std::int64_t begin, std::int64_t end) {
  const Tensor y = zeros(rows_of(x), end - begin, x);
  launch({"columns", {x}, {y}}, [&](Floats& m) { m(y) = m(x).middleCols(begin, end - begin); });
  return y;
}

Tensor join_columns(const Tensor& left, const Tensor& right) {
  const Tensor y = zeros(rows_of(left), columns_of(left) + columns_of(right), left);
  launch({"join columns", {left, right}, {y}}, [&](Floats& m) { m(y) << m(left), m(right); });
  return y;
}

Attention::Attention(const Tensor& queries, std::int64_t sequence_length, std::int64_t head_width)
    : length(sequence_length),
      head_size(head_width),
      q(queries),
      y(zeros_like(q)),
      log_sums(Tensor::zeros({rows_of(q), columns_of(q) / head_size}, DType::Float32, q.device())) {
}

void Attention::forward(const Tensor& kv, bool first, bool later) const {
  const float scale = 1 / std::sqrt(static_cast<float>(head_size));
  const Kernel kernel{.name = "attention",
                      .reads = {q, kv},
                      .writes = {y, log_sums},
                      .computes = pass_of(*this, false)};
  launch(kernel, [&](Floats& m) {
    Matrix p;
    for (const Head& head : heads_of(*this)) {
      p.noalias() = scale * head.of(m(q)) * head.of(m(kv)).transpose();
      for (Index i = 0; i < length; ++i) {
        auto seen = p.row(i).head(later ? i : i + 1).array();
        p.row(i).tail(length - seen.size()).setZero();
        if (seen.size() == 0) continue;
        float& log_sum = m(log_sums)(head.row + i, head.index);
        const float highest = first ? seen.maxCoeff() : std::max(seen.maxCoeff(), log_sum);
        const float earlier = first ? 0 : std::exp(log_sum - highest);
        seen = (seen - highest).exp();
        const float sum = earlier + seen.sum();
        seen /= sum;
        head.of(m(y)).row(i) *= earlier / sum;
        log_sum = highest + std::log(sum);
      }
      head.of(m(y)).noalias() += p * head.of(m(kv), columns_of(q));
    }
  });
}

void Attention::backward(const Tensor& kv, bool later, const Tensor& dy, const Tensor& dq,
                         const Tensor& dkv) const {
  const float scale = 1 / std::sqrt(static_cast<float>(head_size));
  const Kernel kernel{.name = "attention backward",
                      .reads = {q, kv, y, log_sums, dy},
                      .writes = {dq, dkv},
                      .computes = pass_of(*this, true)};
  launch(kernel, [&](Floats& m) {
    Matrix p;
    Matrix dscores;
    for (const Head& head : heads_of(*this)) {
      p.noalias() = scale * head.of(m(q)) * head.of(m(kv)).transpose();
      dscores.noalias() = head.of(m(dy)) * head.of(m(kv), columns_of(q)).transpose();
      for (Index i = 0; i < length; ++i) {
        auto seen = p.row(i).head(later ? i : i + 1).array();
        p.row(i).tail(length - seen.size()).setZero();
        seen = (seen - m(log_sums)(head.row + i, head.index)).exp();
        const float mean = head.of(m(dy)).row(i).dot(head.of(m(y)).row(i));
        dscores.row(i) = scale * p.row(i).array() * (dscores.row(i).array() - mean);
      }
      head.of(m(dq)).noalias() += dscores * head.of(m(kv));
      head.of(m(dkv)).noalias() = dscores.transpose() * head.of(m(q));
      head.of(m(dkv), columns_of(q)).noalias() = p.transpose() * head.of(m(dy));
    }
  });
}

Tensor logit_statistics(const Tensor& logits, const Tensor& targets, std::int64_t first) {
  const Tensor statistics = Tensor::zeros({rows_of(logits), 2}, DType::Float32, logits.device());
  const Kernel kernel{.name = "logit statistics",
                      .reads = {logits, targets},
                      .writes = {statistics},
                      .computes = Kernel::Softmax()};
  launch(kernel, [&](Floats& m) {
    for (Index i = 0; i < rows_of(logits); ++i) m(statistics)(i, 0) = log_sum_exp(m.row(logits, i));
    for_each_id(targets, first, columns_of(logits),
                [&](Index i, Index id) { m(statistics)(i, 1) = m(logits)(i, id); });
  });
  return statistics;
}

void cross_entropy(const Tensor& logits, const Tensor& targets, std::int64_t first,
                   const Tensor& statistics, const Tensor& loss) {
  if (targets.numel() == 0) return;
  launch({"cross-entropy", {logits, targets, statistics}, {logits, loss}}, [&](Floats& m) {
    for (Index i = 0; i < rows_of(logits); ++i) {
      const float log_sum = log_sum_exp(m(statistics).col(2 * i).transpose().array());
      loss.values<double>()[0] += log_sum - m(statistics).col(2 * i + 1).sum();
      m.row(logits, i) = (m.row(logits, i) - log_sum).exp();
    }
    for_each_id(targets, first, columns_of(logits),
                [&](Index i, Index id) { m(logits)(i, id) -= 1; });
  });
}

Choices top_k(const Tensor& logits, std::int64_t k) {
  const Tensor experts = Tensor::zeros({rows_of(logits), k}, DType::Int32, logits.device());
  const Tensor gates = zeros(rows_of(logits), k, logits);
  launch({"top k", {logits}, {experts, gates}}, [&](Floats& m) {
    for (Index i = 0; i < rows_of(logits); ++i) {
      Row p = (m.row(logits, i) - log_sum_exp(m.row(logits, i))).exp();
      for (Index choice = 0; choice < k; ++choice) {
        std::int32_t& best = experts.values<std::int32_t>()[i * k + choice];
        m(gates)(i, choice) = p.maxCoeff(&best);
        p[best] = -1;
      }
    }
  });
  return {experts, gates};
}

Tensor top_k_backward(const Tensor& logits, const Tensor& experts, const Tensor& dgates) {
  const Tensor dlogits = zeros_like(logits);
  const Index k = columns_of(experts);
  launch({"top k backward", {logits, experts, dgates}, {dlogits}}, [&](Floats& m) {
    for_each_id(experts, 0, columns_of(logits),
                [&](Index i, Index expert) { m(dlogits)(i / k, expert) = m.flat(dgates)[i]; });
    for (Index i = 0; i < rows_of(logits); ++i) {
      const Row p = (m.row(logits, i) - log_sum_exp(m.row(logits, i))).exp();
      m.row(dlogits, i) = p * (m.row(dlogits, i) - (p * m.row(dlogits, i)).sum());
    }
  });
  return dlogits;
}

void gate(const Tensor& x, const Tensor& gates, const Tensor& y) {
  launch({"gate", {x, gates}, {y}}, [&](Floats& m) {
    for (Index i = 0; i < rows_of(x); ++i) m.row(y, i) = m.row(x, i) * m.flat(gates)[i];
  });
}

Tensor gate_backward(const Tensor& x, const Tensor& gates, const Tensor& dy, const Tensor& dgates) {
  launch({"gate backward", {x, dy}, {dgates}}, [&](Floats& m) {
    for (Index i = 0; i < rows_of(x); ++i) m.flat(dgates)[i] = (m.row(x, i) * m.row(dy, i)).sum();
  });
  const Tensor dx = zeros_like(x);
  gate(dy, gates, dx);
  return dx;
}

}  // namespace gpt

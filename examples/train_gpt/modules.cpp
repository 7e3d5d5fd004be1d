// Implements the modules. Each function runs a forward pass and returns its backward pass, which
// gets the parameters anew, because sharding lends them for one pass only.

#include "modules.hpp"

#include <fmt/format.h>

#include <memory>
#include <span>

#include "kernels.hpp"

namespace gpt {
namespace {

namespace train = rankwise::train;
using Span = std::span<const train::Parameter>;

constexpr std::int64_t kExpertsPerToken = 2;

/// What all modules of a piece share.
struct Parallelism {
  rankwise::ProcessGroup tp_group;
  rankwise::ProcessGroup cp_group;
  train::TensorParallel tp;
  train::Ring ring;
  std::optional<train::ExpertParallel> ep;
};

/// A layer within a module. It uses two or four consecutive parameters.
struct Layer {
  Tensor y;
  std::function<Tensor(Span, const Tensor& dy)> backward;
};

Layer norm(Span p, const Tensor& x) {
  return {layer_norm(x, p[0].value, p[1].value), [x](Span q, const Tensor& dy) {
            return layer_norm_backward(x, q[0].value, dy, q[0].gradient, q[1].gradient);
          }};
}

/// Each rank computes some columns of the result. The ranks' gradients of `x` are summed while the
/// weight's gradient is computed.
Layer split_by_columns(Parallelism& with, Span p, const Tensor& x) {
  return {linear(x, p[0].value, p[1].value), [&with, x](Span q, const Tensor& dy) {
            Tensor dx = input_gradient(dy, q[0].value);
            rankwise::CommHandle sum = with.tp.icolumn_backward(dx, dx);
            weight_gradient(x, dy, q[0].gradient, q[1].gradient);
            sum.wait(rankwise::Stream::current(dx.device()));
            return dx;
          }};
}

/// Each rank computes one term of the result, and the first adds the bias.
Layer split_by_rows(Parallelism& with, Span p, const Tensor& x) {
  const Tensor y = linear(x, p[0].value, with.tp_group.rank() == 0 ? p[1].value : Tensor());
  with.tp.row_forward(y, y);
  return {y, [x](Span q, const Tensor& dy) {
            weight_gradient(x, dy, q[0].gradient, q[1].gradient);
            return input_gradient(dy, q[0].value);
          }};
}

Layer mlp(Parallelism& with, Span p, const Tensor& x) {
  const Layer up = split_by_columns(with, p, x);
  const Layer down = split_by_rows(with, p.subspan(2), gelu(up.y));
  return {down.y, [up, down = down.backward](Span q, const Tensor& dy) {
            return up.backward(q, gelu_backward(up.y, down(q.subspan(2), dy)));
          }};
}

/// The ranks of the ring take a sequence's tokens in turn, which gives them equal work. So another
/// rank's token i comes after this rank's token i if that rank is the higher.
Layer attention(Parallelism& with, Span p, const Tensor& x, std::int64_t length,
                std::int64_t head_size) {
  const Layer qkv = split_by_columns(with, p, x);
  const std::int64_t width = qkv.y.shape()[1] / 3;
  const Tensor kv = columns(qkv.y, width, 3 * width);
  const Attention heads(columns(qkv.y, 0, width), length, head_size);
  const int rank = with.cp_group.rank();
  with.ring.forward({kv}, [&](int owner, const auto& block) {
    heads.forward(block[0], owner == rank, owner > rank);
  });
  const Layer out = split_by_rows(with, p.subspan(2), heads.y);

  return {out.y, [=, &with, qkv = qkv.backward, out = out.backward](Span q, const Tensor& dy) {
            const Tensor dheads = out(q.subspan(2), dy);
            const Tensor dq = zeros_like(heads.q);
            const Tensor dkv = zeros_like(kv);
            with.ring.backward({kv}, {dkv}, [&](int owner, const auto& block, const auto& dblock) {
              heads.backward(block[0], owner > rank, dheads, dq, dblock[0]);
            });
            return qkv(q, join_columns(dq, dkv));
          }};
}

/// Computes x + inner(norm(x)).
Output residual(Span p, const Tensor& x, const std::function<Layer(Span, const Tensor&)>& inner) {
  const Layer first = norm(p, x);
  const Layer second = inner(p.subspan(2), first.y);
  return {{add(second.y, x)},
          [first = first.backward, second = second.backward](Span q, const Hidden& d) {
            return Hidden{add(first(q, second(q.subspan(2), d.x)), d.x)};
          }};
}

/// Chooses each token's experts, and sends them the token and its gate.
Output router(Parallelism& with, Span p, const Tensor& x) {
  train::ExpertParallel& ep = with.ep.value();
  const Layer normed = norm(p, x);
  const Tensor logits = linear(normed.y, p[2].value);
  const Choices choices = top_k(logits, std::min(kExpertsPerToken, logits.shape()[1]));
  const train::Routing routing = ep.route(choices.experts);
  const Hidden out{x, zeros(routing.rows(), x.shape()[1], x),
                   Tensor::zeros({routing.rows()}, x.dtype(), x.device()), routing};
  ep.dispatch(routing, normed.y, out.rows);
  ep.dispatch_choices(routing, choices.gates, out.gates);

  return {out, [=, &ep](Span q, const Hidden& d) {
            const Tensor dnormed = zeros_like(d.x);
            const Tensor dgates = zeros_like(choices.gates);
            ep.combine(routing, d.rows, dnormed);
            ep.combine_choices(routing, d.gates, dgates);
            const Tensor dlogits = top_k_backward(logits, choices.experts, dgates);
            weight_gradient(normed.y, dlogits, q[2].gradient);
            add(dnormed, input_gradient(dlogits, q[2].value));
            return Hidden{add(normed.backward(q, dnormed), d.x)};
          }};
}

/// Runs this rank's experts, each an MLP, and sends their results back to the tokens.
Output experts(Parallelism& with, Span p, const Hidden& in) {
  train::ExpertParallel& ep = with.ep.value();
  const train::Routing& routing = in.routing;
  const Tensor results = zeros_like(in.rows);
  std::vector<Layer> mlps;
  for (int e = 0; e < ep.local_experts(); ++e) {
    mlps.push_back(mlp(with, p.subspan(4 * e), routing.rows_of(e, in.rows)));
    gate(mlps[e].y, routing.rows_of(e, in.gates), routing.rows_of(e, results));
  }
  const Tensor y = zeros_like(in.x);
  ep.combine(routing, results, y);

  return {{add(y, in.x)}, [&ep, in, mlps](Span q, const Hidden& d) {
            Hidden din{d.x, zeros_like(in.rows), zeros_like(in.gates)};
            ep.dispatch(in.routing, d.x, din.rows);
            for (int e = 0; e < ep.local_experts(); ++e) {
              const auto own = [&](const Tensor& all) { return in.routing.rows_of(e, all); };
              const Tensor dy =
                  gate_backward(mlps[e].y, own(in.gates), own(din.rows), own(din.gates));
              own(din.rows).copy_from(mlps[e].backward(q.subspan(4 * e), dy));
            }
            return din;
          }};
}

/// Each rank has the part of the vocabulary that begins with the id `first`.
Output token_embedding(Parallelism& with, Span p, const Tensor& ids, std::int64_t first) {
  const Tensor y = embed(ids, p[0].value, first);
  with.tp.row_forward(y, y);
  return {{y}, [=](Span q, const Hidden& d) {
            embed_backward(ids, d.x, q[0].gradient, first);
            return Hidden{};
          }};
}

Output position_embedding(Span p, const Tensor& positions, const Tensor& x) {
  return {{add(embed(positions, p[0].value, 0), x)}, [positions](Span q, const Hidden& d) {
            embed_backward(positions, d.x, q[0].gradient, 0);
            return d;
          }};
}

/// The logits are x times the transposed embedding. No rank needs the other ranks' logits.
Output head(Parallelism& with, Span p, const Batch& batch, const Tensor& x, std::int64_t first) {
  const Tensor logits = input_gradient(x, p[0].value);
  if (!batch.targets) return {{logits}};
  const Tensor own = logit_statistics(logits, *batch.targets, first);
  const Tensor statistics =
      Tensor::zeros(own.shape().stacked(with.tp_group.size()), own.dtype(), own.device());
  with.tp_group.iallgather(own, statistics).wait(rankwise::Stream::current(own.device()));
  cross_entropy(logits, *batch.targets, first, statistics, batch.loss);
  return {{}, [&with, x, dlogits = logits](Span q, const Hidden& /*none*/) {
            const Tensor dx = linear(dlogits, q[0].value);
            with.tp.column_backward(dx, dx);
            weight_gradient(dlogits, x, q[0].gradient);
            return Hidden{dx};
          }};
}

std::vector<Weight> operator+(std::vector<Weight> a, const std::vector<Weight>& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

std::vector<Weight> norm_weights(const std::string& name, const Sizes& s) {
  return {{name + ".weight", {s.width}}, {name + ".bias", {s.width}}};
}

std::vector<Weight> attention_weights(const std::string& name, const Sizes& s) {
  const std::int64_t head_size = s.width / s.heads;
  return {{name + ".c_attn.weight", {s.width, 3, s.width}, 2, head_size, {s.width, 3 * s.width}},
          {name + ".c_attn.bias", {3, s.width}, 1, head_size, {3 * s.width}},
          {name + ".c_proj.weight", {s.width, s.width}, 0, head_size},
          {name + ".c_proj.bias", {s.width}}};
}

std::vector<Weight> mlp_weights(const std::string& name, const Sizes& s) {
  return {{name + ".c_fc.weight", {s.width, s.inner}, 1},
          {name + ".c_fc.bias", {s.inner}, 0},
          {name + ".c_proj.weight", {s.inner, s.width}, 0},
          {name + ".c_proj.bias", {s.width}}};
}

void add_layer(std::vector<Module>& modules, const std::string& name, const Sizes& s,
               const std::shared_ptr<Parallelism>& with) {
  modules.push_back({name + ".attn",
                     norm_weights(name + ".ln_1", s) + attention_weights(name + ".attn", s),
                     [=](Span p, const Batch& batch, const Hidden& in) {
                       return residual(p, in.x, [&](Span q, const Tensor& x) {
                         return attention(*with, q, x, batch.length, s.width / s.heads);
                       });
                     }});
  const std::vector<Weight> ln_2 = norm_weights(name + ".ln_2", s);
  if (!with->ep) {
    modules.push_back({name + ".mlp", ln_2 + mlp_weights(name + ".mlp", s),
                       [=](Span p, const Batch&, const Hidden& in) {
                         return residual(p, in.x, std::bind_front(mlp, std::ref(*with)));
                       }});
    return;
  }
  modules.push_back(
      {name + ".router",
       ln_2 + std::vector<Weight>{{name + ".mlp.router.weight", {s.width, s.experts}}},
       [=](Span p, const Batch&, const Hidden& in) { return router(*with, p, in.x); }});
  std::vector<Weight> own;
  for (int e = 0; e < with->ep->local_experts(); ++e)
    own =
        own + mlp_weights(fmt::format("{}.mlp.experts.{}", name, with->ep->first_expert() + e), s);
  modules.push_back({name + ".experts", own,
                     [=](Span p, const Batch&, const Hidden& in) { return experts(*with, p, in); },
                     Module::Kind::Experts});
}

}  // namespace

std::vector<Module> modules_of(const Sizes& sizes, const Layout& layout, int piece, int pieces) {
  const rankwise::Mesh& mesh = layout.mesh;
  const auto with = std::make_shared<Parallelism>(Parallelism{
      mesh["tp"], mesh["cp"], train::TensorParallel(mesh["tp"]), train::Ring(mesh["cp"])});
  if (sizes.experts > 0) with->ep.emplace(mesh["ep"], static_cast<int>(sizes.experts));
  const Weight wte{"wte.weight", {sizes.vocabulary, sizes.width}, 0};
  const std::int64_t first_id = with->tp.part(wte.whole, 0).corner[0];

  std::vector<Module> modules;
  if (piece == 0) {
    modules.push_back({"wte",
                       {wte},
                       [=](Span p, const Batch& batch, const Hidden&) {
                         return token_embedding(*with, p, batch.ids, first_id);
                       },
                       Module::Kind::Tied});
    modules.push_back({"wpe",
                       {{"wpe.weight", {sizes.positions, sizes.width}}},
                       [](Span p, const Batch& batch, const Hidden& in) {
                         return position_embedding(p, batch.positions, in.x);
                       }});
  }
  for (auto i = sizes.layers * piece / pieces; i < sizes.layers * (piece + 1) / pieces; ++i)
    add_layer(modules, fmt::format("h.{}", i), sizes, with);
  if (piece == pieces - 1) {
    modules.push_back(
        {"ln_f", norm_weights("ln_f", sizes), [](Span p, const Batch&, const Hidden& in) {
           const Layer layer = norm(p, in.x);
           return Output{{layer.y}, [backward = layer.backward](Span q, const Hidden& d) {
                           return Hidden{backward(q, d.x)};
                         }};
         }});
    modules.push_back({"wte",
                       {wte},
                       [=](Span p, const Batch& batch, const Hidden& in) {
                         return head(*with, p, batch, in.x, first_id);
                       },
                       Module::Kind::Tied});
  }
  return modules;
}

}  // namespace gpt

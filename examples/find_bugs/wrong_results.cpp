// These mistakes silently give wrong numbers on a real cluster. docs/gallery.md quotes this file.

#include <algorithm>
#include <numeric>

#include "gallery.hpp"

using namespace rankwise;

/// The same calls in another order
///
/// Rank 2 would add its accuracy to the others' loss. The shapes match, but the names do not.
void swapped_calls(bool fixed) {
  simulate(4, [&](ProcessGroup& world) {
    std::vector metrics{Tensor::full({}, 1.0F).named("loss"),
                        Tensor::full({}, 0.5F).named("accuracy")};
    if (!fixed && world.rank() == 2) std::ranges::reverse(metrics);
    for (const Tensor& metric : metrics) world.allreduce(metric);
  });
}

/// An alltoall that guesses what will come
///
/// Each rank sends its own numbers of tokens, and wrongly expects to receive the same numbers.
void guessed_counts(bool fixed) {
  simulate(2, [&](ProcessGroup& world) {
    Rows sent{1 + world.rank(), 3};
    Rows expected = sent;
    if (fixed) world.alltoall(Tensor::wrap(std::span(sent)), Tensor::wrap(std::span(expected)));
    const auto tokens = [](const Rows& rows) {
      return Tensor::zeros({std::reduce(rows.begin(), rows.end()), 512});
    };
    world.alltoall(tokens(sent), tokens(expected), sent, expected);
  });
}

/// A buffer that is used again too soon
///
/// Rank 0 changes a buffer that is still being sent, so rank 1 may get the old or the new value.
void reused_buffer(bool fixed) {
  simulate(2, [&](ProcessGroup& world) {
    std::vector<float> activations(256, 1);
    const Tensor view = Tensor::wrap(std::span(activations));
    if (world.rank() == 1) return world.recv(view, 0);
    CommHandle sent = world.isend(view, 1);
    if (fixed) sent.wait();
    activations[7] = 2;
    sent.wait();
  });
}

/// A result that is read before the wait
///
/// On a fast network, the result has often arrived by then. On the simulator it is NaN until the
/// wait, and `check_finite` reports the first collective that the NaN goes into.
void early_read(bool fixed) {
  simulate(Config::parse(R"({"world_size": 4, "check_finite": true})"), [&](ProcessGroup& world) {
    const Tensor gradient = Tensor::full({64}, 1.0F);
    CommHandle reduced = world.iallreduce(gradient);
    if (fixed || world.rank() != 2) reduced.wait();
    const float first = gradient.values<float>()[0];
    world.allreduce(Tensor::full({}, first * first).named("norm"));
  });
}

/// Replicas that drift apart
///
/// The last rank clips its weights, and the others do not.
void drifting_replicas(bool fixed) {
  simulate(8, [&](ProcessGroup& world) {
    const Tensor weights = Tensor::from(std::vector{0.25F, -0.5F, 1.5F}).named("weights");
    if (fixed || world.rank() == world.size() - 1) {
      for (float& weight : weights.values<float>()) weight = std::clamp(weight, -1.0F, 1.0F);
    }
    require_same(world, weights);
  });
}

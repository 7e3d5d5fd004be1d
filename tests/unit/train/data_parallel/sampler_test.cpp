// Tests that Sampler yields each sample once in an epoch, shuffles uniformly and keeps
// its position.

#include <numeric>
#include <rankwise/train.hpp>

#include "scratch.hpp"
#include "testing.hpp"

namespace rankwise::test {
namespace {

using train::Sampler;
using Indices = std::vector<std::int64_t>;

Indices epoch_of(const Sampler& sampler, int epoch, int parts) {
  Indices all;
  for (std::int64_t step = 0; step < sampler.steps_per_epoch(); ++step) {
    for (int part = 0; part < parts; ++part) {
      std::ranges::copy(sampler.batch(epoch, step, part, parts), std::back_inserter(all));
    }
  }
  return all;
}

TEST_CASE("an epoch holds each sample once, in an order that the parts do not change") {
  for (const int samples : {1, 2, 10, 16, 17, 1000}) {
    const Sampler sampler({.samples = samples, .batch_size = 7, .seed = 3});
    Indices order = epoch_of(sampler, 0, 1);
    for (const int parts : {3, 5, 8}) CHECK(epoch_of(sampler, 0, parts) == order);
    std::ranges::sort(order);
    Indices each(samples);
    std::iota(each.begin(), each.end(), 0);
    CHECK(order == each);
  }
}

TEST_CASE("a short batch is neither padded nor dropped") {
  const Sampler sampler({.samples = 10, .batch_size = 3, .shuffle = false});
  CHECK(sampler.steps_per_epoch() == 4);
  CHECK(sampler.batch(0, 3, 0, 3) == Indices{9});
  CHECK(sampler.batch(0, 3, 1, 3).empty());
  CHECK_FAILS(UsageError, "an epoch has 4 steps", sampler.batch(0, 4));
  CHECK_FAILS(UsageError, "no part 3 of 3", sampler.batch(0, 0, 3, 3));
  CHECK_FAILS(UsageError, "above 0", Sampler({.samples = 10}));
}

TEST_CASE("drop_last leaves out the short batch, and no full one") {
  for (const int samples : {9, 10, 11}) {
    const Sampler whole({.samples = samples, .batch_size = 3});
    Sampler sampler({.samples = samples, .batch_size = 3, .drop_last = true});
    CHECK(sampler.steps_per_epoch() == 3);
    CHECK_FAILS(UsageError, "an epoch has 3 steps", sampler.batch(0, 3));
    for (int step = 0; step < 7; ++step, sampler.advance())
      CHECK(sampler.current() == whole.batch(step / 3, step % 3));
  }
  CHECK_FAILS(UsageError, "its 2 samples are fewer than its batch_size of 3",
              Sampler({.samples = 2, .batch_size = 3, .drop_last = true}));
}

TEST_CASE("with drop_last, a run that resumes with another batch size gets no short batch") {
  const Scratch scratch;
  simulate(1, [&](ProcessGroup& world) {
    train::Checkpoints checkpoints(world, scratch / "run");
    Sampler saved({.samples = 10, .batch_size = 7, .shuffle = false});
    saved.advance();
    checkpoints.save(1, saved.state());
    const auto next_batches = [&](int batch_size) {
      Sampler sampler(
          {.samples = 10, .batch_size = batch_size, .shuffle = false, .drop_last = true});
      checkpoints.load_latest(sampler.state());
      const std::pair first(sampler.epoch(), sampler.current());
      sampler.advance();
      return std::vector{first, {sampler.epoch(), sampler.current()}};
    };
    using Batches = std::vector<std::pair<std::int64_t, Indices>>;
    CHECK(next_batches(2) == Batches{{0, {7, 8}}, {1, {0, 1}}});
    CHECK(next_batches(3) == Batches{{0, {7, 8, 9}}, {1, {0, 1, 2}}});
    CHECK(next_batches(4) == Batches{{1, {0, 1, 2, 3}}, {1, {4, 5, 6, 7}}});
  });
}

TEST_CASE("orders differ by epoch and seed, and each sample is as likely in each place") {
  const Sampler sampler({.samples = 10, .batch_size = 10});
  CHECK(sampler.batch(0, 0) != sampler.batch(1, 0));
  CHECK(sampler.batch(1, 0) != Sampler({.samples = 10, .batch_size = 10, .seed = 1}).batch(0, 0));
  std::vector<int> counts(100);
  for (int epoch = 0; epoch < 10'000; ++epoch) {
    const Indices order = sampler.batch(epoch, 0);
    for (std::size_t place = 0; place < 10; ++place) ++counts[10 * place + order[place]];
  }
  CHECK(std::ranges::min(counts) > 880);  // 1000, with a standard deviation of 30.
  CHECK(std::ranges::max(counts) < 1120);
}

TEST_CASE("its place moves through an epoch and into the next") {
  Sampler sampler({.samples = 5, .batch_size = 2});
  for (int step = 0; step < 7; ++step, sampler.advance()) {
    CHECK(sampler.epoch() == step / 3);
    CHECK(sampler.current() == sampler.batch(step / 3, step % 3));
  }
}

TEST_CASE("a huge data set needs no memory") {
  const Sampler sampler({.samples = INT64_MAX, .batch_size = 4});
  CHECK(sampler.batch(0, sampler.steps_per_epoch() - 1).size() == 3);
}

}  // namespace
}  // namespace rankwise::test

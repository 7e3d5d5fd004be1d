// Random correct programs give the same bits on every backend. A failure is shrunk, and printed
// with its seed; RC_PARAMS="seed=7 max_success=1000" explores others.

#include <rapidcheck.h>

#include <cstdlib>
#include <numeric>
#include <random>

#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("property");

/// A program is a list of seeds. Each gives one step, the same on every rank.
using Program = std::vector<std::uint32_t>;

/// One rank's run of a program.
class Player {
 public:
  explicit Player(const ProcessGroup& world) : world_(world), groups_{world} {}

  std::vector<Tensor> play(const Program& program) {
    for (const std::uint32_t seed : program) step(seed);
    for (CommHandle& handle : in_flight_) handle.wait();
    return outputs_;
  }

 private:
  int draw(int below) { return static_cast<int>(random_() % below); }

  Tensor input(std::int64_t rows) {
    return sample(dtype_, {rows, width_}, random_() + world_.rank());
  }
  Tensor output(std::int64_t rows) { return outputs_.emplace_back(input(rows)); }

  void step(std::uint32_t seed) {
    random_.seed(seed);
    const ProcessGroup group = groups_[draw(static_cast<int>(groups_.size()))];
    if (draw(8) == 0) {
      std::mt19937 own(seed + world_.rank());
      const int color = static_cast<int>(own() % 2);
      groups_.push_back(group.split(color, static_cast<int>(own() % 3)).value());
      return;
    }
    if (draw(3) == 0) return add_call(group, group);
    Batch batch(group);
    for (int calls = 1 + draw(3); calls > 0; --calls) add_call(group, batch);
    in_flight_.push_back(batch.submit());
    // Each rank waits for its calls at other times.
    CommHandle& chosen = in_flight_[(random_() + world_.rank()) % in_flight_.size()];
    (seed + world_.rank()) % 3 == 0 ? chosen.wait() : void(chosen.test());
  }

  /// To a Batch; or to the group itself, as a blocking call.
  template <class Target>
  void add_call(const ProcessGroup& group, Target& target) {
    const int n = group.size();
    const int me = group.rank();
    dtype_ = all_dtypes()[draw(12)];
    ReduceOp op = ReduceOp::Avg;
    do {
      op = all_ops()[draw(10)];
    } while (!is_defined(op, dtype_));
    width_ = draw(6) == 0 ? 3000 + draw(9000) : draw(5);
    const std::int64_t rows = draw(7);
    const int root = draw(n);
    const int twist = draw(100);
    const auto between = [&](int from, int to) { return (from * 5 + to * 3 + twist) % 4; };
    Rows uneven;
    Rows send_rows;
    Rows recv_rows;
    for (int other = 0; other < n; ++other) {
      uneven.push_back(between(other, 0));
      send_rows.push_back(between(me, other));
      recv_rows.push_back(between(other, me));
    }
    const auto total = [](const Rows& counts) { return std::reduce(counts.begin(), counts.end()); };

    const std::array<std::function<void()>, 15> calls{
        [&] { target.allreduce(output(rows), op); },
        [&] { target.reduce(output(rows), op, root); },
        [&] { target.broadcast(output(rows), root); },
        [&] { target.allgather(input(rows), output(n * rows)); },
        [&] { target.allgather(input(uneven[me]), output(total(uneven)), uneven); },
        [&] { target.reduce_scatter(input(n * rows), output(rows), op); },
        [&] { target.reduce_scatter(input(total(uneven)), output(uneven[me]), uneven, op); },
        [&] { target.gather(input(rows), output(n * rows), root); },
        [&] { target.scatter(input(n * rows), output(rows), root); },
        [&] { target.alltoall(input(n * rows), output(n * rows)); },
        [&] {
          target.alltoall(input(total(send_rows)), output(total(recv_rows)), send_rows, recv_rows);
        },
        [&] { target.barrier(); },
        [&] {
          const Tensor whole = output(n * rows);
          target.reduce_scatter(whole, whole.slice(me * rows, (me + 1) * rows), op);
        },
        [&] {
          const Tensor whole = output(n * rows);
          target.alltoall(whole, whole);
        },
        [&] {
          if (root == 0) return;
          in_flight_.push_back(group.isend(input(rows), (me + root) % n));
          target.recv(output(rows), (me + n - root) % n);
        }};
    calls.at(draw(calls.size()))();
  }

  ProcessGroup world_;
  std::vector<ProcessGroup> groups_;
  std::mt19937 random_;
  DType dtype_ = DType::Float32;
  int width_ = 0;
  std::vector<Tensor> outputs_;
  std::vector<CommHandle> in_flight_;
};

std::vector<std::vector<Tensor>> outputs_on(const std::string& backend, int size,
                                            const Program& program) {
  std::vector<std::vector<Tensor>> outputs(size);
  run(world_of(backend, size),
      [&](ProcessGroup& world) { outputs[world.rank()] = Player(world).play(program); });
  return outputs;
}

TEST_CASE("random programs give the simulator's bits on every backend") {
  setenv("RC_PARAMS", "seed=1 max_success=100 max_size=30", /*replace=*/0);
  CHECK(rc::check([] {
    const int size = *rc::gen::resize(100, rc::gen::inRange(1, 9));
    const auto program =
        *rc::gen::container<Program>(rc::gen::resize(100, rc::gen::arbitrary<std::uint32_t>()));
    const auto expected = outputs_on("sim", size, program);
    for (const char* backend : {"tcp", "sim-transfers"}) {
      const auto outputs = outputs_on(backend, size, program);
      for (int rank = 0; rank < size; ++rank) {
        RC_ASSERT(std::ranges::equal(outputs[rank], expected[rank], same_bits));
      }
    }
  }));
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

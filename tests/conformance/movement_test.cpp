// These tests check barrier and the collectives that move data without reducing it, for every dtype
// and root, and for uneven and empty tensors. They run on the backend that --backend names.

#include <atomic>
#include <numeric>

#include "rankwise/detail/collectives/thresholds.hpp"
#include "testing.hpp"

namespace rankwise::test {
namespace {

Tensor blank(const Tensor& like) { return sample(like.dtype(), like.shape(), 999'999); }

/// Checks the collectives that have a root, at every root. `parts[r]` is rank r's tensor, and
/// `whole` holds all of them.
void check_rooted(const ProcessGroup& world, const std::vector<Tensor>& parts,
                  const Tensor& whole) {
  const Tensor& mine = parts[world.rank()];
  const Tensor data = mine.clone();
  for (int root = 0; root < world.size(); ++root) {
    INFO("root ", root);
    world.scatter(world.rank() == root ? whole : Tensor(), data, root);
    CHECK(same_bits(data, mine));

    world.broadcast(data, root);
    CHECK(same_bits(data, parts[root]));

    const std::optional<Tensor> gathered = world.gather(mine, root);
    CHECK(gathered.has_value() == (world.rank() == root));
    if (gathered) CHECK(same_bits(*gathered, whole.reshape(mine.shape().stacked(world.size()))));
  }
}

void check_allgather(const ProcessGroup& world, const Tensor& mine, const Tensor& whole) {
  CHECK(same_bits(world.allgather(mine), whole.reshape(mine.shape().stacked(world.size()))));

  const Tensor out = Tensor::zeros(whole.shape(), whole.dtype());
  const Tensor own_slot = share(out, Rows(world.size(), mine.shape()[0]), world.rank());
  own_slot.copy_from(mine);
  world.allgather(own_slot, out);
  CHECK(same_bits(out, whole));
}

/// Checks an alltoall in which rank a sends `rows(a, b)` rows to rank b.
void check_alltoall(int size, DType dtype, bool even, const std::function<int(int, int)>& rows) {
  run(world_of(size), [&](ProcessGroup& world) {
    const auto piece = [&](int from, int to) {
      return sample(dtype, {rows(from, to), 2}, from * size + to);
    };
    std::vector<Tensor> sent;
    std::vector<Tensor> expected;
    Rows send_rows;
    Rows recv_rows;
    for (int other = 0; other < size; ++other) {
      send_rows.push_back(sent.emplace_back(piece(world.rank(), other)).shape()[0]);
      recv_rows.push_back(expected.emplace_back(piece(other, world.rank())).shape()[0]);
    }
    const Tensor in = concatenated(sent);
    const Tensor out = blank(concatenated(expected));
    world.alltoall(in, out, send_rows, recv_rows);
    CHECK(same_bits(out, concatenated(expected)));
    if (!even) return;

    // Only the even ranks work in place.
    const Tensor place = world.rank() % 2 == 0 ? in : blank(in);
    world.alltoall(in, place);
    CHECK(same_bits(place, out));
  });
}

void check_movement(int size, DType dtype, const Shape& shape) {
  const std::vector<Tensor> parts = samples(size, dtype, shape);
  const Tensor whole = concatenated(parts);
  run(world_of(size), [&](ProcessGroup& world) {
    INFO(to_string(parts[0]), " on rank ", world.rank(), " of ", size);
    check_rooted(world, parts, whole);
    check_allgather(world, parts[world.rank()], whole);
  });
}

TEST_CASE("every dtype moves unchanged, NaN payloads too") {
  for (const DType dtype : all_dtypes()) {
    check_movement(3, dtype, {200, 3});
    check_alltoall(3, dtype, true, [](int, int) { return 100; });
  }
}

TEST_CASE("every byte of an 8-bit float passes transfers, uneven calls and symmetric memory") {
  run(gpu_world(2), [](ProcessGroup& world) {
    const int other = 1 - world.rank();
    for (const DType dtype : {DType::Float8E4M3, DType::Float8E5M2}) {
      const auto bytes_of = [&](int rank) {
        const Tensor all = Tensor::zeros({256}, dtype);
        auto* bytes = static_cast<std::uint8_t*>(all.data());
        std::iota(bytes, bytes + 256, static_cast<std::uint8_t>(rank));
        return all;
      };
      const auto is_others = [&](const Tensor& got) {
        return same_bits(got.to(Device::cpu()), bytes_of(other));
      };
      const Tensor own = bytes_of(world.rank()).to(world.device());
      CHECK(is_others(exchange(world, own, other)));
      CHECK(is_others(world.allgather(own).unbind()[other]));

      const Tensor out = Tensor::zeros({256}, dtype, world.device());
      const Rows rows{256 * world.rank(), 256 * other};
      world.alltoall(own, out, rows, rows);
      CHECK(is_others(out));

      const SymmetricMemory memory(world, {256}, dtype);
      memory.put(own, other);
      memory.signal(other);
      memory.wait(other);
      CHECK(is_others(memory.tensor()));
    }
  });
}

TEST_CASE("every root, at counts around the world's size and past the thresholds") {
  for (const int size : kWorldSizes) {
    const auto tree = static_cast<int>(detail::kTreeLimitBytes / 4);
    for (const int count : {0, 1, size - 1, size + 1, tree, tree + 1}) {
      check_movement(size, DType::Int32, {count});
    }
    const auto chunk = static_cast<int>(detail::chunk_bytes(size) / 16);
    for (const int rows : {0, 1, size - 1, size + 1, chunk + 1}) {
      check_alltoall(size, DType::Int64, true, [&](int, int) { return rows; });
    }
  }
}

TEST_CASE("parts too large for any backend to send ahead of their receives") {
  check_movement(3, DType::Int64, {600'000});
}

TEST_CASE("alltoall with uneven splits") {
  for (const int size : kWorldSizes) {
    check_alltoall(size, DType::Int16, false, [](int from, int to) { return (from + 2 * to) % 4; });
  }
  const auto chunk = static_cast<int>(detail::chunk_bytes(3) / 16);
  check_alltoall(3, DType::Int64, false, [&](int from, int to) { return from * chunk + to; });
  check_alltoall(4, DType::Int32, false,
                 [](int from, int to) { return from == 2 || to == 2 ? 0 : 1; });
}

TEST_CASE("allgather with uneven rows") {
  run(world_of(3), [](ProcessGroup& world) {
    const std::vector<std::vector<int>> parts{{}, {1}, {2, 3}};
    const Tensor out = Tensor::zeros({3}, DType::Int32);
    world.allgather(Tensor::from(parts[world.rank()]), out, {0, 1, 2});
    CHECK(out.to_vector<int>() == std::vector{1, 2, 3});
  });
  for (const int size : kWorldSizes) {
    Rows rows(size);
    std::vector<Tensor> parts(size);
    for (int rank = 0; rank < size; ++rank) {
      rows[rank] = (rank + 2) % 3;
      parts[rank] = sample(DType::BFloat16, {rows[rank], 5}, rank);
    }
    run(world_of(size), [&](ProcessGroup& world) {
      const Tensor out = blank(concatenated(parts));
      const Tensor own_slot = share(out, rows, world.rank());
      own_slot.copy_from(parts[world.rank()]);
      world.allgather(own_slot, out, rows);
      CHECK(same_bits(out, concatenated(parts)));
    });
  }
}

TEST_CASE("scalars stack, and stacks split into scalars") {
  run(world_of(3), [](ProcessGroup& world) {
    const Tensor all = world.allgather(Tensor::full({}, world.rank() + 1));
    CHECK(same_bits(all, tensor({1, 2, 3})));
    const Tensor one = Tensor::zeros({}, DType::Int32);
    world.reduce_scatter(all, one);
    CHECK(one.to_vector<int>() == std::vector{3 * (world.rank() + 1)});
    world.scatter(all, one, 2);
    CHECK(one.to_vector<int>() == std::vector{world.rank() + 1});
  });
}

TEST_CASE("every call takes an empty tensor with a null pointer") {
  run(world_of(4), [](ProcessGroup& world) {
    const Tensor one = Tensor::wrap(nullptr, {1, 0, 2}, DType::Float32, Device::cpu());
    const Tensor four = Tensor::wrap(nullptr, {4, 0, 2}, DType::Float32, Device::cpu());
    world.allreduce(one);
    world.reduce(one, ReduceOp::Max, 1);
    world.broadcast(one, 2);
    CHECK(world.allgather(one).shape() == Shape{4, 1, 0, 2});
    CHECK(world.reduce_scatter(four).shape() == Shape{1, 0, 2});
    world.gather(one, four, 3);
    world.scatter(four, one, 0);
    world.alltoall(four, four);
    world.alltoall(four, four, {1, 1, 1, 1}, {1, 1, 1, 1});
    world.rank() % 2 == 0 ? world.send(one, world.rank() + 1) : world.recv(one, world.rank() - 1);

    const Tensor sum = Tensor::full({}, world.rank() + 1);
    world.allreduce(sum);
    CHECK(sum.to_vector<int>() == std::vector{10});
  });
}

TEST_CASE("no rank leaves a barrier before all have entered") {
  if (!one_process()) return;
  for (const int size : kWorldSizes) {
    std::atomic<int> entered = 0;
    run(world_of(size), [&](ProcessGroup& world) {
      for (int round = 1; round <= 20; ++round) {
        ++entered;
        round % 2 == 0 ? world.barrier() : world.ibarrier().wait();
        CHECK(entered >= round * size);
      }
    });
  }
}

}  // namespace
}  // namespace rankwise::test

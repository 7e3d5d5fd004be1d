// These mistakes hang a real cluster. docs/gallery.md quotes this file, with its line numbers.

#include "gallery.hpp"

using namespace rankwise;

/// Both sides send first
///
/// On a real cluster, this works while the messages fit into a buffer, and hangs once they grow.
void both_send_first(bool fixed) {
  simulate(8, [&](ProcessGroup& world) {
    const Tensor mine = Tensor::zeros({1024});
    const Tensor theirs = Tensor::zeros({1024});
    if (world.rank() < 2) {
      const int other = 1 - world.rank();
      if (fixed) {
        Batch(world).send(mine, other).recv(theirs, other).submit().wait();
      } else {
        world.send(mine, other);
        world.recv(theirs, other);
      }
    }
    world.allreduce(Tensor::zeros({64}));
  });
}

/// A ring in which all receive first
///
/// Each rank waits for its receive before it sends. The report stays short, even for 256 ranks.
void ring_of_receives(bool fixed) {
  simulate(256, [&](ProcessGroup& world) {
    const int previous = (world.rank() + world.size() - 1) % world.size();
    const Tensor halo = Tensor::zeros({16});
    CommHandle arrival = world.irecv(halo, previous);
    if (!fixed) arrival.wait();
    world.send(Tensor::zeros({16}), (world.rank() + 1) % world.size());
    arrival.wait();
  });
}

/// One rank has more batches
///
/// Rank 3 makes one more allreduce than the others. In the fix, they join it with zeros.
void uneven_batches(bool fixed) {
  simulate(4, [&](ProcessGroup& world) {
    const int batches = world.rank() == 3 ? 6 : 5;
    int steps = batches;
    if (fixed) world.allreduce(Tensor::wrap(std::span(&steps, 1)), ReduceOp::Max);
    for (int step = 0; step < steps; ++step) {
      world.allreduce(Tensor::full({64}, step < batches ? 1.0F : 0.0F).named("gradient"));
    }
  });
}

/// Two groups, in two orders
///
/// A GPU runs a rank's collectives one after the other, so even non-blocking ones hang here.
void crossed_groups(bool fixed) {
  simulate(4, [&](ProcessGroup& world) {
    const ProcessGroup metrics = world.split(0, 0, "metrics").value();
    const bool metrics_first = !fixed && world.rank() == 0;
    CommHandle first = (metrics_first ? metrics : world).iallreduce(Tensor::zeros({8}));
    CommHandle second = (metrics_first ? world : metrics).iallreduce(Tensor::zeros({8}));
    first.wait();
    second.wait();
  });
}

// These mistakes with streams give wrong numbers or hang on real GPUs. docs/gallery.md quotes this
// file. Most kernels here have no body, because the checks need only what a kernel declares.

#include "gallery.hpp"

using namespace rankwise;

namespace {

Config gpus(int count, const char* device = "virtual") {
  Config config;
  config.world_size = count;
  config.device = device;
  return config;
}

}  // namespace

/// A kernel that does not wait for its gather
///
/// On a GPU, the layer computes with whatever part of the weights has arrived.
void missing_wait(bool fixed) {
  simulate(gpus(2), [&](ProcessGroup& world) {
    const Stream compute = Stream::current(world.device());
    const Tensor shard = Tensor::zeros({512}, DType::Float32, world.device());
    const Tensor weights = Tensor::zeros({1024}, DType::Float32, world.device());
    CommHandle gathered = world.iallgather(shard, weights);
    if (fixed) gathered.wait(compute);
    compute.launch({.name = "layer", .reads = {weights}}, {});
  });
}

/// A buffer that is overwritten while a kernel reads it
///
/// The next batch is loaded on a stream of its own. That works until a step is slower than usual.
void overwritten_buffer(bool fixed) {
  simulate(gpus(1), [&](ProcessGroup& world) {
    const Stream compute = Stream::create(world.device());
    const Stream loader = Stream::create(world.device());
    const Event consumed = Event::create(world.device());
    const Tensor batch = Tensor::zeros({32, 784}, DType::Float32, world.device()).named("batch");
    compute.launch({.name = "forward", .reads = {batch}}, {});
    consumed.record(compute);
    if (fixed) loader.wait(consumed);
    loader.launch({.name = "load", .writes = {batch}}, {});
  });
}

/// A call on the wrong current stream
///
/// A call follows the current stream. Without a `StreamScope`, that is the default stream.
void wrong_stream(bool fixed) {
  simulate(gpus(2), [&](ProcessGroup& world) {
    const Stream compute = Stream::create(world.device());
    const Tensor gradient = Tensor::zeros({1024}, DType::Float32, world.device()).named("gradient");
    compute.launch({.name = "backward", .writes = {gradient}}, {});
    const StreamScope scope(fixed ? compute : Stream::current(world.device()));
    world.allreduce(gradient);
  });
}

/// A wait for an event that is not recorded again yet
///
/// A wait covers only what the event has recorded so far. Here that is the previous step.
void stale_event(bool fixed) {
  simulate(gpus(1), [&](ProcessGroup& world) {
    const Stream compute = Stream::create(world.device());
    const Stream side = Stream::create(world.device());
    const Event ready = Event::create(world.device());
    const std::vector losses = Tensor::zeros({2}, DType::Float32, world.device()).unbind();
    for (int step = 0; step < 2; ++step) {
      compute.launch({.name = "loss", .writes = {losses[step]}}, {});
      if (fixed || step == 0) ready.record(compute);
      side.wait(ready);
      ready.record(compute);
      side.launch({.name = "average", .reads = {losses[step]}}, {});
    }
  });
}

/// A copy to the host on another stream
///
/// `to_vector` waits only for the current stream, so the log would show an old loss.
void early_copy(bool fixed) {
  simulate(gpus(1), [&](ProcessGroup& world) {
    const Stream compute = Stream::create(world.device());
    const Tensor loss = Tensor::zeros({}, DType::Float32, world.device()).named("loss");
    compute.launch({.name = "forward", .writes = {loss}}, {});
    if (fixed) compute.synchronize();
    return loss.to_vector<float>();
  });
}

/// A tensor that its kernel does not declare
///
/// The kernel does not list the bias, so the simulator would miss every race on that tensor.
void undeclared_tensor(bool fixed) {
  simulate(gpus(1), [&](ProcessGroup& world) {
    const Tensor x = Tensor::zeros({64}, DType::Float32, world.device());
    const Tensor bias = Tensor::zeros({}, DType::Float32, world.device()).named("bias");
    Kernel kernel{.name = "add bias", .writes = {x}};
    if (fixed) kernel.reads = {bias};
    Stream::current(world.device()).launch(kernel, [&] {
      for (float& value : x.values<float>()) value += bias.values<float>()[0];
    });
  });
}

/// A stream's wait ahead of the call that its partner needs
///
/// Each send follows the stream, which waits for the receive, which needs the other rank's send.
void wait_before_send(bool fixed) {
  simulate(gpus(2), [&](ProcessGroup& world) {
    const Stream stream = Stream::current(world.device());
    const Tensor mine = Tensor::zeros({1024}, DType::Float32, world.device());
    const Tensor theirs = Tensor::zeros({1024}, DType::Float32, world.device());
    const int other = 1 - world.rank();
    if (fixed) return Batch(world).recv(theirs, other).send(mine, other).submit().wait(stream);
    world.irecv(theirs, other).wait(stream);
    world.isend(mine, other).wait(stream);
  });
}

/// A synchronize that comes too early
///
/// Rank 0 wants to log the loss. Rank 1 cannot add its part before it gets rank 0's activations.
void early_synchronize(bool fixed) {
  simulate(gpus(2), [&](ProcessGroup& world) {
    const Stream stream = Stream::current(world.device());
    const Tensor activations = Tensor::zeros({1024}, DType::Float32, world.device());
    const Tensor loss = Tensor::zeros({}, DType::Float32, world.device()).named("loss");
    if (world.rank() == 1) world.recv(activations, 0);
    if (world.rank() == 0 && fixed) world.send(activations, 1);
    world.iallreduce(loss).wait(stream);
    stream.synchronize();
    if (world.rank() == 0 && !fixed) world.send(activations, 1);
  });
}

/// Gathered weights that are never freed
///
/// The device `"meta"` stores no values, so even a laptop can show that 80 GiB are not enough.
void out_of_memory(bool fixed) {
  simulate(gpus(8, "meta"), [&](ProcessGroup& world) {
    const Tensor shards = Tensor::zeros({48, 1 << 27}, DType::BFloat16, world.device());
    std::vector<Tensor> gathered;
    for (const Tensor& shard : shards.named("shards").unbind()) {
      if (fixed) gathered.clear();
      gathered.push_back(world.allgather(shard));
    }
  });
}

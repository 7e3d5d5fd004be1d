// The methods of rankwise._core.Rank for calls on NCCL or on a virtual GPU. A `stream` is the
// number that PyTorch gives as a stream's cudaStream_t. It is the library's current stream for the
// time of a call.

#include "rankwise/detail/group/gpu_calls.hpp"
#include "calls.hpp"
#include "rank.hpp"
#include "rankwise/detail/cuda.hpp"
#include "rankwise/detail/framework_gpu.hpp"

namespace rankwise::python {
namespace {

/// The process that a virtual GPU belongs to computes on at once, so it needs the call's results.
void wait_for(CommHandle& handle, const Stream& stream, const CallSite& site) {
  handle.wait(stream, site);
  if (stream.device().kind == Device::Kind::Virtual) detail::await_call_data(stream.device(), site);
}

Arguments arguments_on(const Device& gpu, const nb::tuple& call) {
  const auto name = nb::cast<std::string>(call[7]);
  const auto view = [&](nb::handle capsule) {
    return capsule.is_none() ? Tensor() : flat_view(take(capsule), gpu, name);
  };
  return {.kind = nb::cast<CallKind>(call[0]),
          .in = view(call[1]),
          .out = view(call[2]),
          .op = nb::cast<ReduceOp>(call[3]),
          .peer = nb::cast<int>(call[4]),
          .rows = nb::cast<Rows>(call[5]),
          .recv_rows = nb::cast<Rows>(call[6]),
          .site = {nb::cast<std::string>(call[8]), nb::cast<int>(call[9])}};
}

/// Gives the rank its GPU. Returns that GPU's identity, and NCCL's version.
std::pair<std::uint64_t, int> bind_gpu(Rank& rank, int index) {
  rank.gpu = Device::cuda(index);
  return rank.without_gil([&] {
    const auto [identity, version] = detail::bind_gpu(rank.world.on_gpu, rank.gpu);
    return std::pair(identity, version);
  });
}

/// Starts the calls as one batch, after the work on `stream`. Each is a tuple of the fields of
/// Arguments, with capsules for the tensors, and a name before the file and the line. If `blocking`
/// is set, `stream` waits for them and there is no handle. The caller keeps the memory alive.
std::unique_ptr<Handle> submit_on_gpu(Rank& rank, const Communicator& on, const nb::list& calls,
                                      std::uintptr_t stream, bool blocking,
                                      std::int64_t timeout_ns) {
  std::vector<Arguments> batch;
  batch.reserve(calls.size());
  for (const nb::handle call : calls)
    batch.push_back(arguments_on(rank.gpu, nb::cast<nb::tuple>(call)));
  const Stream current = rank.stream_of(stream);
  std::unique_ptr<Handle> made = blocking ? nullptr : std::make_unique<Handle>();
  rank.within(timeout_ns, [&] {
    const StreamScope scope(current);
    CommHandle handle = start(on.on_gpu, batch);
    if (blocking) return wait_for(handle, current, batch.front().site);
    made->handle = std::move(handle);
    made->gpu_rank = rank.shared_from_this();
  });
  return made;
}

void wait_on_stream(Rank& rank, Handle& handle, std::uintptr_t stream, const std::string& file,
                    int line, std::int64_t timeout_ns) {
  const Stream current = rank.stream_of(stream);
  rank.within(timeout_ns, [&] {
    const StreamScope scope(current);
    wait_for(handle.handle, current, {file, line});
  });
}

/// Blocks until the calls for which only streams have waited have ended, and throws their error.
void wait_for_queued_calls(Rank& rank, std::int64_t timeout_ns) {
  rank.within(timeout_ns, [&] { detail::wait_for_queued_calls(rank.world.on_gpu); });
}

/// Identifies the CUDA graph into which `stream` is being captured, if there is one.
std::optional<std::uint64_t> capture_id(Rank& rank, std::uintptr_t stream) {
  const nb::gil_scoped_release release;
  return detail::cuda().capture_id(rank.stream_of(stream));
}

}  // namespace

void bind_gpu_calls(nb::class_<Rank>& rank) {
  rank.def("bind_gpu", &bind_gpu)
      .def("submit_on_gpu", &submit_on_gpu)
      .def("wait_on_stream", &wait_on_stream)
      .def("wait_for_queued_calls", &wait_for_queued_calls)
      .def("capture_id", &capture_id);
}

}  // namespace rankwise::python

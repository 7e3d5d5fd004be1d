// Implements Graph on top of the device's Driver.

#include "rankwise/graph.hpp"

#include <fmt/format.h>

#include <utility>

#include "rankwise/detail/driver.hpp"
#include "rankwise/detail/graph_prologue.hpp"
#include "rankwise/detail/release.hpp"
#include "rankwise/detail/scope_exit.hpp"

namespace rankwise {
namespace {

/// Those of the thread's innermost Graph::capture(), if it is in one.
thread_local std::vector<detail::GraphPrologue>* current_prologues = nullptr;

}  // namespace

void detail::add_graph_prologue(GraphPrologue prologue) {
  if (current_prologues != nullptr) current_prologues->push_back(std::move(prologue));
}

Graph Graph::capture(const Stream& stream, const std::function<void()>& function) {
  const Device device = stream.device();
  if (!function) throw UsageError("cannot capture an empty function");
  if (!detail::is_gpu(device)) {
    throw UsageError("cannot capture the host's stream: a graph needs a stream on a GPU");
  }
  if (!detail::Driver::state_of(stream)) {
    throw UsageError("cannot capture a GPU's default stream; make one with Stream::create");
  }
  detail::Driver& driver = detail::driver_of(device);
  if (driver.capturing(stream)) throw UsageError("the stream is already being captured");

  Graph graph;
  driver.begin_capture(stream);
  try {
    const detail::ScopedValue prologues(current_prologues, &graph.prologues_);
    const StreamScope scope(stream);
    function();
  } catch (...) {
    detail::release_quietly([&] { driver.end_capture(stream); });
    throw;
  }
  graph.device_ = device;
  graph.state_ = driver.end_capture(stream);
  return graph;
}

void Graph::launch(const Stream& stream, const CallSite& site) const {
  if (!state_) return;
  if (stream.device() != device_) {
    throw UsageError(fmt::format("a graph of {} cannot be launched on a stream of {}",
                                 to_string(device_), to_string(stream.device())));
  }
  if (detail::is_capturing(stream)) {
    throw UsageError("a graph cannot be launched on a stream that is being captured");
  }
  for (const detail::GraphPrologue& prologue : prologues_) prologue(stream, site);
  detail::driver_of(device_).launch_graph(stream, state_.get(), site);
}

}  // namespace rankwise

// Implements TraceWriter. One mutex guards the buffer and another serializes the writes, so add()
// never waits for the disk.

#include "trace/trace_writer.hpp"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <utility>
#include <vector>

#include "rankwise/detail/never_destroyed.hpp"
#include "rankwise/detail/trace/flush.hpp"

namespace rankwise::detail {
namespace {

/// The ranks' events are interleaved in pieces of about this size, so that a disk that fills has
/// the earliest events of many ranks, and not all events of a few.
constexpr std::size_t kInterleavedBytes = 4096;
constexpr std::size_t kBytesPerAppend = std::size_t{1} << 20;

/// A forked child inherits this list, but must not write its parent's traces.
struct OpenWriters {
  std::mutex mutex;
  std::map<TraceWriter*, pid_t> process_of;
  std::atomic<pid_t> latest_process = 0;
};

OpenWriters& open_writers() { return never_destroyed<OpenWriters>(); }

void add_open_writer(TraceWriter* writer) {
  [[maybe_unused]] static const int registered = std::atexit(flush_open_traces);
  const std::scoped_lock lock(open_writers().mutex);
  open_writers().latest_process = open_writers().process_of[writer] = getpid();
}

}  // namespace

void flush_open_traces() {
  // In a forked child, the mutex may be held by a thread that exists only in the parent.
  if (open_writers().latest_process != getpid()) return;
  const std::scoped_lock lock(open_writers().mutex);
  for (const auto& [writer, process] : open_writers().process_of) {
    if (process == getpid()) writer->flush();
  }
}

TraceWriter::~TraceWriter() {
  const std::scoped_lock lock(open_writers().mutex);
  open_writers().process_of.erase(this);
}

std::chrono::nanoseconds TraceWriter::open(std::string_view backend, int world_size, int ranks) {
  unfinished_ = ranks;
  if (backend == "sim") written_.emplace();
  const bool shared = backend != "sim" && ranks < world_size;
  const std::chrono::nanoseconds origin = file_.open(backend, world_size, shared);
  thread_.emplace([this](const auto& sleep) {
    for (bool running = true; running;) {
      running = sleep(std::chrono::milliseconds(500));
      flush();
    }
  });
  add_open_writer(this);
  return origin;
}

void TraceWriter::add(int rank, std::string_view events) {
  const std::scoped_lock lock(mutex_);
  unwritten_[rank] += events;
}

void TraceWriter::flush() {
  const std::scoped_lock lock(write_mutex_);
  write_new_events();
}

void TraceWriter::finish(bool failed) {
  std::unique_lock lock(mutex_);
  failed_ = failed_ || failed;
  if (--unfinished_ > 0) return;
  lock.unlock();

  const std::scoped_lock write_lock(write_mutex_);
  const bool in_several_writes = written_ && !written_->empty();
  write_new_events();
  if (in_several_writes) {
    file_.clear();
    write(*written_);
  }
  written_.reset();
  if (!failed_) file_.mark_succeeded();
}

void TraceWriter::write_new_events() {
  std::unique_lock lock(mutex_);
  Events events = std::exchange(unwritten_, {});
  lock.unlock();
  write(events);
  if (!written_) return;
  written_->merge(events);  // This moves the ranks that have no earlier events.
  for (const auto& [rank, text] : events) (*written_)[rank] += text;
}

void TraceWriter::write(const Events& events) {
  std::vector<std::string_view> rests;
  rests.reserve(events.size());
  for (const auto& [rank, text] : events) rests.emplace_back(text);
  std::string batch;
  while (!rests.empty()) {
    for (std::string_view& rest : rests) {
      const std::string_view piece = rest.substr(0, rest.find(",\n", kInterleavedBytes));
      batch += piece;
      rest.remove_prefix(piece.size());
      if (batch.size() >= kBytesPerAppend) file_.append(std::exchange(batch, {}));
    }
    std::erase(rests, std::string_view());
  }
  file_.append(batch);
}

}  // namespace rankwise::detail

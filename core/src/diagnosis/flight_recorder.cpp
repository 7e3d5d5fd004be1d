// Implements the flight recorder, and the layer that writes to it.

#include "rankwise/detail/diagnosis/flight_recorder.hpp"

#include <algorithm>
#include <mutex>

#include "rankwise/detail/operation/decorator.hpp"
#include "rankwise/detail/util/process_exit.hpp"

namespace rankwise::detail {
namespace {

/// These limits bound a snapshot's size. What a snapshot leaves out can hide a deadlock until the
/// timeout, but never causes a false report of one.
constexpr std::size_t kMaxOpenCalls = 256;
constexpr std::ptrdiff_t kOldestSeries = 512;
constexpr std::ptrdiff_t kNewestSeries = 3584;
/// A slower member may still be in a call of a group that this rank has dropped, so the recorder
/// keeps this many dropped groups.
constexpr std::size_t kDroppedGroupsKept = 128;

[[gnu::noinline]] std::uint64_t& latest_transfer(std::map<Series, std::uint64_t>& numbers,
                                                 const Operation& call) {
  return numbers[series_of(call)];
}

[[gnu::noinline]] void store_envelope(std::string& envelope, const Operation& call) {
  envelope.resize(encode_envelope(call, envelope).size());
}

class WithFlightRecorder final : public Decorator {
 public:
  WithFlightRecorder(std::unique_ptr<CommunicationPrimitive> rank,
                     std::shared_ptr<FlightRecorder> recorder)
      : Decorator(std::move(rank)), recorder_(std::move(recorder)) {}

  [[gnu::flatten]] void submit(std::shared_ptr<Request> request) override {
    const Request& submitted = *request;  // The caller has a reference of its own.
    recorder_->open(submitted);
    try {
      inner().submit(std::move(request));
    } catch (...) {
      recorder_->close(submitted);
      throw;
    }
  }

  // Every request is waited for and lives until then, so the recorder's pointers stay valid.
  [[gnu::flatten]] void wait(const Request& request, std::chrono::nanoseconds deadline) override {
    if (!request.finished()) recorder_->await(&request);
    inner().wait(request, deadline);
    recorder_->close(request);
  }

  void close() override {
    recorder_->finish();
    inner().close();
  }

 private:
  std::shared_ptr<FlightRecorder> recorder_;
};

}  // namespace

void FlightRecorder::open(const Request& request) {
  const std::scoped_lock lock(mutex_);
  add(request, /*counts_collectives=*/true);
}

// A backend's own calls have no number, and are not the program's latest.
void FlightRecorder::open_queued(const Request& request) {
  const std::scoped_lock lock(mutex_);
  if (request.operations().front().number > 0) add(request, /*counts_collectives=*/false);
}

void FlightRecorder::dequeue(const Request& request) {
  const std::scoped_lock lock(mutex_);
  for (const Operation& call : request.operations()) {
    if (!call.is_transfer()) record_of(call.group).collectives = call.number;
  }
}

void FlightRecorder::stall(const Request& request) {
  const std::scoped_lock lock(mutex_);
  stalled_ = &request;
}

void FlightRecorder::unstall(const Request& request) {
  const std::scoped_lock lock(mutex_);
  if (stalled_ == &request) stalled_ = nullptr;
}

void FlightRecorder::add(const Request& request, bool counts_collectives) {
  ++opened_;
  if (request.blocking()) {
    blocking_ = &request;
  } else {
    open_non_blocking(request);
  }
  for (const Operation& call : request.operations()) {
    GroupRecord& record = record_of(call.group);
    if (call.is_transfer()) {
      latest_transfer(record.transfers, call) = call.number;
    } else if (counts_collectives) {
      record.collectives = call.number;
    }
  }
  const Operation& last = request.operations().back();
  const std::string_view known = last.internal.envelope;
  if (known.empty()) return store_envelope(last_call_, last);
  if (last_call_.size() != known.size()) last_call_.resize(known.size());
  std::copy(known.begin(), known.end(), last_call_.data());
}

[[gnu::noinline]] void FlightRecorder::open_non_blocking(const Request& request) {
  open_.emplace(&request, opened_);
}

FlightRecorder::GroupRecord& FlightRecorder::record_of(const std::shared_ptr<const Group>& group) {
  GroupRecord& record = groups_[group->id];
  if (record.group.expired()) record.group = group;
  record.last_use = opened_;
  // Waiting until the number has doubled keeps the cost for each group constant.
  if (groups_.size() > 2 * std::max(groups_kept_, kDroppedGroupsKept)) forget_dropped_groups();
  return record;
}

[[gnu::noinline]] void FlightRecorder::forget_dropped_groups() {
  std::vector<std::pair<std::uint64_t, std::uint64_t>> dropped;  // The last use, and the id.
  for (const auto& [id, record] : groups_) {
    if (record.group.expired()) dropped.emplace_back(record.last_use, id);
  }
  std::ranges::sort(dropped);
  for (std::size_t i = 0; i + kDroppedGroupsKept < dropped.size(); ++i) {
    const std::uint64_t id = dropped[i].second;
    const GroupIdRange range = forgotten_.value_or(GroupIdRange(id, id));
    forgotten_ = GroupIdRange(std::min(range.first, id), std::max(range.second, id));
    groups_.erase(id);
  }
  groups_kept_ = groups_.size();
}

void FlightRecorder::await(const Request* request) {
  const std::scoped_lock lock(mutex_);
  awaited_ = request;
}

void FlightRecorder::close(const Request& request) {
  const std::scoped_lock lock(mutex_);
  if (!request.blocking()) open_.erase(&request);
  awaited_ = blocking_ = nullptr;
  // Otherwise a group that has had no call yet could be taken for a forgotten one.
  const std::shared_ptr<Group>& joined = request.operations().front().internal.split_result;
  if (joined && !request.error() && joined->members) record_of(joined);
}

void FlightRecorder::finish() {
  const std::scoped_lock lock(mutex_);
  finished_ = true;
  exited_ = process_is_exiting;
}

RankSnapshot FlightRecorder::snapshot() const {
  const std::scoped_lock lock(mutex_);
  RankSnapshot snapshot{
      .report = {.finished = finished_}, .forgotten = forgotten_, .exited = exited_};
  if (!last_call_.empty()) snapshot.report.last_call = decode_envelope(last_call_);
  for (const auto& [id, record] : groups_) {
    snapshot.made.insert(record.transfers.begin(), record.transfers.end());
    snapshot.made.emplace(collectives_of(id), record.collectives);
  }
  if (std::ssize(snapshot.made) > kOldestSeries + kNewestSeries) {
    const auto first = std::next(snapshot.made.begin(), kOldestSeries);
    const auto end = std::prev(snapshot.made.end(), kNewestSeries);
    snapshot.omitted = {first->first, std::prev(end)->first};
    snapshot.made.erase(first, end);
  }

  std::map<std::uint64_t, const Request*> in_order;
  for (const auto& [request, order] : open_) {
    if (!request->finished()) in_order[order] = request;
  }
  if (blocking_ != nullptr && !blocking_->finished()) in_order[opened_ + 1] = blocking_;
  std::vector<OpenCall>& calls = snapshot.report.calls;
  for (const auto& [order, request] : in_order) {
    const bool awaited = request == (stalled_ != nullptr ? stalled_ : awaited_);
    for (const Operation& call : request->operations()) {
      if (calls.size() >= (awaited ? 2 : 1) * kMaxOpenCalls) break;
      calls.push_back(open_call(call, awaited));
      calls.back().blocking = request->blocking();
    }
  }
  return snapshot;
}

std::unique_ptr<CommunicationPrimitive> with_flight_recorder(
    std::unique_ptr<CommunicationPrimitive> rank, std::shared_ptr<FlightRecorder> recorder) {
  return std::make_unique<WithFlightRecorder>(std::move(rank), std::move(recorder));
}

}  // namespace rankwise::detail

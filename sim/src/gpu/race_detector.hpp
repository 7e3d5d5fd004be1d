// Finds the races of one virtual GPU by the happens-before relation, so the outcome does not depend
// on any time. It has no lock, and only its VirtualGpu uses it.
//
// Work happens after what precedes it on its stream, after the events for which that stream has
// waited, and after all for which the host had waited when it queued the work.

#pragma once

#include <map>
#include <memory>
#include <span>
#include <tuple>
#include <vector>

#include "gpu/access_history.hpp"
#include "rankwise/operation.hpp"

namespace rankwise::sim {

class PeerRaceCheck;
struct RequestTiming;

/// Returns whether the call's tensors are on a virtual GPU, or it puts or gets memory that is.
bool is_on_virtual_gpu(const Operation& call);

/// What happens before the next work of a stream, apart from what the host has waited for.
struct StreamOrder {
  VectorClock clock;
  Stamp last;
  std::optional<StreamWait> last_wait;
};

/// The calls of one request.
struct RequestOrder {
  VectorClock clock;  ///< It covers all of them.
  std::vector<std::shared_ptr<Task>> tasks;
};

class RaceDetector {
 public:
  /// `peers` finds the races with other ranks. It may be null, and must live until detach().
  void attach(int rank, PeerRaceCheck* peers) {
    rank_ = rank;
    peers_ = peers;
    call_streams_.clear();
  }
  void detach() { peers_ = nullptr; }

  /// Throws a RaceError, and remembers nothing of the kernel, if it has a race.
  void add_kernel(StreamOrder& stream, Task task, std::vector<Access> accesses);
  /// The calls follow `stream`. The collectives of a group run on one stream of their own, and so
  /// do its transfers to one peer, and those from one peer. Throws a RaceError, which must end the
  /// world.
  RequestOrder add_calls(const StreamOrder& stream, std::span<const Operation> calls);

  /// Tells the check between ranks of a request that is about to be submitted. If the request
  /// follows no stream, `request` is empty and `timing` may be null.
  void will_submit(std::shared_ptr<RequestTiming> timing, const RequestOrder& request);
  /// These two count as the wait for the request's calls.
  void event_waits(std::shared_ptr<RequestTiming> timing, const RequestOrder& request,
                   const CallSite& site);
  void host_waits(std::shared_ptr<RequestTiming> timing, const RequestOrder& request);

  /// Returns what happens before an event that the stream records now.
  VectorClock recorded(const StreamOrder& stream) const;
  /// `source` is as in a StreamWait.
  void stream_waits(StreamOrder& stream, const VectorClock& clock, const CallSite& site,
                    const std::optional<Recording>& source) const;
  void host_waits(const VectorClock& clock);
  void host_waits_for_all() { history_ = {}; }

  void forget(Address begin, Address end) { history_.forget(begin, end); }

 private:
  /// A group's id, and for a transfer its kind and its peer.
  using CallStream = std::tuple<std::uint64_t, CallKind, int>;

  void check(std::span<const Access> accesses, const VectorClock& clock) const;
  void remember(Access access, const VectorClock& clock);

  int rank_ = 0;
  PeerRaceCheck* peers_ = nullptr;
  std::uint64_t tasks_ = 0;
  VectorClock host_;
  VectorClock chain_ends_;
  std::map<CallStream, StreamOrder> call_streams_;
  std::size_t trim_streams_at_ = 0;
  AccessHistory history_;
};

}  // namespace rankwise::sim

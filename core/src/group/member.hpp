// Declares Member, the state behind a ProcessGroup. It checks each call's devices, numbers the
// call, and passes it to the Rank. It is private to core. call(), start() and split() take the
// rank's lock, and the callers of allocate() and call_without_backend() hold it already.

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "backend/request_editor.hpp"
#include "group/calls.hpp"
#include "rankwise/detail/group/rank.hpp"
#include "rankwise/detail/operation/channels.hpp"
#include "rankwise/operation.hpp"

namespace rankwise::detail {

/// One rank's membership of one group. Copies of a ProcessGroup share it.
class Member {
 public:
  Member(std::shared_ptr<Rank> rank, Group group)
      : Member(std::move(rank), std::make_shared<const Group>(std::move(group))) {}
  Member(std::shared_ptr<Rank> rank, std::shared_ptr<const Group> group)
      : rank_(std::move(rank)), group_(std::move(group)) {}

  const std::shared_ptr<Rank>& rank() const { return rank_; }
  const std::shared_ptr<const Group>& group() const { return group_; }

  /// These return a copy of this member whose calls follow `event`, are marked host_only, or
  /// reduce exactly. The copy shares the numbering of calls with the original.
  std::shared_ptr<Member> after(const Event& event) const;
  std::shared_ptr<Member> host_only() const;
  std::shared_ptr<Member> exact_reductions() const;
  bool reduces_exactly() const { return exact_; }

  /// Makes the current stream of `device` wait for the event given to after(), if there is one. A
  /// helper calls this before it touches a tensor itself. Returns a copy of this member whose calls
  /// follow the current stream again.
  std::shared_ptr<Member> apply_after_event(
      const Device& device, const CallSite& site = std::source_location::current()) const;

  calls::Caller at(const CallSite& site) const { return {group_, site}; }

  /// A function of calls.hpp that takes these arguments after its Caller.
  template <class... Arguments>
  using Maker = Operation (*)(
      calls::Caller,
      std::conditional_t<std::is_scalar_v<Arguments>, Arguments, const Arguments&>...);

  /// These two make the call of that kind which `make` builds from the arguments.
  template <class... Arguments>
  [[gnu::flatten]] void call(CallKind kind, std::type_identity_t<Maker<Arguments...>> make,
                             const CallSite& site, const Arguments&... arguments) {
    const RankLock::Guard guard(rank_->lock(), kind, site);
    call(request_for([&] { return make(at(site), arguments...); }));
  }
  template <class... Arguments>
  CommHandle start(CallKind kind, std::type_identity_t<Maker<Arguments...>> make,
                   const CallSite& site, const Arguments&... arguments) {
    const RankLock::Guard guard(rank_->lock(), kind, site);
    return start(request_for([&] { return make(at(site), arguments...); }));
  }

  void call(Operation&& operation);
  CommHandle start(std::vector<Operation> batch);
  /// `known_members` is as in a SplitResult, and is not called after the split has returned.
  std::optional<ProcessGroup> split(int color, int key, const std::string& name, CallSite site,
                                    std::function<std::vector<int>()> known_members = nullptr);
  /// Runs the collective that allocates a window. Returns this member in the window's own group,
  /// which has the same name and members as this one.
  std::shared_ptr<Member> allocate(std::shared_ptr<Window> window, CallSite site);
  /// Numbers the call, and passes it to Rank::call_without_backend().
  void call_without_backend(Operation&& operation, const Rank::Step& step);

  /// Refuses a call whose tensors this rank cannot use.
  void require_usable_device(const Operation& operation) const;

 private:
  struct Counts {
    std::uint64_t collectives = 0;
    std::uint64_t captured = 0;  ///< The collectives in the graphs of a virtual GPU.
    /// The key is the kind of transfer, its peer and its slot.
    std::map<std::tuple<CallKind, int, int>, std::uint64_t> transfers;
  };

  /// Returns a request with the operation that `make` returns. An Operation is large, so it is
  /// constructed in its place there, and never moved.
  template <class Make>
  std::shared_ptr<Request> request_for(const Make& make) {
    struct InPlace {
      const Make& function;
      operator Operation() const { return function(); }
    };
    std::shared_ptr<Request> request = rank_->empty_request();
    RequestEditor::operations(*request).emplace_back(InPlace{make});
    return request;
  }
  /// The callers of these two hold the rank's lock. call() takes a request of one operation.
  void call(std::shared_ptr<Request>&& request);
  CommHandle start(std::shared_ptr<Request>&& request);
  /// Adds a checked batch to the capture of the current stream, which is on a virtual GPU.
  CommHandle capture(std::span<const Operation> batch) const;
  /// Runs a split or an allocation, and returns the group that this member has joined. The flight
  /// recorder takes the group to be in use for as long as that object lives.
  std::shared_ptr<Group> join(Operation&& split);
  /// Checks the batch, and shows it to the rank's observers.
  void prepare(std::span<Operation> batch, bool blocking) const;
  /// If `stream` is being captured, marks the batch as captured, or refuses it if it cannot be.
  void check_capture(std::span<Operation> batch, const Stream& stream, bool blocking) const;
  /// Returns the stream to make current while a batch that follows `event` is submitted. If the
  /// batch is not on a GPU, that is the host's stream, which changes nothing.
  Stream follow_event(std::span<Operation> batch, const Event& event, bool blocking) const;
  void call_after(std::shared_ptr<Request>&& request, const Event& event);
  /// Gives each operation its number, and each transfer its channel.
  void number(std::span<Operation> batch);
  void number_transfer(Operation& transfer);

  std::shared_ptr<Rank> rank_;
  std::shared_ptr<const Group> group_;
  std::shared_ptr<Counts> counts_ = std::make_shared<Counts>();
  std::optional<Event> after_;
  bool host_only_ = false;
  bool exact_ = false;
  /// Whether it makes the calls of a graph again, which the observers saw at the capture.
  bool replays_ = false;
};

}  // namespace rankwise::detail

#include "shared_window.hpp"

#include <algorithm>
#include <set>

#include "poison.hpp"
#include "rankwise/detail/cuda.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::sim {

class SharedWindow::Service final : public detail::WindowService {
 public:
  Service(std::shared_ptr<SharedWindow> window, int member)
      : window_(std::move(window)), member_(member) {}

  SharedWindow& window() const { return *window_; }

  std::optional<detail::Copy> copy_of(int member) const override {
    if (!window_->reachable_) return std::nullopt;
    const auto seen_from = [](const Tensor& own, const Tensor& theirs) {
      return Tensor::wrap(theirs.data(), theirs.shape(), theirs.dtype(), own.device(),
                          std::make_shared<Tensor>(theirs))
          .named(theirs.name());
    };
    const detail::Copy& own = window_->places_[member_].copy;
    const detail::Copy& theirs = window_->places_[member].copy;
    return detail::Copy{seen_from(own.data, theirs.data), seen_from(own.pad, theirs.pad)};
  }

  // Only the scheduler and a member's own thread touch its lanes, and they take turns.
  void lend_pad(int member) override {
    Place& place = window_->places_[member];
    place.pad_lent = true;
    if (member != member_) return;
    const StreamScope scope(place.stream);
    for (auto& [sender, lane] : place.lanes) land(place, lane, lane.puts);
  }

 private:
  std::shared_ptr<SharedWindow> window_;
  int member_;
};

void SharedWindow::open(const Meeting& meeting, std::uint64_t seed) {
  const auto window = std::make_shared<SharedWindow>();
  for (const Posted& member : meeting) {
    detail::Window& own = *member.call->window;
    Place& place = window->places_.emplace_back();
    place.copy = own.own;
    place.stream = Stream::create(own.own.data.device());
    place.flavor = seed + member.rank();
    own.service = std::make_shared<Service>(window, member.call->group->rank);
  }
  window->reachable_ = window->link_gpus();
}

bool SharedWindow::link_gpus() const {
  std::set<int> gpus;
  for (const Place& place : places_) gpus.insert(place.copy.data.device().index);
  return std::ranges::all_of(gpus, [&](int gpu) {
    return std::ranges::all_of(gpus, [&](int peer) {
      return peer == gpu || detail::cuda().enable_peer_access(gpu, peer);
    });
  });
}

SharedWindow& SharedWindow::of(const Operation& call) {
  return static_cast<Service&>(*call.window->service).window();
}

void SharedWindow::arrive(const Operation& call) {
  const int sender = call.group->rank;
  Place& place = places_[call.peer];
  const StreamScope scope(place.stream);
  if (call.kind == CallKind::Signal) {
    place.copy.add_signal(sender, call.slot);
    const auto lane = place.lanes.find(sender);
    if (lane == place.lanes.end() || lane->second.held.empty()) return;
    lane->second.fences[{call.slot, place.copy.signals(sender, call.slot)}] = lane->second.puts;
  } else {
    Lane& lane = place.lanes[sender];
    call.kind == CallKind::Put ? put(place, lane, call) : get(place, lane, call);
  }
}

void SharedWindow::put(Place& place, Lane& lane, const Operation& call) {
  lane.held.push_back({call.offset, detail::flat(call.in).clone()});
  ++lane.puts;
  place.pad_lent ? land(place, lane, lane.puts) : poison(place.copy.part(call), place.flavor);
}

// A member sees its own puts, which still do not land for that.
void SharedWindow::get(const Place& place, const Lane& lane, const Operation& call) {
  const Tensor out = detail::flat(call.out);
  out.copy_from(place.copy.part(call));
  for (const auto& [offset, data] : lane.held) {
    const std::int64_t begin = std::max(offset, call.offset);
    const std::int64_t end = std::min(offset + data.numel(), call.offset + out.numel());
    if (begin >= end) continue;
    out.slice(begin - call.offset, end - call.offset)
        .copy_from(data.slice(begin - offset, end - offset));
  }
}

bool SharedWindow::try_wait(const Operation& wait) {
  Place& place = places_[wait.group->rank];
  const StreamScope scope(place.stream);
  if (place.copy.signals(wait.peer, wait.slot) < wait.number) return false;
  const auto found = place.lanes.find(wait.peer);
  if (found == place.lanes.end()) return true;
  Lane& lane = found->second;
  const auto fence = lane.fences.extract({wait.slot, wait.number});
  if (place.pad_lent || fence) land(place, lane, place.pad_lent ? lane.puts : fence.mapped());
  return true;
}

// Up to the lane's put number `puts`. A later one may already have overwritten these.
void SharedWindow::land(const Place& place, Lane& lane, std::uint64_t puts) {
  std::int64_t begin = place.copy.data.numel();
  std::int64_t end = 0;
  for (; lane.puts - lane.held.size() < puts; lane.held.pop_front()) {
    const auto& [offset, data] = lane.held.front();
    place.copy.part(offset, data.numel()).copy_from(data);
    begin = std::min(begin, offset);
    end = std::max(end, offset + data.numel());
  }
  for (const auto& [offset, data] : lane.held) {
    if (offset < end && begin < offset + data.numel())
      poison(place.copy.part(offset, data.numel()), place.flavor);
  }
  if (lane.held.empty()) lane.fences.clear();
}

SharedWindow::Signaller SharedWindow::signaller(const Operation& wait) const {
  const Place& place = places_[wait.group->rank];
  if (!place.pad_lent) return Signaller::Calls;
  return detail::is_cuda(place.copy.pad.device()) ? Signaller::GpuKernels : Signaller::HostKernels;
}

}  // namespace rankwise::sim

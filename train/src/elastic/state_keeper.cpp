// Implements StateKeeper. The tensors of a virtual GPU are hashed and copied to the host directly.
// Their values are there as soon as a kernel is launched, whatever has become of the world.

#include "elastic/state_keeper.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

#include "rankwise/detail/group/internal_group.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"

namespace rankwise::train {
namespace {

std::uint64_t simulated_hash(const Tensor& tensor) {
  const Tensor view = detail::simulator_view(tensor);
  return view.device() == Device::cpu() ? detail::fingerprint(view) : 0;
}

Tensor own_host_copy(const Tensor& tensor) {
  Tensor view = detail::simulator_view(tensor);
  if (view.device() == Device::meta()) return view;
  return view.device() == Device::cpu() ? view.clone() : view.to(Device::cpu());
}

}  // namespace

ElasticState::StateKeeper::StateKeeper(const detail::HelperCall& call, State state,
                                       std::shared_ptr<MemberRecord> record)
    : state_(std::move(state)),
      record_(std::move(record)),
      is_simulated_(detail::is_simulated(call.group)) {
  for (const auto& [name, entry] : detail::entries_of(state_)) {
    const Tensor elements = detail::flat(without_padding(entry.tensor, entry.part));
    Followed& followed = followed_.emplace_back(Followed{&name, &entry, elements});
    if (!entry.is_weight && !entry.is_optimizer_state)
      followed.copy = detail::zeros_like(elements, call.site);
    const Device device = elements.device();
    if (detail::is_cuda(device) && std::ranges::count(streams_, device, &Stream::device) == 0)
      streams_.push_back(Stream::current(device));
  }
}

ElasticState::StateKeeper::~StateKeeper() {
  if (!committed_) return;
  try {
    committed_->pieces = copy_to_host();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "rankwise: a rank cannot keep its state for the next generation: %s\n",
                 error.what());
  }
  record_->kept = std::move(committed_);
}

std::map<std::string, KeptPiece> ElasticState::StateKeeper::copy_to_host() const {
  for (const Stream& stream : streams_) stream.synchronize();
  std::map<std::string, KeptPiece> pieces;
  for (const Followed& one : followed_) {
    pieces[*one.name] = {piece_of(one.entry->tensor, one.entry->part),
                         own_host_copy(one.copy.value_or(one.elements))};
  }
  return pieces;
}

void ElasticState::StateKeeper::require_unchanged(const detail::HelperCall& call) const {
  if (!is_simulated_ || !committed_) return;
  for (const Followed& one : followed_) {
    if (one.copy || simulated_hash(one.elements) == one.hash) continue;
    call.refuse(fmt::format(
        "{} has changed since the last commit, so a lost rank would leave the survivors with a "
        "part of a step\nhint: step the optimizer within the update; add what the forward pass "
        "changes, such as running statistics, to the State by name, and not as a parameter",
        detail::quote(*one.name)));
  }
}

void ElasticState::StateKeeper::run_update(const std::function<void()>& update, std::int64_t step,
                                           const CallSite& site) {
  record_->kept.reset();
  committed_ = {.step = step, .is_torn = true};
  update();
  for (Followed& one : followed_) {
    if (one.entry->before_save) one.entry->before_save();
    if (one.copy) {
      one.copy->copy_from(one.elements, site);
    } else if (is_simulated_) {
      one.hash = simulated_hash(one.elements);
    }
  }
  for (Stream& stream : streams_) stream = Stream::current(stream.device());
  committed_->is_torn = false;
}

}  // namespace rankwise::train

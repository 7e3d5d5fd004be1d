// Implements the list of a rank's call observers. The list holds weak pointers, so an observer
// needs no call to remove itself.

#include "rankwise/detail/group/call_observer.hpp"

#include <boost/container/small_vector.hpp>

#include "rankwise/detail/group/rank.hpp"

namespace rankwise::detail {
void add_call_observer(const ProcessGroup& group, const std::shared_ptr<CallObserver>& observer) {
  std::vector<std::weak_ptr<CallObserver>>& list = Rank::of(group).helper_state().call_observers;
  std::erase_if(list, [](const std::weak_ptr<CallObserver>& entry) { return entry.expired(); });
  list.push_back(observer);
}

std::vector<std::shared_ptr<CallObserver>> call_observers(const ProcessGroup& group) {
  std::vector<std::shared_ptr<CallObserver>> live;
  for (const std::weak_ptr<CallObserver>& entry : Rank::of(group).helper_state().call_observers) {
    if (std::shared_ptr<CallObserver> observer = entry.lock()) live.push_back(std::move(observer));
  }
  return live;
}

[[gnu::noinline]] void notify_call_observers(Rank& rank, std::span<const Operation> batch,
                                             bool host_only) {
  const std::vector<std::weak_ptr<CallObserver>>& list = rank.helper_state().call_observers;
  // An observer may change the list, so this works on a copy.
  const boost::container::small_vector<std::weak_ptr<CallObserver>, 8> copy(list.begin(),
                                                                            list.end());
  for (const std::weak_ptr<CallObserver>& entry : copy) {
    if (const std::shared_ptr<CallObserver> observer = entry.lock())
      observer->before_calls(batch, host_only);
  }
}

}  // namespace rankwise::detail

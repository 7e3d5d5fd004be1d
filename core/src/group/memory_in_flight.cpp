// Implements MemoryInFlight, and the check behind local_access.hpp. Both leave out the tensors of a
// virtual GPU, which finds their races itself.

#include "group/memory_in_flight.hpp"

#include <set>

#include "rankwise/detail/diagnosis/call_errors.hpp"
#include "rankwise/detail/driver.hpp"
#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/never_destroyed.hpp"

namespace rankwise::detail {
namespace {

struct AllMemoryInFlight {
  std::mutex mutex;
  std::set<const MemoryInFlight*> records;
};

AllMemoryInFlight& all_memory_in_flight() { return never_destroyed<AllMemoryInFlight>(); }

void check_local_access(const Tensor& tensor, bool written, std::string_view what,
                        const CallSite& site) {
  if (tensor.numel() == 0 || tensor.data() == nullptr || is_virtual(tensor.device())) return;
  const Access access{tensor, /*call=*/nullptr, written};
  if (const auto own = MemoryInFlight::of_this_thread().lock())
    return own->check_local(access, what, site);
  // This thread may work for any rank, and a conflict with any rank's call is a race.
  auto& [mutex, records] = all_memory_in_flight();
  const std::scoped_lock lock(mutex);
  for (const MemoryInFlight* record : records) record->check_local(access, what, site);
}

}  // namespace

MemoryInFlight::MemoryInFlight() {
  auto& [mutex, records] = all_memory_in_flight();
  const std::scoped_lock lock(mutex);
  records.insert(this);
  access_check = check_local_access;
}

MemoryInFlight::~MemoryInFlight() {
  auto& [mutex, records] = all_memory_in_flight();
  const std::scoped_lock lock(mutex);
  records.erase(this);
}

std::weak_ptr<const MemoryInFlight>& MemoryInFlight::of_this_thread() {
  thread_local std::weak_ptr<const MemoryInFlight> memory;
  return memory;
}

void MemoryInFlight::add(const Request& request) {
  const std::scoped_lock lock(mutex_);
  for (const Access& access : accesses_of(request.operations())) {
    if (!is_virtual(access.tensor.device())) entries_[&request].push_back(index_.insert(access));
  }
}

void MemoryInFlight::remove(const Request& request) {
  const std::scoped_lock lock(mutex_);
  if (const auto removed = entries_.extract(&request)) {
    for (const AccessIndex::Entry& entry : removed.mapped()) index_.erase(entry);
  }
}

std::optional<RaceError> MemoryInFlight::find_conflict(std::span<const Operation> calls) const {
  const std::scoped_lock lock(mutex_);
  if (entries_.empty()) return std::nullopt;
  for (const Access& next : accesses_of(calls)) {
    if (const Operation* earlier = index_.conflict(next))
      return overlap_error(*earlier, *next.call);
  }
  return std::nullopt;
}

void MemoryInFlight::check_local(const Access& access, std::string_view what,
                                 const CallSite& site) const {
  const std::scoped_lock lock(mutex_);
  if (const Operation* call = index_.conflict(access))
    throw local_access_error(*call, access.tensor, access.writes, what, site);
}

}  // namespace rankwise::detail

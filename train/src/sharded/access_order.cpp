// Implements AccessOrder. To skip an access is to open and close it without a callback.

#include "sharded/access_order.hpp"

#include <algorithm>

namespace rankwise::train {

void AccessOrder::add_pass(const std::vector<UnitAccess>& accesses) {
  accesses_.insert(accesses_.end(), accesses.begin(), accesses.end());
  pass_ends_.push_back(accesses_.size());
}

void AccessOrder::begin_pass(bool all_vote) {
  pass_end_ = pass_ends_.front();
  pass_ends_.pop_front();
  pass_has_accesses_ = next_ < pass_end_;
  defers_reductions_ = all_vote && pass_has_accesses_;
  if (defers_reductions_) vote_.start(group_, detail::global_ranks(group_));
}

void AccessOrder::finish_pass() {
  stop_vote();
  skip_until(pass_end_);
  close();
}

std::optional<std::size_t> AccessOrder::find(const UnitAccess& wanted) const {
  for (std::size_t index = next_; index < pass_end_; ++index) {
    if (accesses_[index] == wanted) return index;
  }
  return std::nullopt;
}

std::optional<std::size_t> AccessOrder::lent_unit() const {
  return lent_ ? std::optional(latest().unit) : std::nullopt;
}

void AccessOrder::open(std::size_t index) {
  for (std::optional<std::size_t> wanted;
       (wanted = vote_.before_access(index, site_)) && *wanted < index;)
    skip_until(*wanted + 1);
  skip_until(index);
  open_next();
}

void AccessOrder::vote_among(const ModelGroup& group, const Operation& call) {
  if (!vote_.is_among(group.shared)) stop_vote();
  skip_for_others();
  if (!pass_has_accesses_ || vote_.is_among(group.shared)) return;
  vote_.start(group_, group.shared);
  // A member that has skipped a unit must not start its reduction before a collective that the
  // others make within the unit's callback.
  defers_reductions_ = true;
  if (call.kind == CallKind::AllToAll && group.busier.empty()) catch_up();
}

void AccessOrder::skip_for_others() {
  while (const std::optional<std::size_t> wanted = vote_.before_collective(!lent_, site_))
    skip_until(*wanted + 1);
}

void AccessOrder::skip_before_dense_calls() {
  while (const std::optional<std::size_t> wanted = vote_.before_dense_calls(!lent_, site_))
    skip_until(*wanted + 1);
}

// A member's position is twice its number of opened accesses, plus 1 if it has closed the latest.
void AccessOrder::catch_up() {
  const std::uint64_t furthest = vote_.furthest(2 * next_ + (is_open_ ? 0 : 1), site_);
  if (lent_) return;
  skip_until(furthest / 2);
  if (furthest % 2 == 1) close();
}

void AccessOrder::skip_until(std::size_t end) {
  while (next_ < std::min(end, pass_end_)) {
    open_next();
    close_unless_deferred();
  }
}

void AccessOrder::open_next() {
  close();
  open_(next_++);
  is_open_ = true;
}

void AccessOrder::close_unless_deferred() {
  if (latest().backward && !defers_reductions_) close();
}

void AccessOrder::close() {
  if (std::exchange(is_open_, false)) close_(latest());
}

}  // namespace rankwise::train

// Takes a member through a step's accesses to the sharded units, in an order that is fixed before
// the step begins. The member makes the collective calls of every access even if its model skips
// that unit, so members may take different paths through the model. Only ShardedDataParallel uses
// it, and makes one for each step.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "model_calls/idle_check.hpp"
#include "rankwise/detail/scope_exit.hpp"
#include "sharded/access_vote.hpp"

namespace rankwise::train {

/// One planned use of a unit that is not resident, in a forward or a backward pass.
struct UnitAccess {
  std::size_t unit;
  bool backward;

  bool operator==(const UnitAccess&) const = default;
};

/// Opens and closes each access exactly once, and has at most one open at a time.
class AccessOrder {
 public:
  /// Gathers the values for the access with this index in accesses().
  using Open = std::function<void(std::size_t index)>;
  /// Frees the access's values, and starts its reduction.
  using Close = std::function<void(const UnitAccess&)>;

  /// `group` and `site` must outlive this object.
  AccessOrder(const ProcessGroup& group, const CallSite& site, Open open, Close close)
      : group_(group), site_(site), open_(std::move(open)), close_(std::move(close)) {}

  /// Appends a pass to the plan. All passes must be added before the first begins.
  void add_pass(const std::vector<UnitAccess>& accesses);
  const std::vector<UnitAccess>& accesses() const { return accesses_; }

  /// With `all_vote`, the whole group votes throughout the pass.
  void begin_pass(bool all_vote);
  /// Ends the voting, and makes the calls of the pass's remaining accesses.
  void finish_pass();

  /// Returns the index of the access, if it is still to come in the current pass.
  std::optional<std::size_t> find(const UnitAccess& wanted) const;
  bool is_open(const UnitAccess& access) const { return is_open_ && latest() == access; }
  /// Returns the unit whose callback is running, if there is one.
  std::optional<std::size_t> lent_unit() const;
  /// Opens the access at `index`, after the calls of those that the model has skipped.
  void open(std::size_t index);
  /// Runs the model's callback for the open access.
  template <class Callback>
  void lend(const Callback& callback) {
    {
      const detail::ScopedValue lent(lent_, true);
      callback();
    }
    close_unless_deferred();
  }

  /// Call it before a collective of the model. The collective's members vote from then on.
  void vote_among(const ModelGroup& group, const Operation& call);
  /// Makes the calls of the accesses that other members want before the model's next collective.
  void skip_for_others();
  /// Does the same for the experts' units, before the dense part makes its calls.
  void skip_before_dense_calls();
  /// These two end the voting, as AccessVote::stop() and AccessVote::abandon() do.
  void stop_vote() { vote_.stop(site_); }
  void abandon_vote() { vote_.abandon(); }

 private:
  const UnitAccess& latest() const { return accesses_[next_ - 1]; }
  /// Makes the calls of the accesses that another member has made before the voting began.
  void catch_up();
  void skip_until(std::size_t end);
  void open_next();
  void close_unless_deferred();
  void close();

  const ProcessGroup& group_;
  const CallSite& site_;
  Open open_;
  Close close_;

  std::vector<UnitAccess> accesses_;
  std::size_t next_ = 0;               // The index of the next access to open.
  std::size_t pass_end_ = 0;           // The index after the last access of the current pass.
  std::deque<std::size_t> pass_ends_;  // The same for each later pass.
  bool pass_has_accesses_ = false;
  bool is_open_ = false;            // Whether the latest access has not been closed.
  bool lent_ = false;               // Whether its callback is running.
  bool defers_reductions_ = false;  // Whether a backward access stays open until the next access.
  AccessVote vote_;
};

}  // namespace rankwise::train

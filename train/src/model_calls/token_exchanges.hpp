// Remembers the calls by which a rank may have exchanged tokens with experts. GradientSync uses it
// to tell experts whose step follows the dense one from a separate model. docs/experts.md lists
// the calls that count.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "model_calls/member_set.hpp"
#include "rankwise/operation.hpp"

namespace rankwise::train {

/// The calls that one object has seen from the end of one of its steps to the end of the next.
class TokenExchanges {
 public:
  /// Notes a call. `in_model` says whether one of the object's callbacks makes it.
  /// `is_library_call` is slow, so it is asked only about a collective that would otherwise be
  /// noted.
  void note(const Operation& call, bool in_model, bool before_first_step,
            const std::function<bool()>& is_library_call);
  /// Returns the line of a call that reaches beyond the `small` group, but not beyond the `large`.
  /// `of_small` says that this is the record of the smaller group's object.
  std::optional<CallSite> find(const MemberSet& small, const MemberSet& large, bool of_small) const;

 private:
  struct Collective {
    std::shared_ptr<const std::vector<int>> members;
    CallSite site;
    /// Whether dense layers make such calls too. It then counts only in the experts' callback.
    bool is_common;
  };

  std::vector<Collective> collectives_;
  std::map<int, CallSite> peers_;  // The transfers that the callbacks have made, by world rank.
};

}  // namespace rankwise::train

// Implements the functions of GradientSync that join a dense object and its experts. Their steps
// then run as one, in gradient_sync.cpp.

#include <fmt/format.h>

#include <tuple>

#include "parameters/trainable.hpp"
#include "rankwise/detail/text.hpp"
#include "step/gradient_sync.hpp"

namespace rankwise::detail {

void GradientSync::add_experts(const std::shared_ptr<GradientSync>& experts, CallSite site) {
  const HelperCall call("add_experts", group_, std::move(site));
  require_experts_fit(*experts, call);
  train::Parameters all = parameters_;
  all.insert(all.end(), experts->parameters_.begin(), experts->parameters_.end());
  std::ignore = train::trainable(all);  // It refuses memory that the two share.
  // Where the micro-batches are shared unevenly, the two may leave different members idle.
  if (experts->assignment_.micro_batches.size() < assignment_.micro_batches.size()) {
    experts->assignment_.micro_batches = assignment_.micro_batches;
    experts->after_new_assignment(call.site);
  }
  all_parameters_ = std::move(all);
  experts_ = experts;
  counts_name_ += " with experts";  // So a member that has added none gets a MismatchError.
  experts->dense_ = weak_from_this();
  experts->in_model_ = in_model_;
  experts->last_step_ = {};
  tied_.reset();
}

void GradientSync::require_experts_fit(const GradientSync& experts, const HelperCall& call) const {
  if (&experts == this) call.refuse("an object cannot be its own experts");
  if (has_two_parts() || experts.has_two_parts())
    call.refuse("one of the two has been in add_experts before; put all experts into one object");
  if (step_ || experts.step_) call.refuse("call it between two steps");
  if (separate_model_ || experts.separate_model_)
    call.refuse("the two are parts of one model, so neither may set separate_model");
  if (!members_.contains(global_ranks(experts.group_)))
    call.refuse("the experts' group has a rank that the dense group lacks");
  const train::MicroBatchAssignment& theirs = experts.assignment_;
  if (theirs.rounds != assignment_.rounds) {
    call.refuse(fmt::format(
        "the dense object's rounds() are {}, but the experts' are {}\n"
        "hint: the experts' micro_batches count only those of their own group's members",
        assignment_.rounds, theirs.rounds));
  }
  for (const train::ModelParameter& parameter : experts.model_) {
    if (indices_.contains(parameter.name))
      call.refuse(fmt::format("both objects have a parameter {}", quote(parameter.name)));
  }
  if (was_listed_) {
    call.refuse(
        "the dense object's parameters() or state() has been called, so an optimizer, a guard or a "
        "checkpoint may lack the experts; call add_experts first");
  }
}

std::vector<GradientSync*> GradientSync::parts() {
  if (experts_) return {this, experts_.get()};
  return {this};
}

bool GradientSync::has_idle_members() const {
  if (const std::shared_ptr<const GradientSync> dense = dense_.lock())
    return dense->has_idle_members();
  return options_.total_micro_batches() != std::int64_t{assignment_.rounds} * options_.contexts();
}

}  // namespace rankwise::detail

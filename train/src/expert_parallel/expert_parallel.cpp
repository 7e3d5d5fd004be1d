// Implements ExpertParallel and Routing. Each of the four calls that move rows is one uneven
// alltoall, which carries a row for each choice. A kernel before it sorts the rows by their
// receiver, and another after it puts them in place. A step that would change nothing is left out.

#include "rankwise/train/expert_parallel.hpp"

#include <fmt/format.h>

#include "expert_parallel/routing_plan.hpp"
#include "expert_parallel/row_jobs.hpp"
#include "parameters/parts.hpp"
#include "rankwise/detail/local_access.hpp"
#include "rankwise/detail/memory.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "util/capture.hpp"

namespace rankwise::train {
namespace {

/// Returns why `rows` cannot hold the rows of this member's experts, or an empty string if it can.
std::string why_not_rows(const detail::RoutingPlan& plan, const Tensor& rows) {
  if (rows.shape().size() > 0 && rows.shape()[0] == plan.rows()) return "";
  return fmt::format("`rows` is {}, but the routing gives this member's experts {} rows",
                     to_string(rows), plan.rows());
}

}  // namespace

/// One call that moves rows between a member's own tensor and the experts' rows.
class ExpertParallel::Exchange {
 public:
  /// Says what the member's own tensor has an entry for.
  enum class Entry : std::uint8_t { Token, Choice };

  Exchange(ExpertParallel& owner, const Routing& routing, Entry entry, std::string name,
           CallSite site)
      : owner_(owner),
        call_(std::move(name), owner.group_, std::move(site)),
        plan_(plan_of(routing)),
        entry_(entry) {}

  void to_experts(const Tensor& own, const Tensor& rows) const {
    require_shapes(own, rows);
    const detail::RoutingPlan::Indices indices = prepare(own, rows);
    const Tensor entries = entries_of(own, rows);
    const std::int64_t divisor = entry_ == Entry::Token ? plan_.choices_per_token() : 1;
    if (owner_.group_.size() == 1)
      return gather_rows(entries, indices.choice_of_sent, divisor, rows, call_.site);

    const BufferPool::Allocation sent = acquire(plan_.sent(), rows);
    const BufferPool::Allocation received = received_rows(rows);
    gather_rows(entries, indices.choice_of_sent, divisor, sent.tensor, call_.site);
    alltoall(sent.tensor, received.tensor, plan_.send_rows(), plan_.recv_rows());
    if (plan_.reorders_received())
      gather_rows(received.tensor, indices.received_of_row, 1, rows, call_.site);
  }

  void from_experts(const Tensor& rows, const Tensor& own) const {
    require_shapes(own, rows);
    if (entry_ == Entry::Token && !detail::is_float(own.dtype())) {
      call_.refuse(
          fmt::format("it adds floats of 16 bits or more, and not {}\n"
                      "hint: combine_choices returns rows of any dtype, without a sum",
                      to_string(own.dtype())));
    }
    const detail::RoutingPlan::Indices indices = prepare(rows, own);
    BufferPool::Allocation sent{rows};
    if (owner_.group_.size() > 1) {
      sent = acquire(plan_.sent(), rows);
      const BufferPool::Allocation received = received_rows(rows);
      if (plan_.reorders_received())
        gather_rows(rows, indices.row_of_received, 1, received.tensor, call_.site);
      alltoall(received.tensor, sent.tensor, plan_.recv_rows(), plan_.send_rows());
    }
    if (entry_ == Entry::Token) {
      sum_rows(sent.tensor, indices.sent_of_choice, own, call_.site);
    } else {
      gather_rows(sent.tensor, indices.sent_of_choice, 1, entries_of(own, rows), call_.site);
    }
  }

 private:
  detail::RoutingPlan& plan_of(const Routing& routing) const {
    if (!routing.plan_) call_.refuse("the routing is a placeholder; get one from route");
    if (!routing.plan_->is_for(owner_.group_, owner_.experts_))
      call_.refuse("the routing was made for another group, or for another number of experts");
    return *routing.plan_;
  }

  void require_shapes(const Tensor& own, const Tensor& rows) const {
    if (const std::string reason = why_not_rows(plan_, rows); !reason.empty()) call_.refuse(reason);
    const bool per_token = entry_ == Entry::Token;
    const Shape row = rows.shape().row();
    const Shape wanted =
        (per_token ? row : row.stacked(plan_.choices_per_token())).stacked(plan_.tokens());
    if (own.shape() != wanted || own.dtype() != rows.dtype() || own.device() != rows.device()) {
      call_.refuse(fmt::format(
          "`{}` is {} and `rows` is {}. The routing has {} tokens with {} choices each, so the "
          "first must be {}, of the second's dtype and device",
          per_token ? "tokens" : "choices", to_string(own), to_string(rows), plan_.tokens(),
          plan_.choices_per_token(), to_string(wanted)));
    }
  }

  /// Checks the memory of both tensors, and returns the indices on their device.
  detail::RoutingPlan::Indices prepare(const Tensor& in, const Tensor& out) const {
    if (out.read_only() || detail::overlap(in, out))
      call_.refuse("its output wraps const memory, or overlaps its input");
    detail::check_local_read(in, call_.name, call_.site);
    detail::check_local_write(out, call_.name, call_.site);
    return plan_.indices_on(out.device(), *owner_.index_pool_, call_);
  }

  /// Returns a view of the member's own tensor that has one row for each entry.
  Tensor entries_of(const Tensor& own, const Tensor& rows) const {
    if (entry_ == Entry::Token) return own;
    return own.reshape(rows.shape().row().stacked(plan_.tokens() * plan_.choices_per_token()));
  }

  BufferPool::Allocation acquire(std::int64_t count, const Tensor& like) const {
    return detail::acquire_rows(*owner_.row_pool_, count, like.shape().row(), like.dtype(),
                                like.device(), call_.site);
  }

  /// Returns the memory for the rows in the order in which the alltoall has them.
  BufferPool::Allocation received_rows(const Tensor& rows) const {
    return plan_.reorders_received() ? acquire(plan_.rows(), rows) : BufferPool::Allocation{rows};
  }

  // Two routings may have the same counts. The name holds the routing's number, so that the
  // collective compares that too. Naming `in` itself would rename the program's allocation.
  void alltoall(const Tensor& in, const Tensor& out, const Rows& send_rows,
                const Rows& recv_rows) const {
    const std::string name = fmt::format("{} by routing {}", call_.name, plan_.number());
    const Tensor named = detail::view_as(in, detail::meta_like(in).named(name));
    owner_.group_.ialltoall(named, out, send_rows, recv_rows, call_.site)
        .wait(Stream::current(out.device()), call_.site);
  }

  ExpertParallel& owner_;
  detail::HelperCall call_;
  detail::RoutingPlan& plan_;
  Entry entry_;
};

std::int64_t Routing::rows() const { return plan_ ? plan_->rows() : 0; }

Tensor Routing::rows_of(int local_expert, const Tensor& rows) const {
  const std::int64_t experts = plan_ ? std::ssize(plan_->expert_starts()) - 1 : 0;
  if (local_expert < 0 || local_expert >= experts) {
    throw UsageError(fmt::format(
        "rows_of: there is no local expert {}. The routing has {} on this member, counted from 0",
        local_expert, experts));
  }
  if (const std::string reason = why_not_rows(*plan_, rows); !reason.empty())
    throw UsageError("rows_of: " + reason);
  const Rows& starts = plan_->expert_starts();
  return rows.slice(starts[local_expert], starts[local_expert + 1]);
}

ExpertParallel::ExpertParallel(ProcessGroup group, int experts)
    : group_(std::move(group)),
      experts_(experts),
      row_pool_(std::make_shared<BufferPool>()),
      index_pool_(std::make_shared<BufferPool>()) {
  if (experts < 1)
    throw UsageError(fmt::format("ExpertParallel needs at least 1 expert, and not {}", experts));
}

int ExpertParallel::first_expert() const {
  return static_cast<int>(share_start(experts_, group_.rank(), group_.size()));
}

int ExpertParallel::local_experts() const {
  return static_cast<int>(share_start(experts_, group_.rank() + 1, group_.size())) - first_expert();
}

Routing ExpertParallel::route(const Tensor& choices, CallSite site) {
  const detail::HelperCall call("route", group_, std::move(site));
  if (choices.shape().size() != 2 ||
      (choices.dtype() != DType::Int32 && choices.dtype() != DType::Int64)) {
    call.refuse(fmt::format("the choices are {}, but must be int32 or int64 of shape [tokens, k]",
                            to_string(choices)));
  }
  if (is_capturing(choices.device()) || is_capturing(group_.device())) {
    call.refuse(
        "the host must count each expert's rows anew in every step, so a CUDA graph cannot hold "
        "it\nhint: queue the steps of a model with experts without capturing them");
  }
  detail::check_local_read(choices, call.name, call.site);
  Routing routing;
  routing.plan_ = std::make_shared<detail::RoutingPlan>(call, experts_, choices);
  // The stream has just been waited for, so the copy holds up less now than it would later.
  routing.plan_->indices_on(choices.device(), *index_pool_, call);
  return routing;
}

void ExpertParallel::dispatch(const Routing& routing, const Tensor& tokens, const Tensor& rows,
                              CallSite site) {
  Exchange(*this, routing, Exchange::Entry::Token, "dispatch", std::move(site))
      .to_experts(tokens, rows);
}

void ExpertParallel::combine(const Routing& routing, const Tensor& rows, const Tensor& tokens,
                             CallSite site) {
  Exchange(*this, routing, Exchange::Entry::Token, "combine", std::move(site))
      .from_experts(rows, tokens);
}

void ExpertParallel::dispatch_choices(const Routing& routing, const Tensor& choices,
                                      const Tensor& rows, CallSite site) {
  Exchange(*this, routing, Exchange::Entry::Choice, "dispatch_choices", std::move(site))
      .to_experts(choices, rows);
}

void ExpertParallel::combine_choices(const Routing& routing, const Tensor& rows,
                                     const Tensor& choices, CallSite site) {
  Exchange(*this, routing, Exchange::Entry::Choice, "combine_choices", std::move(site))
      .from_experts(rows, choices);
}

std::size_t ExpertParallel::bytes() const { return row_pool_->bytes() + index_pool_->bytes(); }

}  // namespace rankwise::train

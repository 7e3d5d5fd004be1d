// Implements RoutingPlan, by a counting sort of the choices. The members exchange their counts in
// one alltoall on the host, in which a member sends about 8 bytes for each expert and each member.

#include "expert_parallel/routing_plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "parameters/parts.hpp"
#include "rankwise/detail/group/attachments.hpp"
#include "rankwise/detail/group/internal_group.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "util/capture.hpp"
#include "util/collective_errors.hpp"

namespace rankwise::detail {
namespace {

using train::share_start;

/// Returns the choices on the host. Those without values take the experts in turn. Each member goes
/// on where the one before it would stop, so that few tokens do not all choose the first experts.
Rows read_choices(const Tensor& choices, int experts, const HelperCall& call) {
  const Tensor host = on_host(choices, call.site);
  Rows result(choices.numel());
  if (!has_values(choices.device())) {
    const std::int64_t first = choices.numel() % experts * call.group.rank();
    for (std::int64_t i = 0; i < choices.numel(); ++i) result[i] = (first + i) % experts;
  } else if (choices.dtype() == DType::Int32) {
    std::ranges::copy(host.values<const std::int32_t>(), result.begin());
  } else {
    std::ranges::copy(host.values<const std::int64_t>(), result.begin());
  }
  return result;
}

/// Collective: takes this member's count of rows for each expert, and returns each member's counts
/// for this member's experts. Returns nothing on all members unless all are `valid`.
std::optional<std::vector<Rows>> exchange_counts(const HelperCall& call, const Rows& counts,
                                                 bool valid) {
  const int members = call.group.size();
  const std::int64_t experts = std::ssize(counts);
  const auto start = [&](int member) { return share_start(experts, member, members); };
  // The message for a member holds `valid` and its experts' counts, padded to the largest share.
  const std::int64_t length = 1 + start(1);
  Rows messages(members * length);
  for (int member = 0; member < members; ++member) {
    const auto message = messages.begin() + member * length;
    *message = valid ? 1 : 0;
    std::copy(counts.begin() + start(member), counts.begin() + start(member + 1), message + 1);
  }
  if (members > 1) {
    // Other numbers of experts may give messages of this length too, so the name holds the number.
    const Tensor all =
        Tensor::wrap(std::span(messages)).named(fmt::format("route to {} experts", experts));
    call.group.alltoall(all, all, call.site);
  }

  const std::int64_t local = start(call.group.rank() + 1) - start(call.group.rank());
  std::vector<Rows> received;
  for (auto message = messages.begin(); message != messages.end(); message += length) {
    if (*message == 0) return std::nullopt;
    received.emplace_back(message + 1, message + 1 + local);
  }
  return received;
}

/// All objects on a group share one count, so that no two of the group's routings look alike.
std::uint64_t next_routing_number(const ProcessGroup& group) {
  const std::string key = fmt::format("routings of group {}", id_of(group));
  return ++*attachments_of(group).get<std::uint64_t>(key);
}

}  // namespace

BufferPool::Allocation acquire_rows(BufferPool& pool, std::int64_t count, const Shape& row,
                                    DType dtype, const Device& device, const CallSite& site) {
  const auto floor = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(count)));
  const std::int64_t step = std::max<std::int64_t>(floor / 8, 1);
  BufferPool::Allocation allocation =
      pool.acquire(row.stacked((count + step - 1) / step * step), dtype, device, site);
  allocation.tensor = allocation.tensor.slice(0, count);
  return allocation;
}

RoutingPlan::RoutingPlan(const HelperCall& call, int experts, const Tensor& choices)
    : group_id_(id_of(call.group)),
      experts_(experts),
      tokens_(choices.shape()[0]),
      choices_per_token_(choices.shape()[1]) {
  const Rows chosen = read_choices(choices, experts, call);
  const auto wrong = std::ranges::find_if(
      chosen, [&](std::int64_t expert) { return expert < -1 || expert >= experts; });
  Rows counts(experts);
  for (const std::int64_t expert : std::span(chosen.begin(), wrong)) {
    if (expert >= 0) ++counts[expert];
  }
  const auto received = exchange_counts(call, counts, wrong == chosen.end());
  if (!received) {
    train::run_and_share_error(call, [&] {
      if (wrong == chosen.end()) return;
      call.refuse(
          fmt::format("token {} chooses expert {}, but the experts are 0 to {}, and -1 means none",
                      (wrong - chosen.begin()) / choices_per_token_, *wrong, experts - 1));
    });
  }
  number_ = next_routing_number(call.group);

  const int members = call.group.size();
  expert_starts_.resize(received.value().front().size() + 1);
  for (int member = 0; member < members; ++member) {
    send_rows_.push_back(std::reduce(counts.begin() + share_start(experts, member, members),
                                     counts.begin() + share_start(experts, member + 1, members)));
    const Rows& from_member = (*received)[member];
    recv_rows_.push_back(std::reduce(from_member.begin(), from_member.end()));
    for (std::size_t e = 0; e < from_member.size(); ++e) expert_starts_[e + 1] += from_member[e];
  }
  std::partial_sum(expert_starts_.begin(), expert_starts_.end(), expert_starts_.begin());
  sent_ = std::reduce(counts.begin(), counts.end());

  indices_ = Tensor::zeros({choices.numel() + sent_ + (reorders_received() ? 2 * rows() : 0)},
                           DType::Int64);
  index_sent(chosen, counts);
  if (reorders_received()) index_received(*received);
}

bool RoutingPlan::is_for(const ProcessGroup& group, int experts) const {
  return group_id_ == id_of(group) && experts_ == experts;
}

RoutingPlan::Indices RoutingPlan::indices_on(const Device& device, BufferPool& pool,
                                             const HelperCall& call) {
  if (device == Device::cpu()) return views_of(indices_);
  auto copy = std::ranges::find_if(
      copies_, [&](const BufferPool::Allocation& made) { return made.tensor.device() == device; });
  const bool captures = train::is_capturing(device);
  if (copy == copies_.end()) {
    if (captures) {
      call.refuse(fmt::format(
          "the host must first copy the routing to {}, so a CUDA graph cannot hold this call\n"
          "hint: give route its choices on that GPU, or use the routing once before the capture",
          to_string(device)));
    }
    const BufferPool::Allocation buffer =
        acquire_rows(pool, indices_.numel(), {}, DType::Int64, device, call.site);
    buffer.tensor.copy_from(indices_, call.site);
    copy = copies_.insert(copy, buffer);
  }
  // The graph reserves the buffer, so that no later routing overwrites it.
  if (captures)
    keep_with_graph(Stream::current(device), std::make_shared<BufferPool::Allocation>(*copy));
  return views_of(copy->tensor);
}

RoutingPlan::Indices RoutingPlan::views_of(const Tensor& all) const {
  const std::int64_t choices = tokens_ * choices_per_token_;
  const std::int64_t received = choices + sent_;
  const std::int64_t middle = std::midpoint(received, all.numel());
  return {all.slice(0, choices), all.slice(choices, received), all.slice(received, middle),
          all.slice(middle, all.numel())};
}

void RoutingPlan::index_sent(std::span<const std::int64_t> choices, const Rows& counts) {
  const Indices indices = views_of(indices_);
  const std::span sent_of_choice = indices.sent_of_choice.values<std::int64_t>();
  const std::span choice_of_sent = indices.choice_of_sent.values<std::int64_t>();
  Rows next(counts.size());
  std::exclusive_scan(counts.begin(), counts.end(), next.begin(), std::int64_t{0});
  for (std::int64_t choice = 0; choice < std::ssize(choices); ++choice) {
    const std::int64_t sent = choices[choice] < 0 ? -1 : next[choices[choice]]++;
    sent_of_choice[choice] = sent;
    if (sent >= 0) choice_of_sent[sent] = choice;
  }
}

void RoutingPlan::index_received(const std::vector<Rows>& counts) {
  const Indices indices = views_of(indices_);
  const std::span row_of_received = indices.row_of_received.values<std::int64_t>();
  const std::span received_of_row = indices.received_of_row.values<std::int64_t>();
  Rows next = expert_starts_;
  std::int64_t received = 0;
  for (const Rows& from_member : counts) {
    for (std::size_t expert = 0; expert < from_member.size(); ++expert) {
      for (std::int64_t i = 0; i < from_member[expert]; ++i, ++received, ++next[expert]) {
        row_of_received[received] = next[expert];
        received_of_row[next[expert]] = received;
      }
    }
  }
}

}  // namespace rankwise::detail

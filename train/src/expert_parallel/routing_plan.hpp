// RoutingPlan, the state behind a Routing. It works out on the host where each row lies on its way
// from a token to an expert. Only ExpertParallel uses it.
//
// A row has four places. A *choice* is an element of the [tokens, k] tensor that route() got. A
// member's *sent* rows are its choices other than -1, ordered by expert and then by token. Its
// *received* rows are those that an alltoall makes of all members' sent rows, so they are ordered
// by source member first. The experts' *rows* are the same, ordered by local expert first.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "rankwise/detail/helpers/helper_call.hpp"
#include "util/buffer_pool.hpp"

namespace rankwise::detail {

/// Returns `count` rows from the pool. Counts change from call to call, so the buffer is up to an
/// eighth larger, and a slightly larger count later needs no new one.
BufferPool::Allocation acquire_rows(BufferPool& pool, std::int64_t count, const Shape& row,
                                    DType dtype, const Device& device, const CallSite& site);

class RoutingPlan {
 public:
  /// Int64 tensors that lead from one place of a row to the next. The last two are empty unless
  /// reorders_received().
  struct Indices {
    Tensor sent_of_choice;  ///< It holds -1 for a choice of no expert.
    Tensor choice_of_sent;
    Tensor row_of_received;
    Tensor received_of_row;
  };

  /// Collective: implements ExpertParallel::route() for `choices` of a valid shape and dtype.
  RoutingPlan(const HelperCall& call, int experts, const Tensor& choices);

  /// Returns whether the plan was made for this group and this number of experts.
  bool is_for(const ProcessGroup& group, int experts) const;
  /// Returns which of the group's routings this is. It counts from 1, alike on all members.
  std::uint64_t number() const { return number_; }

  std::int64_t tokens() const { return tokens_; }
  std::int64_t choices_per_token() const { return choices_per_token_; }
  std::int64_t sent() const { return sent_; }
  std::int64_t rows() const { return expert_starts_.back(); }
  /// These two return the number of rows for each member in the alltoall toward the experts.
  const Rows& send_rows() const { return send_rows_; }
  const Rows& recv_rows() const { return recv_rows_; }
  /// Returns each local expert's first row, and then rows().
  const Rows& expert_starts() const { return expert_starts_; }
  /// Returns false if the received rows are the experts' rows, whatever the choices.
  bool reorders_received() const { return recv_rows_.size() > 1 && expert_starts_.size() > 2; }

  /// Returns the indices on `device`. The first call for a GPU copies them there, into a buffer of
  /// `pool`, and waits for the current stream.
  Indices indices_on(const Device& device, BufferPool& pool, const HelperCall& call);

 private:
  Indices views_of(const Tensor& all) const;
  void index_sent(std::span<const std::int64_t> choices, const Rows& counts);
  void index_received(const std::vector<Rows>& counts);

  std::uint64_t group_id_;
  int experts_;
  std::uint64_t number_ = 0;
  std::int64_t tokens_;
  std::int64_t choices_per_token_;
  std::int64_t sent_ = 0;
  Rows send_rows_;
  Rows recv_rows_;
  Rows expert_starts_;
  Tensor indices_;  // The four tensors of Indices, end to end on the host.
  std::vector<BufferPool::Allocation> copies_;  // The same on other devices.
};

}  // namespace rankwise::detail

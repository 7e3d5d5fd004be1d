// Implements plan_restore(). A member takes a piece from itself if it has kept it, and otherwise
// from the holder that has had the least to send so far.

#include "elastic/restore_plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "parameters/packing.hpp"
#include "parameters/piece_tree.hpp"
#include "rankwise/detail/driver.hpp"
#include "rankwise/detail/text.hpp"
#include "util/collective_errors.hpp"

namespace rankwise::train {
namespace {

/// A piece that a member has kept, or wants.
struct ListedPiece {
  std::string name;
  DType dtype;
  bool has_values;
  bool may_be_missing;
  Piece piece;

  /// Returns what must not change from one generation to the next.
  std::string kind() const {
    return fmt::format("{}{}{}", to_string(dtype),
                       to_string(shape_in_files(piece.part.whole, piece.part.stored_shape)),
                       has_values ? "" : " without values");
  }
};

void pack_listed(Packer& out, const std::string& name, const Tensor& tensor, bool may_be_missing,
                 const Piece& piece) {
  out.text(name).number(static_cast<std::int64_t>(tensor.dtype()));
  out.number(detail::has_values(tensor.device()) ? 1 : 0).number(may_be_missing ? 1 : 0);
  out.piece(piece);
}

ListedPiece unpack_listed(Unpacker& in) {
  return {in.text(), static_cast<DType>(in.number()), in.number() != 0, in.number() != 0,
          in.piece()};
}

std::string pack_kept(const MemberRecord& record) {
  Packer out;
  out.number(record.knows_the_run ? 1 : 0);
  if (!record.kept) return std::move(out.bytes);
  out.number(record.kept->step).number(record.kept->is_torn ? 1 : 0);
  for (const auto& [name, kept] : record.kept->pieces)
    pack_listed(out, name, kept.elements, false, kept.piece);
  return std::move(out.bytes);
}

std::string pack_entries(const State& state) {
  Packer out;
  for (const auto& [name, entry] : detail::entries_of(state)) {
    pack_listed(out, name, entry.tensor, entry.if_missing != nullptr,
                piece_of(entry.tensor, entry.part));
  }
  return std::move(out.bytes);
}

std::string pack_plan(const RestorePlan& plan) {
  Packer out;
  out.number(plan.step.value_or(-1)).text(plan.loss).number(std::ssize(plan.missing));
  for (const std::string& name : plan.missing) out.text(name);
  for (const auto& [name, source, target, kept, wanted] : plan.moves)
    out.text(name).number(source).number(target).piece(kept).piece(wanted);
  return std::move(out.bytes);
}

RestorePlan unpack_plan(std::string_view bytes) {
  Unpacker in{bytes};
  RestorePlan plan;
  if (const std::int64_t step = in.number(); step >= 0) plan.step = step;
  plan.loss = in.text();
  plan.missing.resize(in.number());
  for (std::string& name : plan.missing) name = in.text();
  while (!in.bytes.empty()) {
    plan.moves.push_back({in.text(), static_cast<int>(in.number()), static_cast<int>(in.number()),
                          in.piece(), in.piece()});
  }
  return plan;
}

class RestorePlanner {
 public:
  explicit RestorePlanner(const detail::HelperCall& call)
      : call_(call), plans_(call.group.size()), sent_(call.group.size()) {}

  /// Takes what pack_kept() gave on each member, in the order of the members.
  void add_kept(int member, std::string_view bytes) {
    Unpacker in{bytes};
    knows_the_run_ |= in.number() != 0;
    if (in.bytes.empty()) return;
    const std::int64_t step = in.number();
    require_whole_step(member, step, in.number() != 0);
    while (!in.bytes.empty()) {
      const ListedPiece listed = unpack_listed(in);
      KeptTensor& tensor = tensors_.try_emplace(listed.name, KeptTensor{listed}).first->second;
      if (listed.piece.count == 0) continue;
      std::vector<int>& holders = tensor.holders[listed.piece];
      if (holders.empty()) tensor.elements += listed.piece.count;
      holders.push_back(member);
    }
  }

  /// Takes what pack_entries() gave on a member, after all add_kept().
  void add_wanted(int member, std::string_view bytes) {
    for (Unpacker in{bytes}; step_ && gone_.empty() && !in.bytes.empty();)
      add_wanted(member, unpack_listed(in));
  }

  std::vector<std::string> packed_plans() {
    std::vector<std::string> packed;
    packed.reserve(plans_.size());
    for (RestorePlan& plan : plans_) {
      plan.step = step_;
      if (!gone_.empty()) {
        plan = {.loss = fmt::format("no survivor has all of {} as of step {}", gone_, *step_)};
      } else if (!step_ && !knows_the_run_) {
        plan.loss = "only newcomers have survived, and none has the state yet";
      }
      packed.push_back(pack_plan(std::exchange(plan, {})));
    }
    return packed;
  }

 private:
  struct KeptTensor {
    ListedPiece first;
    /// The members that have kept each distinct piece, in rising order.
    std::map<Piece, std::vector<int>, decltype(&comes_before)> holders{&comes_before};
    std::int64_t elements = 0;  ///< The number of elements in those pieces.
    std::optional<PieceTree> tree;
  };

  void require_whole_step(int member, std::int64_t step, bool is_torn) {
    if (is_torn) {
      throw UsageError(
          fmt::format("{} at {}: an exception has left rank {}'s update of step {}, so its state "
                      "may be half updated\nhint: an update must make no communication call",
                      call_.name, call_.location(), member, step),
          {member});
    }
    if (!step_) std::tie(step_, first_keeper_) = std::pair(step, member);
    if (step == *step_) return;
    throw MismatchError(
        fmt::format("{} at {}: internal error: rank {} has kept step {}, but rank {} step {}",
                    call_.name, call_.location(), first_keeper_, *step_, member, step),
        {first_keeper_, member});
  }

  void add_wanted(int member, const ListedPiece& wanted) {
    const std::int64_t whole = numel_of(wanted.piece.part.whole);
    const auto found = tensors_.find(wanted.name);
    if (found == tensors_.end() && (wanted.may_be_missing || whole == 0))
      return plans_[member].missing.push_back(wanted.name);
    if (found != tensors_.end()) require_same_kind(member, found->second.first, wanted);
    if (found == tensors_.end() || found->second.elements < whole) {
      gone_ = detail::quote(wanted.name);
      return;
    }

    KeptTensor& tensor = found->second;
    if (!tensor.tree) {
      std::vector<const Piece*> pieces;
      pieces.reserve(tensor.holders.size());
      for (const auto& [piece, holders] : tensor.holders) pieces.push_back(&piece);
      tensor.tree.emplace(pieces);
    }
    tensor.tree->find(piece_around(wanted.piece, tensor.first.piece.part.whole),
                      [&](const Piece& kept, std::size_t /*index*/) {
                        add_move(member, wanted, kept, tensor.holders.at(kept));
                      });
  }

  void require_same_kind(int member, const ListedPiece& kept, const ListedPiece& wanted) const {
    if (kept.kind() == wanted.kind()) return;
    throw MismatchError(
        fmt::format("{} at {}: tensor {}: it was {} in an earlier generation, but is {} on rank "
                    "{}\nhint: a generation may split a tensor in another way, but not change it",
                    call_.name, call_.location(), detail::quote(wanted.name), kept.kind(),
                    wanted.kind(), member),
        {member});
  }

  void add_move(int member, const ListedPiece& wanted, const Piece& kept,
                const std::vector<int>& holders) {
    Move move{wanted.name, member, member, kept, wanted.piece};
    if (!std::ranges::binary_search(holders, member)) {
      move.source = std::ranges::min(holders, {}, [&](int holder) { return sent_[holder]; });
      sent_[move.source] += std::min(kept.count, wanted.piece.count);
      plans_[move.source].moves.push_back(move);
    }
    plans_[member].moves.push_back(std::move(move));
  }

  const detail::HelperCall& call_;
  std::vector<RestorePlan> plans_;
  std::vector<std::int64_t> sent_;  // About how many elements each member must send.
  std::map<std::string, KeptTensor> tensors_;
  std::optional<std::int64_t> step_;
  int first_keeper_ = 0;
  bool knows_the_run_ = false;
  std::string gone_;  // The quoted name of a tensor that lacks elements.
};

}  // namespace

RestorePlan plan_restore(const detail::HelperCall& call, const MemberRecord& record,
                         const State& state) {
  const std::vector<std::string> kept = call.gather(pack_kept(record), 0);
  const std::vector<std::string> wanted = call.gather(pack_entries(state), 0);
  std::vector<std::string> plans;
  run_and_share_error(call, [&] {
    if (call.group.rank() != 0) return;
    RestorePlanner planner(call);
    for (int member = 0; member < call.group.size(); ++member)
      planner.add_kept(member, kept[member]);
    for (int member = 0; member < call.group.size(); ++member)
      planner.add_wanted(member, wanted[member]);
    plans = planner.packed_plans();
  });
  return unpack_plan(call.scatter(plans, 0));
}

}  // namespace rankwise::train

// Implements assign_owners(). The group's rank 0 gathers all pieces, picks the owners and sends
// each member its answers. Only that member sees all pieces, so that the memory of a simulated
// world stays linear in its size.

#include "parameters/ownership.hpp"

#include <fmt/format.h>

#include <map>

#include "parameters/packing.hpp"
#include "rankwise/detail/group/internal_group.hpp"
#include "rankwise/detail/text.hpp"
#include "util/collective_errors.hpp"

namespace rankwise::train {
namespace {

std::string pack_pieces(const std::vector<NamedPiece>& named_pieces) {
  Packer out;
  for (const auto& [name, dtype, piece, fingerprint] : named_pieces) {
    out.text(name).number(static_cast<std::int64_t>(dtype)).piece(piece);
    out.number(static_cast<std::int64_t>(fingerprint));
  }
  return std::move(out.bytes);
}

NamedPiece unpack_piece(Unpacker& in) {
  return {in.text(), static_cast<DType>(in.number()), in.piece(),
          static_cast<std::uint64_t>(in.number())};
}

struct Holder {
  int member;
  std::size_t index;  // The position of this member's NamedPiece among the member's own.
  std::uint64_t fingerprint;
};

struct HeldPiece {
  Piece piece;
  std::vector<Holder> holders;
};

struct HeldTensor {
  DType dtype;
  Shape whole;
  Shape stored_shape;
  int first_member;
  std::map<std::vector<std::int64_t>, HeldPiece> pieces;
};

/// Collects the pieces of all members on rank 0, checks them and picks their owners.
class OwnerSelector {
 public:
  explicit OwnerSelector(const detail::HelperCall& call)
      : call_(call), owned_bytes_(call.group.size()), ownerships_(call.group.size()) {}

  /// Adds the serialized pieces of one member.
  void add(int member, std::string_view bytes) {
    for (Unpacker in{bytes}; !in.bytes.empty(); ownerships_[member].emplace_back())
      add(member, unpack_piece(in));
  }

  /// Returns for each member the serialized ownerships of its pieces, in order.
  std::vector<std::string> select_owners() {
    // Pieces with only one holder come first, so that the replicated pieces can then even out the
    // members' bytes.
    for (const bool sole : {true, false}) {
      for (const auto& [name, tensor] : tensors_) {
        if (sole) require_tiling(name, tensor);
        for (const auto& [key, held] : tensor.pieces) {
          if ((held.holders.size() == 1) == sole) select_owner(name, tensor, held);
        }
      }
    }
    std::vector<std::string> answers;
    for (const std::vector<Ownership>& ownerships : ownerships_) {
      Packer out;
      for (const auto& [owned, holders, id] : ownerships)
        out.number(owned ? 1 : 0).number(holders).number(id);
      answers.push_back(std::move(out.bytes));
    }
    return answers;
  }

 private:
  void add(int member, const NamedPiece& named) {
    const Part& part = named.piece.part;
    HeldTensor& tensor =
        tensors_
            .try_emplace(named.name, HeldTensor{named.dtype, part.whole, part.stored_shape, member})
            .first->second;
    if (named.dtype != tensor.dtype || part.whole != tensor.whole) {
      fail(named.name, {tensor.first_member, member},
           fmt::format("it is {}{} on rank {}, but {}{} on rank {}", to_string(tensor.dtype),
                       to_string(tensor.whole), call_.group.global_rank(tensor.first_member),
                       to_string(named.dtype), to_string(part.whole),
                       call_.group.global_rank(member)),
           "a name means one tensor on all ranks; one that is split needs its `part`");
    }
    if (part.stored_shape != tensor.stored_shape) {
      fail(named.name, {tensor.first_member, member},
           fmt::format("its stored shape is {} on rank {}, but {} on rank {}",
                       to_string(shape_in_files(tensor.whole, tensor.stored_shape)),
                       call_.group.global_rank(tensor.first_member),
                       to_string(shape_in_files(part.whole, part.stored_shape)),
                       call_.group.global_rank(member)),
           "give all its parts the same `stored_shape`");
    }
    std::vector key{part.first, named.piece.count};
    key.insert(key.end(), part.corner.begin(), part.corner.end());
    key.insert(key.end(), part.block.begin(), part.block.end());
    HeldPiece& held = tensor.pieces.try_emplace(key, HeldPiece{named.piece}).first->second;
    held.holders.push_back({member, ownerships_[member].size(), named.fingerprint});
  }

  void require_tiling(const std::string& name, const HeldTensor& tensor) const {
    std::vector<Piece> pieces;
    pieces.reserve(tensor.pieces.size());
    for (const auto& [key, held] : tensor.pieces) pieces.push_back(held.piece);
    if (const std::optional<TilingError> error = find_tiling_error(std::move(pieces))) {
      fail(name, {tensor.first_member}, error->message,
           error->cause == TilingError::Cause::Gap
               ? "pass a group whose members hold the whole model between them, such as the world"
               : "ranks that share a name must cut it alike; give a weight that stages share a "
                 "unit of its own");
    }
  }

  void select_owner(const std::string& name, const HeldTensor& tensor, const HeldPiece& held) {
    const Holder& first = held.holders.front();
    for (const Holder& holder : held.holders) {
      if (holder.fingerprint == first.fingerprint) continue;
      fail(name, {first.member, holder.member},
           fmt::format("ranks {} and {} hold replicas of it that differ",
                       call_.group.global_rank(first.member),
                       call_.group.global_rank(holder.member)),
           "what differs by rank needs a name of its own on each, or a `part`");
    }
    const Holder owner = std::ranges::min(
        held.holders, {}, [&](const Holder& holder) { return owned_bytes_[holder.member]; });
    owned_bytes_[owner.member] += static_cast<double>(held.piece.count * size_of(tensor.dtype));
    for (const Holder& holder : held.holders) {
      ownerships_[holder.member][holder.index] = {holder.member == owner.member,
                                                  std::ssize(held.holders), next_id_};
    }
    ++next_id_;
  }

  [[noreturn]] void fail(const std::string& name, std::vector<int> members, std::string_view reason,
                         std::string_view hint) const {
    for (int& member : members) member = call_.group.global_rank(member);
    std::ranges::sort(members);
    throw MismatchError(fmt::format("{} at {}: tensor {}: {}\nhint: {}", call_.name,
                                    call_.location(), detail::quote(name), reason, hint),
                        members);
  }

  const detail::HelperCall& call_;
  std::map<std::string, HeldTensor> tensors_;
  std::vector<double> owned_bytes_;
  std::vector<std::vector<Ownership>> ownerships_;
  std::int64_t next_id_ = 0;
};

}  // namespace

std::vector<Ownership> assign_owners(const detail::HelperCall& call,
                                     const std::vector<NamedPiece>& named_pieces) {
  if (detail::has_absent_ranks(call.group)) return {named_pieces.size(), Ownership{true, 1}};
  std::vector<std::string> gathered = call.gather(pack_pieces(named_pieces), 0);
  std::vector<std::string> answers;
  run_and_share_error(call, [&] {
    if (gathered.empty()) return;
    OwnerSelector selector(call);
    for (int member = 0; member < call.group.size(); ++member)
      selector.add(member, std::exchange(gathered[member], {}));
    answers = selector.select_owners();
  });

  const std::string answer = call.scatter(answers, 0);
  Unpacker in{answer};
  std::vector<Ownership> ownerships(named_pieces.size());
  for (Ownership& ownership : ownerships) ownership = {in.number() != 0, in.number(), in.number()};
  return ownerships;
}

}  // namespace rankwise::train

// Implements plan_loads(). A PieceTree for each tensor finds the stored pieces that a member needs.

#include "checkpoint/load/load_plan.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "parameters/packing.hpp"
#include "parameters/piece_tree.hpp"
#include "rankwise/detail/text.hpp"

namespace rankwise::train {
namespace {

PieceTree tree_of(const StoredTensor& tensor) {
  std::vector<const Piece*> pieces;
  pieces.reserve(tensor.pieces.size());
  for (const StoredPiece& stored : tensor.pieces) pieces.push_back(&stored.piece);
  return PieceTree(pieces);
}

struct WantedPiece {
  std::string name;
  Piece piece;
  bool doubtful;  // What has_doubtful_padding() says of it.
};

void for_each_wanted(std::string_view bytes, const std::function<void(const WantedPiece&)>& use) {
  for (Unpacker in{bytes}; !in.bytes.empty();) use({in.text(), in.piece(), in.number() != 0});
}

/// Returns an error if no piece holds some element. The pieces may have replicas.
std::optional<TilingError> find_gap(std::vector<Piece> pieces) {
  std::erase_if(pieces, [](const Piece& piece) { return piece.count == 0; });
  std::ranges::sort(pieces, comes_before);
  const auto replicas = std::ranges::unique(pieces, [](const Piece& a, const Piece& b) {
    return a.part == b.part && a.count == b.count;
  });
  pieces.erase(replicas.begin(), replicas.end());
  const std::optional<TilingError> error = find_tiling_error(std::move(pieces));
  return error && error->cause == TilingError::Cause::Gap ? error : std::nullopt;
}

class LoadPlanner {
 public:
  explicit LoadPlanner(const Manifest& manifest) : manifest_(manifest) {
    for (const auto& [name, tensor] : manifest.tensors)
      budget_ += kPiecesPerEntry * std::ssize(tensor.pieces);
  }

  /// Returns an empty string if the member should read the manifest itself.
  std::string plan(std::string_view wanted) {
    if (budget_ < 0) return "";
    Manifest own{manifest_.step};
    for_each_wanted(wanted, [&](const WantedPiece& one) { add(one.name, one.piece, own); });
    std::string packed = pack_manifest(own);
    return packed.size() <= kMaxPlanBytes ? packed : "";
  }

 private:
  // If many members each want most pieces, as replicas that load from shards do, their plans
  // together are far larger than the manifest. The budget keeps them from filling rank 0's memory.
  static constexpr std::int64_t kPiecesPerEntry = 4;
  static constexpr std::size_t kMaxPlanBytes = std::size_t{64} << 20;

  void add(const std::string& name, const Piece& wanted, Manifest& own) {
    const auto found = manifest_.tensors.find(name);
    if (found == manifest_.tensors.end()) return;
    const StoredTensor& stored = found->second;
    StoredTensor& tensor =
        own.tensors[name] = {stored.dtype, stored.shape, stored.is_weight, {}, stored.stored_shape};
    if (!stored.has_shape_of(wanted.part)) return;  // The member reports that.
    if (!trees_.contains(&stored)) trees_.emplace(&stored, tree_of(stored));
    trees_.at(&stored).find(
        piece_around(wanted, stored.shape),
        [&](const Piece& /*piece*/, std::size_t i) { tensor.pieces.push_back(stored.pieces[i]); });
    for (const StoredPiece& piece : tensor.pieces)
      own.files.try_emplace(piece.member, manifest_.files.at(piece.member));
    budget_ += kPiecesPerEntry - std::ssize(tensor.pieces);
  }

  const Manifest& manifest_;
  std::map<const StoredTensor*, PieceTree> trees_;
  std::int64_t budget_ = 1 << 16;  // The number of pieces that further plans may hold.
};

}  // namespace

std::string pack_wanted(const State& state) {
  Packer out;
  for (const auto& [name, entry] : detail::entries_of(state)) {
    out.text(name).piece(piece_of(entry.tensor, entry.part));
    out.number(has_doubtful_padding(entry.tensor, entry.part) ? 1 : 0);
  }
  return std::move(out.bytes);
}

void require_true_padding(const detail::HelperCall& call, const std::vector<std::string>& wanted) {
  struct Padded {
    int rank;
    Shape whole;
    std::vector<Piece> pieces;
  };
  std::map<std::string, Padded> padded;
  for (int member = 0; member < std::ssize(wanted); ++member) {
    for_each_wanted(wanted[member], [&](const WantedPiece& one) {
      if (one.doubtful)
        padded.try_emplace(one.name, Padded{call.group.global_rank(member), one.piece.part.whole});
    });
  }
  if (padded.empty()) return;
  for (const std::string& bytes : wanted) {
    for_each_wanted(bytes, [&](const WantedPiece& one) {
      const auto found = padded.find(one.name);
      if (found != padded.end() && found->second.whole == one.piece.part.whole)
        found->second.pieces.push_back(one.piece);
    });
  }
  for (auto& [name, tensor] : padded) {
    const std::optional<TilingError> gap = find_gap(std::move(tensor.pieces));
    if (!gap) continue;
    throw UsageError(
        fmt::format("{} at {}: tensor {}: rank {} has elements past its end, which would not be "
                    "loaded, while {}\nhint: check the `first` and `corner` of its parts, or "
                    "slice the padding off",
                    call.name, call.location(), detail::quote(name), tensor.rank, gap->message),
        {tensor.rank});
  }
}

std::vector<std::string> plan_loads(const Manifest& manifest,
                                    const std::vector<std::string>& wanted) {
  LoadPlanner planner(manifest);
  std::vector<std::string> plans(wanted.size());
  for (std::size_t member = 1; member < wanted.size(); ++member)
    plans[member] = planner.plan(wanted[member]);
  return plans;
}

}  // namespace rankwise::train

// Implements PieceTree. The pieces are sorted, and each node has half of its parent's.

#include "parameters/piece_tree.hpp"

#include <algorithm>

namespace rankwise::train {
namespace {

using BoundingBox = PieceTree::BoundingBox;

/// Returns the smallest box around a piece that is not empty.
BoundingBox box_around(const Piece& piece) {
  const Part& part = piece.part;
  BoundingBox box(part.whole.size());
  std::int64_t first = part.first;
  std::int64_t last = part.first + piece.count - 1;
  for (std::size_t d = box.size(); d-- > 0;) {
    const std::int64_t corner = part.corner[d];
    const std::int64_t extent = part.block[d];
    const bool wraps = first / extent != last / extent;
    box[d] = {corner + (wraps ? 0 : first % extent), corner + (wraps ? extent - 1 : last % extent)};
    first /= extent;
    last /= extent;
  }
  return box;
}

bool boxes_overlap(const BoundingBox& a, const BoundingBox& b) {
  return std::ranges::equal(a, b, [](const auto& x, const auto& y) {
    return x.first <= y.second && y.first <= x.second;
  });
}

}  // namespace

PieceTree::PieceTree(const std::vector<const Piece*>& pieces) {
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    if (pieces[i]->count > 0) pieces_.emplace_back(pieces[i], i);
  }
  std::ranges::sort(pieces_, [](const auto& one, const auto& other) {
    return comes_before(*one.first, *other.first);
  });
  if (pieces_.empty()) return;
  boxes_.resize(2 * pieces_.size() - 1);
  build(0, 0, pieces_.size());
}

void PieceTree::find(const Piece& wanted, const Found& found) const {
  if (!pieces_.empty() && wanted.count > 0) find(box_around(wanted), 0, 0, pieces_.size(), found);
}

void PieceTree::build(std::size_t node, std::size_t begin, std::size_t end) {
  if (end - begin == 1) {
    boxes_[node] = box_around(*pieces_[begin].first);
    return;
  }
  const std::size_t half = (end - begin) / 2;
  build(node + 1, begin, begin + half);
  build(node + 2 * half, begin + half, end);
  BoundingBox& box = boxes_[node] = boxes_[node + 1];
  for (std::size_t d = 0; d < box.size(); ++d) {
    const auto [low, high] = boxes_[node + 2 * half][d];
    box[d] = {std::min(box[d].first, low), std::max(box[d].second, high)};
  }
}

void PieceTree::find(const BoundingBox& box, std::size_t node, std::size_t begin, std::size_t end,
                     const Found& found) const {
  if (!boxes_overlap(box, boxes_[node])) return;
  if (end - begin == 1) return found(*pieces_[begin].first, pieces_[begin].second);
  const std::size_t half = (end - begin) / 2;
  find(box, node + 1, begin, begin + half, found);
  find(box, node + 2 * half, begin + half, end, found);
}

}  // namespace rankwise::train

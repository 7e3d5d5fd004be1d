// Finds among many pieces of one tensor those that a wanted piece may touch, without looking at the
// others. The plans of a load and of an elastic restore use it. It makes no communication call.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "parameters/parts.hpp"

namespace rankwise::train {

/// A binary tree in which each node has the bounding box of the pieces below it.
class PieceTree {
 public:
  /// Gets a piece, and its index in the constructor's list.
  using Found = std::function<void(const Piece&, std::size_t)>;
  /// The lowest and the highest index in each dimension.
  using BoundingBox = std::vector<std::pair<std::int64_t, std::int64_t>>;

  /// The pieces must outlive the tree.
  explicit PieceTree(const std::vector<const Piece*>& pieces);

  /// Calls `found` for each piece whose box overlaps that of `wanted`, in the order of
  /// comes_before(). All must give their whole the same shape.
  void find(const Piece& wanted, const Found& found) const;

 private:
  // A node covers the pieces from `begin` up to `end`. The nodes are numbered in preorder.
  void build(std::size_t node, std::size_t begin, std::size_t end);
  void find(const BoundingBox& box, std::size_t node, std::size_t begin, std::size_t end,
            const Found& found) const;

  std::vector<std::pair<const Piece*, std::size_t>> pieces_;
  std::vector<BoundingBox> boxes_;
};

}  // namespace rankwise::train

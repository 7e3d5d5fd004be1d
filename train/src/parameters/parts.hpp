// Index arithmetic for tensors that are split among ranks: even shares, checks of a Part, and the
// intersection of two pieces. The functions keep no state and make no communication call, and any
// code in train/ may use them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "rankwise/train/parameter.hpp"

namespace rankwise::train {

/// Returns where share `index` begins if `size` is cut into `shares` nearly equal shares, with the
/// larger ones first.
inline std::int64_t share_start(std::int64_t size, std::int64_t index, std::int64_t shares) {
  return index * (size / shares) + std::min(index, size % shares);
}

/// Returns the number of elements. Throws a UsageError for a shape that no tensor can have.
std::int64_t numel_of(const Shape& shape);

/// Returns the part that covers a whole tensor of this shape.
Part all_of(const Shape& shape);

/// Returns the shape that files give a whole tensor, which is its stored shape if it has one.
inline Shape shape_in_files(const Shape& whole, const Shape& stored_shape) {
  return stored_shape.size() == 0 ? whole : stored_shape;
}
/// Returns why a valid whole cannot have this Part::stored_shape, or an empty string if it can.
std::string why_invalid_stored_shape(const Shape& whole, const Shape& stored_shape);

/// The elements of a whole tensor that one rank holds: `count` elements of the part's block,
/// starting at `part.first`.
struct Piece {
  Part part;
  std::int64_t count = 0;
};

/// Returns the part of a tensor of this shape, with its corner and block filled in if they were
/// left out. Without a part, the tensor is the whole. A stored shape that is the whole's is
/// dropped.
Part with_defaults(const std::optional<Part>& part, const Shape& shape);

/// Returns the piece that `tensor` holds. It leaves out padding: the tensor's elements past the end
/// of the block, and the block's rows past the end of the whole. If padding does not explain where
/// the part lies, the piece is invalid.
Piece piece_of(const Tensor& tensor, const std::optional<Part>& part);
/// Returns whether the tensor's padding could also come from a wrong part: it is all padding, or it
/// does not begin where one of several equal shards would.
bool has_doubtful_padding(const Tensor& tensor, const std::optional<Part>& part);
/// Returns `tensor`, or a 1-D view of its piece's elements if it has padding.
Tensor without_padding(const Tensor& tensor, const std::optional<Part>& part);

/// Returns a piece of a whole with another shape, and as many elements, that includes `piece`.
Piece piece_around(const Piece& piece, const Shape& whole);

/// Orders the pieces of one whole tensor by their blocks, and then by their first elements.
bool comes_before(const Piece& one, const Piece& other);

/// Returns why the piece does not lie within its whole tensor, or an empty string if it does.
std::string why_invalid(const Piece& piece);

/// The reason why some pieces do not hold each element of their whole tensor exactly once.
struct TilingError {
  enum class Cause {
    Gap,      ///< An element lies in no piece.
    Overlap,  ///< An element lies in two pieces, or two different blocks intersect.
  };

  Cause cause;
  std::string message;
};

/// Checks that the pieces, which all belong to one whole tensor, hold each of its elements exactly
/// once. Returns the first error that it finds, or nothing.
std::optional<TilingError> find_tiling_error(std::vector<Piece> pieces);

/// Consecutive elements that two pieces share. `in_a` and `in_b` are the indices of the first such
/// element within each piece.
struct Run {
  std::int64_t in_a;
  std::int64_t in_b;
  std::int64_t length;
};

/// Calls `callback` for each run that `a` and `b` share, in rising order. Both must be pieces of
/// the same whole tensor, which each may see in another shape.
void for_each_common_run(const Piece& a, const Piece& b,
                         const std::function<void(const Run&)>& callback);

}  // namespace rankwise::train

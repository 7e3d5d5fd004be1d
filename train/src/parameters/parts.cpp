// Implements the arithmetic of parts and pieces. It works on blocks and on runs of elements, and
// never loops over single elements.

#include "parameters/parts.hpp"

#include <fmt/format.h>

#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::train {
namespace {

TilingError gap_error(std::string message) { return {TilingError::Cause::Gap, std::move(message)}; }

TilingError overlap_error(std::string message) {
  return {TilingError::Cause::Overlap, std::move(message)};
}

bool blocks_overlap(const Part& a, const Part& b) {
  for (std::size_t d = 0; d < a.whole.size(); ++d) {
    if (a.corner[d] >= b.corner[d] + b.block[d] || b.corner[d] >= a.corner[d] + a.block[d])
      return false;
  }
  return true;
}

std::string block_text(const Part& part) {
  return part.block == part.whole
             ? "it"
             : fmt::format("its block {} at {}", to_string(part.block), to_string(part.corner));
}

/// Checks that the blocks cover `whole` without overlapping. They must be sorted by their corners.
std::optional<TilingError> find_block_error(const std::vector<Part>& blocks, const Shape& whole) {
  // `sorted` becomes the first dimension in which the corners differ. A block can overlap only the
  // later blocks that begin before its end in that dimension.
  std::size_t sorted = 0;
  while (sorted + 1 < whole.size() && !blocks.empty() &&
         blocks.front().corner[sorted] == blocks.back().corner[sorted]) {
    ++sorted;
  }
  std::int64_t missing = numel_of(whole);
  for (auto one = blocks.begin(); one != blocks.end(); ++one) {
    for (auto other = one + 1;
         other != blocks.end() && other->corner[sorted] < one->corner[sorted] + one->block[sorted];
         ++other) {
      if (!blocks_overlap(*one, *other)) continue;
      return overlap_error(fmt::format("its blocks {} at {} and {} at {} overlap",
                                       to_string(one->block), to_string(one->corner),
                                       to_string(other->block), to_string(other->corner)));
    }
    missing -= numel_of(one->block);
  }
  if (missing == 0) return std::nullopt;
  return gap_error(fmt::format("no rank holds {} of its elements", missing));
}

/// Returns whether the end of a tensor can be padding. That needs a flat tensor or whole rows of
/// the block, since otherwise the part is more likely wrong, or pads the columns.
bool can_be_padded(const Shape& shape, const Part& part) {
  if (part.whole.size() == 0 || part.corner.size() != part.whole.size() ||
      part.block.size() != part.whole.size() || part.corner[0] < 0 || part.first < 0) {
    return false;
  }
  return shape.size() == 1 || (shape.size() > 1 && shape.row() == part.block.row());
}

/// Returns whether cutting `size` into equal shards can leave one of `length` at `start`, which
/// lies past the end. The length must be the size over the number of shards, rounded up. If that
/// pads the shard at the end anyway, it may also be rounded up to an alignment.
bool is_surplus_shard(std::int64_t size, std::int64_t start, std::int64_t length) {
  constexpr std::int64_t kMaxAlignment = 128;
  if (length <= 0 || size <= 0 || start % length != 0) return false;
  const std::int64_t alignment = size % length == 0 ? 1 : std::min(length & -length, kMaxAlignment);
  const std::int64_t shards = std::min(start / length, size) + 1;
  return length - alignment <= (size - 1) / shards;
}

/// Returns whether a piece that is not empty begins past the end of its whole or its block, in a
/// place that padding does not explain.
bool is_misplaced(const Piece& piece) {
  const auto& [whole, corner, block, first, stored_shape] = piece.part;
  if (corner[0] >= whole[0] && !is_surplus_shard(whole[0], corner[0], block[0])) return true;
  const std::int64_t size = numel_of(block);
  if (first < size || is_surplus_shard(size, first, piece.count)) return false;
  const std::int64_t row = numel_of(block.row());
  return row == 0 || first % row != 0 || piece.count % row != 0 ||
         !is_surplus_shard(block[0], first / row, piece.count / row);
}

Shape with_first_extent(const Shape& shape, std::int64_t extent) {
  return shape.row().stacked(extent);
}

/// Converts between an element's index in a piece and its position, which is its row-major index in
/// the whole tensor. The positions rise with the indices.
class PieceIndexer {
 public:
  explicit PieceIndexer(const Piece& piece) : piece_(piece), part_(piece.part) {
    for (std::size_t d = part_.whole.size(); d-- > 0;) {
      contiguous_ *= part_.block[d];
      if (part_.block[d] != part_.whole[d]) break;
    }
  }

  /// Returns the position of the piece's element `index`.
  std::int64_t position_of(std::int64_t index) const {
    std::int64_t rest = part_.first + index;
    std::int64_t position = 0;
    std::int64_t stride = 1;
    for (std::size_t d = part_.whole.size(); d-- > 0; stride *= part_.whole[d]) {
      position += (part_.corner[d] + rest % part_.block[d]) * stride;
      rest /= part_.block[d];
    }
    return position;
  }

  /// Returns the index of the piece's first element at or after `position`, or the piece's count if
  /// there is none.
  std::int64_t index_from(std::int64_t position) const {
    std::int64_t before = 0;  // The block's elements before `position`, in the dimensions so far.
    std::int64_t stride = 1;
    for (std::size_t d = part_.whole.size(); d-- > 0; stride *= part_.block[d]) {
      const std::int64_t at = position % part_.whole[d] - part_.corner[d];
      position /= part_.whole[d];
      before = at < 0 ? 0 : at >= part_.block[d] ? part_.block[d] * stride : at * stride + before;
    }
    return std::clamp<std::int64_t>(before - part_.first, 0, piece_.count);
  }

  /// Returns how many elements from `index` on are contiguous in the whole tensor.
  std::int64_t run_from(std::int64_t index) const {
    return std::min(contiguous_ - (part_.first + index) % contiguous_, piece_.count - index);
  }

 private:
  const Piece& piece_;
  const Part& part_;
  std::int64_t contiguous_ = 1;  // The length of each contiguous run of the block in the whole.
};

}  // namespace

std::int64_t numel_of(const Shape& shape) {
  return Tensor::zeros(shape, DType::UInt8, Device::meta()).numel();
}

Part all_of(const Shape& shape) { return {shape, std::vector<std::int64_t>(shape.size()), shape}; }

Part with_defaults(const std::optional<Part>& part, const Shape& shape) {
  if (!part) return all_of(shape);
  Part full = *part;
  if (part->block.size() == 0) full.block = part->corner.size() == 0 ? part->whole : shape;
  if (part->corner.size() == 0) full.corner = std::vector<std::int64_t>(part->whole.size());
  if (part->stored_shape == part->whole) full.stored_shape = {};
  return full;
}

Piece piece_of(const Tensor& tensor, const std::optional<Part>& part) {
  Piece piece{with_defaults(part, tensor.shape()), tensor.numel()};
  if (why_invalid(piece).empty() || !can_be_padded(tensor.shape(), piece.part)) return piece;

  const auto& [whole, corner, block, first, stored_shape] = piece.part;
  const std::int64_t start = std::min(corner[0], whole[0]);
  if (start < 0) return piece;
  Piece clipped{{whole, with_first_extent(corner, start),
                 with_first_extent(block, std::min(block[0], whole[0] - start)), 0, stored_shape}};
  if (!why_invalid(clipped).empty() || !why_invalid(Piece{all_of(block)}).empty()) return piece;
  const std::int64_t size = numel_of(clipped.part.block);
  clipped.part.first = std::min(first, size);
  clipped.count = std::min(piece.count, size - clipped.part.first);
  return piece.count > 0 && is_misplaced(piece) ? piece : clipped;
}

bool has_doubtful_padding(const Tensor& tensor, const std::optional<Part>& part) {
  const std::int64_t count = piece_of(tensor, part).count;
  if (count == tensor.numel()) return false;
  const Part full = with_defaults(part, tensor.shape());
  return count == 0 || full.first % tensor.numel() != 0 || full.corner[0] % full.block[0] != 0;
}

Tensor without_padding(const Tensor& tensor, const std::optional<Part>& part) {
  const std::int64_t count = part ? piece_of(tensor, part).count : tensor.numel();
  return count == tensor.numel() ? tensor : detail::flat(tensor).slice(0, count);
}

Piece piece_around(const Piece& piece, const Shape& whole) {
  if (piece.part.whole == whole) return piece;
  Piece around{all_of(whole)};
  if (piece.count == 0) return around;
  const PieceIndexer indexer(piece);
  around.part.first = indexer.position_of(0);
  around.count = indexer.position_of(piece.count - 1) + 1 - around.part.first;
  return around;
}

bool comes_before(const Piece& one, const Piece& other) {
  const Part& a = one.part;
  const Part& b = other.part;
  if (a.corner != b.corner) return std::ranges::lexicographical_compare(a.corner, b.corner);
  if (a.block != b.block) return std::ranges::lexicographical_compare(a.block, b.block);
  return a.first < b.first;
}

std::string why_invalid_stored_shape(const Shape& whole, const Shape& stored_shape) {
  try {
    if (stored_shape.size() == 0 || numel_of(stored_shape) == numel_of(whole)) return "";
  } catch (const UsageError& error) {
    return error.what();
  }
  return fmt::format("its stored shape {} has another number of elements than the whole, {}",
                     to_string(stored_shape), to_string(whole));
}

std::string why_invalid(const Piece& piece) {
  const auto& [whole, corner, block, first, stored_shape] = piece.part;
  try {
    numel_of(whole);
  } catch (const UsageError& error) {
    return error.what();
  }
  if (std::string reason = why_invalid_stored_shape(whole, stored_shape); !reason.empty())
    return reason;
  bool inside = corner.size() == whole.size() && block.size() == whole.size();
  for (std::size_t d = 0; inside && d < whole.size(); ++d)
    inside = corner[d] >= 0 && block[d] >= 0 && corner[d] <= whole[d] - block[d];
  if (!inside) {
    return fmt::format("its block {} at {} does not lie in the whole, {}", to_string(block),
                       to_string(corner), to_string(whole));
  }
  if (first < 0 || piece.count < 0 || first > numel_of(block) - piece.count) {
    return fmt::format("its {} elements from {} on do not lie in its block, {}", piece.count, first,
                       to_string(block));
  }
  return "";
}

std::optional<TilingError> find_tiling_error(std::vector<Piece> pieces) {
  if (pieces.empty()) return gap_error("no rank holds it");
  const Shape whole = pieces.front().part.whole;
  std::erase_if(pieces, [](const Piece& piece) { return piece.count == 0; });
  std::ranges::sort(pieces, comes_before);

  std::vector<Part> blocks;
  for (auto piece = pieces.begin(); piece != pieces.end();) {
    const Part& block = blocks.emplace_back(piece->part);
    std::int64_t next = 0;
    for (; piece != pieces.end() && piece->part.corner == block.corner &&
           piece->part.block == block.block && piece->part.first <= next;
         ++piece) {
      if (piece->part.first < next) {
        return overlap_error(fmt::format("element {} of {} lies in two different parts",
                                         piece->part.first, block_text(block)));
      }
      next += piece->count;
    }
    if (next < numel_of(block.block))
      return gap_error(fmt::format("no rank holds element {} of {}", next, block_text(block)));
  }
  return find_block_error(blocks, whole);
}

void for_each_common_run(const Piece& a, const Piece& b,
                         const std::function<void(const Run&)>& callback) {
  if (a.count == 0 || b.count == 0) return;
  if (a.part.whole == b.part.whole && !blocks_overlap(a.part, b.part)) return;
  const PieceIndexer indexer_a(a);
  const PieceIndexer indexer_b(b);
  for (std::int64_t i = 0; i < a.count;) {
    const std::int64_t position = indexer_a.position_of(i);
    const std::int64_t j = indexer_b.index_from(position);
    if (j == b.count) return;
    if (const std::int64_t next = indexer_b.position_of(j); next > position) {
      i = indexer_a.index_from(next);
    } else {
      const std::int64_t length = std::min(indexer_a.run_from(i), indexer_b.run_from(j));
      callback({i, j, length});
      i += length;
    }
  }
}

}  // namespace rankwise::train

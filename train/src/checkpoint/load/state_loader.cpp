// Implements StateLoader, and the check that no value overflows when a float is converted.

#include "checkpoint/load/state_loader.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "parameters/state_checks.hpp"
#include "rankwise/detail/scope_exit.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"
#include "rankwise/train/checkpoints.hpp"

namespace rankwise::train {
namespace {

constexpr std::size_t kMaxSmallBytes = std::size_t{4} << 20;

bool can_overflow(DType from, DType to) {
  return from != to && from != DType::Float16 &&
         (to == DType::Float16 || size_of(to) < size_of(from));
}

/// Returns the index of the first finite element of `stored` that is infinite once it is rounded to
/// `dtype`, and then to `narrowest`.
std::optional<std::int64_t> first_overflow(const Tensor& stored, DType dtype, DType narrowest) {
  constexpr std::int64_t kSlice = 1 << 18;
  for (std::int64_t at = 0; at < stored.numel(); at += kSlice) {
    const Tensor slice = stored.slice(at, std::min(at + kSlice, stored.numel()));
    const Tensor converted = slice.to(dtype).to(narrowest);
    if (!detail::first_non_finite(converted)) continue;
    const std::vector before = slice.to(DType::Float64).to_vector<double>();
    const std::vector after = converted.to(DType::Float64).to_vector<double>();
    for (std::int64_t i = 0; i < slice.numel(); ++i) {
      if (std::isfinite(before[i]) && !std::isfinite(after[i])) return at + i;
    }
  }
  return std::nullopt;
}

/// Returns a remark if the stored matrix has the shape of the wanted one's transpose.
std::string_view transpose_remark(const Shape& stored, const Shape& wanted) {
  if (stored.size() != 2 || stored == wanted || wanted != Shape{stored[1], stored[0]}) return "";
  return ", which is its transpose\nhint: PyTorch's Linear stores [out, in], and GPT-2's Conv1D "
         "stores [in, out]; a load does not transpose";
}

}  // namespace

void StateLoader::require_compatible(const std::string& name,
                                     const detail::StateEntry& entry) const {
  const Part part = piece_of(entry.tensor, entry.part).part;
  const auto found = manifest().tensors.find(name);
  if (found == manifest().tensors.end()) {
    if (entry.if_missing || numel_of(part.whole) == 0) return;
    fail_at(reader_.path(), fmt::format("it holds no tensor {}", detail::quote(name)));
  }
  const StoredTensor& stored = found->second;
  const DType dtype = entry.tensor.dtype();
  // An 8-bit float widens exactly, but a load into one would need a scale.
  const bool converts = detail::is_float(dtype) &&
                        (detail::is_float(stored.dtype) || detail::is_float8(stored.dtype));
  if (stored.has_shape_of(part) && (stored.dtype == dtype || converts)) return;
  const Shape& theirs = shape_in_files(stored.shape, stored.stored_shape);
  const Shape& ours = shape_in_files(part.whole, part.stored_shape);
  fail_at(reader_.path(),
          fmt::format("its tensor {} is {}{}, and this program's is {}{}{}", detail::quote(name),
                      to_string(stored.dtype), to_string(theirs), to_string(dtype), to_string(ours),
                      transpose_remark(theirs, ours)));
}

void StateLoader::require_compatible() const {
  for (const auto& [name, entry] : entries_) require_compatible(name, entry);
}

// Two slices may both need a chunk of each stored piece, so a slice grows with their number.
void StateLoader::read_slices(const std::string& name, const detail::StateEntry& entry,
                              const std::function<void(const Tensor&, std::int64_t)>& use) {
  const StoredTensor& stored = manifest().tensors.at(name);
  const Piece all = piece_of(entry.tensor, entry.part);
  const std::int64_t most = 4 * kChunkBytes / static_cast<std::int64_t>(size_of(stored.dtype)) *
                            std::max<std::int64_t>(std::ssize(stored.pieces), 1);
  const Tensor buffer = Tensor::zeros({std::min(most, all.count)}, stored.dtype);
  for (std::int64_t at = 0; at < all.count; at += most) {
    Piece slice{all.part, std::min(most, all.count - at)};
    slice.part.first += at;
    const Tensor elements = buffer.slice(0, slice.count);
    reader_.read(name, slice, elements);
    use(elements, at);
  }
}

void StateLoader::verify(const std::string& name, const detail::StateEntry& entry) {
  const DType dtype = entry.tensor.dtype();
  const DType narrowest = entry.used_as.value_or(dtype);
  const bool narrows = can_overflow(manifest().tensors.at(name).dtype, narrowest);
  const bool small = entry.why_refused || small_bytes_ + entry.tensor.bytes() <= kMaxSmallBytes;
  const Piece piece = piece_of(entry.tensor, entry.part);
  if (!narrows && !small) return reader_.verify(name, piece);

  const Tensor kept = Tensor::zeros({small ? piece.count : 0}, dtype);
  read_slices(name, entry, [&](const Tensor& stored, std::int64_t at) {
    if (const auto index = narrows ? first_overflow(stored, dtype, narrowest) : std::nullopt) {
      fail_at(reader_.path(),
              fmt::format("its {} tensor {} holds {}, which overflows this program's {}",
                          to_string(stored.dtype()), detail::quote(name),
                          detail::element_text(stored, *index), to_string(narrowest)));
    }
    if (small) convert(stored, kept.slice(at, at + stored.numel()));
  });
  if (!small) return;
  small_[name] = kept;
  small_bytes_ += kept.bytes();
  const std::string reason = entry.why_refused ? entry.why_refused(kept) : "";
  if (!reason.empty()) fail_at(reader_.path(), reason);
}

void StateLoader::verify() {
  const detail::ScopeExit close([&] { reader_.close(); });
  for (const auto& [name, entry] : entries_) {
    if (manifest().tensors.contains(name)) verify(name, entry);
  }
}

void StateLoader::fill_large(const CallSite& site) {
  const detail::ScopeExit close([&] { reader_.close(); });
  for (const auto& [name, entry] : entries_) {
    const auto found = manifest().tensors.find(name);
    if (found == manifest().tensors.end() || small_.contains(name)) continue;
    const Tensor target = without_padding(entry.tensor, entry.part);
    try {
      if (target.device() == Device::cpu() && target.dtype() == found->second.dtype) {
        reader_.read(name, piece_of(entry.tensor, entry.part), target);
      } else {
        read_slices(name, entry, [&](const Tensor& stored, std::int64_t at) {
          const Tensor slice = detail::flat(target).slice(at, at + stored.numel());
          slice.copy_from(stored.to(target.dtype()), site);
        });
      }
    } catch (const CheckpointError& error) {
      throw CheckpointError(fmt::format(
          "{}; the files changed during the load, so the state is partly filled", error.what()));
    }
  }
}

void StateLoader::fill_small(const CallSite& site) const {
  for (const auto& [name, entry] : entries_) {
    if (const auto found = small_.find(name); found != small_.end()) {
      const Tensor target = without_padding(entry.tensor, entry.part);
      target.copy_from(found->second.reshape(target.shape()), site);
    }
    if (!manifest().tensors.contains(name)) {
      if (entry.if_missing) entry.if_missing(manifest().step);
      continue;
    }
    finish_load(entry, site);
  }
}

}  // namespace rankwise::train

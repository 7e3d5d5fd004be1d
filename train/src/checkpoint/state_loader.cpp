// Implements StateLoader, and the check that no value overflows when a float is converted.

#include "checkpoint/state_loader.hpp"

#include <fmt/format.h>

#include <cmath>

#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"
#include "rankwise/train/checkpoints.hpp"
#include "util/scope_exit.hpp"

namespace rankwise::train {
namespace {

constexpr std::size_t kMaxSmallBytes = std::size_t{4} << 20;

bool can_overflow(DType from, DType to) {
  return from != to && from != DType::Float16 &&
         (to == DType::Float16 || size_of(to) < size_of(from));
}

/// Returns the index of the first finite element of `stored` that is infinite as a `dtype`.
std::optional<std::int64_t> first_overflow(const Tensor& stored, DType dtype) {
  constexpr std::int64_t kSlice = 1 << 18;
  for (std::int64_t at = 0; at < stored.numel(); at += kSlice) {
    const Tensor slice = stored.slice(at, std::min(at + kSlice, stored.numel()));
    const Tensor converted = slice.to(dtype);
    if (!detail::first_non_finite(converted)) continue;
    const std::vector before = slice.to(DType::Float64).to_vector<double>();
    const std::vector after = converted.to(DType::Float64).to_vector<double>();
    for (std::int64_t i = 0; i < slice.numel(); ++i) {
      if (std::isfinite(before[i]) && !std::isfinite(after[i])) return at + i;
    }
  }
  return std::nullopt;
}

}  // namespace

void StateLoader::require_compatible(const std::string& name,
                                     const detail::StateEntry& entry) const {
  const Shape whole = piece_of(entry.tensor, entry.part).part.whole;
  const auto found = manifest().tensors.find(name);
  if (found == manifest().tensors.end()) {
    if (entry.if_missing || numel_of(whole) == 0) return;
    fail_at(reader_.folder(), fmt::format("it holds no tensor {}", detail::quote(name)));
  }
  const StoredTensor& stored = found->second;
  const DType dtype = entry.tensor.dtype();
  // An 8-bit float widens exactly, but a load into one would need a scale.
  const bool converts = detail::is_float(dtype) &&
                        (detail::is_float(stored.dtype) || detail::is_float8(stored.dtype));
  if (stored.shape == whole && (stored.dtype == dtype || converts)) return;
  fail_at(reader_.folder(),
          fmt::format("its tensor {} is {}{}, and this program's is {}{}", detail::quote(name),
                      to_string(stored.dtype), to_string(stored.shape), to_string(dtype),
                      to_string(whole)));
}

void StateLoader::require_compatible() const {
  for (const auto& [name, entry] : detail::entries_of(state_)) require_compatible(name, entry);
}

Tensor StateLoader::read(const std::string& name, const detail::StateEntry& entry) {
  const Piece piece = piece_of(entry.tensor, entry.part);
  Tensor stored = Tensor::zeros({piece.count}, manifest().tensors.at(name).dtype);
  reader_.read(name, piece, stored);
  return stored;
}

void StateLoader::verify(const std::string& name, const detail::StateEntry& entry) {
  const DType narrowest = entry.used_as.value_or(entry.tensor.dtype());
  const bool narrows = can_overflow(manifest().tensors.at(name).dtype, narrowest);
  const bool small = entry.why_refused || small_bytes_ + entry.tensor.bytes() <= kMaxSmallBytes;
  if (!narrows && !small) return reader_.verify(name, piece_of(entry.tensor, entry.part));

  const Tensor stored = read(name, entry);
  if (const auto index = narrows ? first_overflow(stored, narrowest) : std::nullopt) {
    fail_at(reader_.folder(),
            fmt::format("its {} tensor {} holds {}, which overflows this program's {}",
                        to_string(stored.dtype()), detail::quote(name),
                        detail::element_text(stored, *index), to_string(narrowest)));
  }
  if (!small) return;
  const Tensor& converted = small_[name] = stored.to(entry.tensor.dtype());
  small_bytes_ += converted.bytes();
  const std::string reason = entry.why_refused ? entry.why_refused(converted) : "";
  if (!reason.empty()) fail_at(reader_.folder(), reason);
}

void StateLoader::verify() {
  const ScopeExit close([&] { reader_.close(); });
  for (const auto& [name, entry] : detail::entries_of(state_)) {
    if (manifest().tensors.contains(name)) verify(name, entry);
  }
}

void StateLoader::fill_large(const CallSite& site) {
  const ScopeExit close([&] { reader_.close(); });
  for (const auto& [name, entry] : detail::entries_of(state_)) {
    const auto found = manifest().tensors.find(name);
    if (found == manifest().tensors.end() || small_.contains(name)) continue;
    const Tensor target = without_padding(entry.tensor, entry.part);
    try {
      if (target.device() == Device::cpu() && target.dtype() == found->second.dtype) {
        reader_.read(name, piece_of(entry.tensor, entry.part), target);
      } else {
        target.copy_from(read(name, entry).to(target.dtype()).reshape(target.shape()), site);
      }
    } catch (const CheckpointError& error) {
      throw CheckpointError(
          fmt::format("{}; the checkpoint changed during the load, so the state is partly filled",
                      error.what()));
    }
  }
}

void StateLoader::fill_small(const CallSite& site) const {
  for (const auto& [name, entry] : detail::entries_of(state_)) {
    if (const auto found = small_.find(name); found != small_.end()) {
      const Tensor target = without_padding(entry.tensor, entry.part);
      target.copy_from(found->second.reshape(target.shape()), site);
    }
    if (!manifest().tensors.contains(name)) {
      if (entry.if_missing) entry.if_missing(manifest().step);
    } else if (entry.after_load) {
      entry.after_load();
    }
  }
}

}  // namespace rankwise::train

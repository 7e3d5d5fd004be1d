// Builds and compares signatures. Their encoding as bytes is in backend/envelope.cpp.

#include "rankwise/detail/operation/signature.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <cstring>
#include <span>

#include "rankwise/detail/hash.hpp"
#include "rankwise/detail/operation/window.hpp"

namespace rankwise::detail {
namespace {

/// Names of groups and files are cut to this length, so that an envelope fits kMaxEnvelopeBytes.
constexpr std::size_t kMaxLabelBytes = 255;

/// Formats row counts. A long list is cut, and ends in a hash of all its counts.
std::string list_rows(std::span<const std::int64_t> rows) {
  if (rows.size() <= kRowsShown) return fmt::format("rows [{}]", fmt::join(rows, ", "));
  const std::uint64_t hash =
      hash_bytes({reinterpret_cast<const char*>(rows.data()), rows.size_bytes()});
  return fmt::format("rows [{}, ... {:016x}]", fmt::join(rows.first(kRowsShown), ", "), hash);
}

/// Returns the row count that the two ends of `transfer` compare, where compares_pairs(call) holds.
/// In a gather or a scatter, only the pairs that include the root have one.
std::optional<std::int64_t> pair_rows_of(const Operation& call, const Operation& transfer) {
  if (call.kind == CallKind::AllToAll)
    return (transfer.kind == CallKind::Send ? call.send_rows : call.recv_rows)[transfer.peer];
  if (call.group->rank == call.peer)
    return (call.kind == CallKind::UnevenScatter ? call.send_rows : call.recv_rows)[transfer.peer];
  if (transfer.peer == call.peer) return call.tensor().shape()[0];
  return std::nullopt;
}

std::string pair_rows_text(std::int64_t rows) {
  return fmt::format("{} {}", rows, rows == 1 ? "row" : "rows");
}

/// Returns the row counts that `part` of the uneven `call` compares.
std::string rows_of(const Operation& call, const Operation& part) {
  if (!compares_pairs(call)) return list_rows(shared_rows(call));
  const auto rows = part.is_transfer() ? pair_rows_of(call, part) : std::nullopt;
  return rows ? pair_rows_text(*rows) : "rows";
}

/// The PyTorch backend moves a dtype that Rankwise lacks as integers, in a tensor with a name such
/// as "dtype=torch.uint16". Returns that name, or an empty string for any other tensor.
std::string_view foreign_dtype(const Signature& call) {
  return call.name.starts_with("dtype=torch.") ? call.name : std::string_view();
}

/// Returns all the fields that need no formatting. `tensor` is the one that the partners compare.
template <class Text, class Extents>
BasicSignature<Text, Extents> plain_fields_of(const Operation& call, const Tensor& tensor) {
  const Group& group = *call.group;
  BasicSignature<Text, Extents> signature;
  signature.kind = method_of(call.kind);
  signature.place = call.internal.host_only ? DataPlace::Host : DataPlace::Any;
  if (device_of(tensor).kind == Device::Kind::Meta && !call.internal.views_gpu)
    signature.place = DataPlace::Meta;
  signature.exact = call.internal.exact;
  signature.number = call.number;
  signature.batch_size = call.internal.batch_size;
  signature.op = call.op;
  signature.peer = call.is_transfer() ? group.global_rank(call.peer) : call.peer;
  signature.dtype = tensor.dtype();
  signature.shape = tensor.shape();
  signature.name = tensor.name();
  signature.rank = group.global_rank();
  signature.group = std::string_view(group.name).substr(0, kMaxLabelBytes);
  signature.file = file_name(call.site);
  signature.line = call.site.line();
  return signature;
}

}  // namespace

std::span<const std::int64_t> shared_rows(const Operation& call) {
  return call.kind == CallKind::AllGather ? call.recv_rows : call.send_rows;
}

SignatureView plain_signature_of(const Operation& call) {
  return plain_fields_of<std::string_view, std::span<const std::int64_t>>(call, call.tensor());
}

Signature signature_of(const Operation& operation) {
  const Operation& call = whole_of(operation);
  const bool allocates = call.kind == CallKind::Allocate;
  Signature signature = plain_fields_of<std::string, Shape>(
      call, allocates ? call.internal.window->own.data : call.tensor());
  if (allocates) signature.window_arguments = call.internal.window->options_text;
  if (has_slot(call.kind)) signature.window_arguments = fmt::format("slot {}", call.internal.slot);
  if (is_uneven(call)) {
    signature.uneven = true;
    signature.shape = signature.shape.row();
    signature.rows = rows_of(call, operation);
  }
  return signature;
}

Signature signature_of(const Operation& call, std::int64_t pair_rows) {
  Signature signature = signature_of(call);
  signature.rows = pair_rows_text(pair_rows);
  return signature;
}

std::optional<std::string_view> difference(const Signature& a, const Signature& b) {
  const bool transfer = a.is_transfer() && b.is_transfer();
  if (!transfer) {
    if (a.number != b.number) return "number";
    if (a.kind != b.kind || a.uneven != b.uneven) return "kind";
    if (a.op != b.op) return "op";
    if (a.peer != b.peer) return "root";
  }
  if (foreign_dtype(a) != foreign_dtype(b)) return "dtype";
  const bool compares_names = !transfer || (!a.name.empty() && !b.name.empty());
  if (compares_names && a.name != b.name) return "name";
  if (a.dtype != b.dtype) return "dtype";
  if (a.shape != b.shape) return "shape";
  if (a.rows != b.rows) return "rows";
  if (a.place != b.place) return "device";
  if (a.window_arguments != b.window_arguments) return "options";
  if (a.exact != b.exact) return "order of summation";
  if (a.batch_size != b.batch_size) return "batch";
  return std::nullopt;
}

std::string_view file_name(const CallSite& site) {
  std::string_view file = site.file();
  if (file.empty()) return file;
  if (const void* slash = memrchr(file.data(), '/', file.size()))
    file.remove_prefix(static_cast<const char*>(slash) + 1 - file.data());
  return file.substr(0, kMaxLabelBytes);
}

std::string_view name_of(CallKind kind) {
  return kCallKinds.at(static_cast<std::size_t>(method_of(kind))).name;
}

}  // namespace rankwise::detail

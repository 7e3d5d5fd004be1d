// Implements write_pieces(), which computes the checksum of each chunk as it writes it.

#include "checkpoint/format/writer.hpp"

#include "checkpoint/format/safetensors.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::train {

Manifest write_pieces(const std::vector<OwnedPiece>& pieces, int member, std::int64_t step,
                      const fs::path& checkpoint, const CallSite& site) {
  Manifest manifest{step};
  if (pieces.empty()) return manifest;

  std::vector<TensorInfo> infos;
  std::map<std::string_view, const OwnedPiece*> by_name;
  for (const OwnedPiece& owned : pieces) {
    infos.push_back({owned.name, owned.elements.dtype(), owned.elements.shape()});
    by_name[owned.name] = &owned;
  }
  File file = File::create(checkpoint / file_name_of(member));
  const std::string header = write_header(file, infos, step);

  for (const TensorInfo& info : infos) {
    const OwnedPiece& owned = *by_name.at(info.name);
    const Tensor elements = detail::flat(owned.elements);
    StoredPiece stored{owned.piece, member, file.size()};
    const auto per_chunk = static_cast<std::int64_t>(kChunkBytes / size_of(info.dtype));
    for (std::int64_t at = 0; at < elements.numel(); at += per_chunk) {
      const Tensor chunk =
          detail::on_host(elements.slice(at, std::min(at + per_chunk, elements.numel())), site);
      const std::string_view bytes(static_cast<const char*>(chunk.data()), chunk.bytes());
      stored.sha256.push_back(sha256(bytes));
      file.write(bytes);
    }
    const Part& part = owned.piece.part;
    manifest.tensors[info.name] = {
        info.dtype, part.whole, owned.is_weight, {stored}, part.stored_shape};
  }
  file.finish();
  manifest.files[member] = {file.size(), std::ssize(header), sha256(header)};
  return manifest;
}

}  // namespace rankwise::train

// Implements the form in which members send parts of a manifest to each other. It is binary,
// because rank 0 handles every piece of the world in each save and each load.

#include "checkpoint/format/manifest.hpp"
#include "parameters/packing.hpp"

namespace rankwise::train {

std::string pack_manifest(const Manifest& manifest) {
  Packer out;
  out.number(manifest.step).number(std::ssize(manifest.files));
  for (const auto& [member, file] : manifest.files)
    out.number(member).number(file.bytes).number(file.header_bytes).text(file.header_sha256);
  for (const auto& [name, tensor] : manifest.tensors) {
    out.text(name).number(static_cast<std::int64_t>(tensor.dtype)).shape(tensor.shape);
    out.number(tensor.is_weight ? 1 : 0)
        .shape(tensor.stored_shape)
        .number(std::ssize(tensor.pieces));
    for (const auto& [piece, member, offset, checksums] : tensor.pieces) {
      out.piece(piece).number(member).number(offset).number(std::ssize(checksums));
      for (const std::string& checksum : checksums) out.text(checksum);
    }
  }
  return std::move(out.bytes);
}

Manifest unpack_manifest(std::string_view bytes) {
  Unpacker in{bytes};
  Manifest manifest{in.number()};
  for (std::int64_t files = in.number(); files > 0; --files) {
    const auto member = static_cast<int>(in.number());
    manifest.files[member] = {in.number(), in.number(), in.text()};
  }
  while (!in.bytes.empty()) {
    StoredTensor& tensor = manifest.tensors[in.text()];
    tensor = {static_cast<DType>(in.number()), in.shape(), in.number() != 0, {}, in.shape()};
    tensor.pieces.resize(in.number());
    for (StoredPiece& stored : tensor.pieces) {
      stored = {in.piece(), static_cast<int>(in.number()), in.number()};
      stored.sha256.resize(in.number());
      for (std::string& checksum : stored.sha256) checksum = in.text();
    }
  }
  return manifest;
}

}  // namespace rankwise::train

// Reads tensors from a checkpoint, however they were split when it was saved, or from a model's
// files. The loads and export_checkpoint() use it. A Reader makes no communication call, and
// belongs to one thread.
#pragma once

#include <optional>
#include <set>
#include <string>

#include "checkpoint/format/manifest.hpp"

namespace rankwise::train {

/// Reads any piece of a checkpoint's tensors, and verifies the checksum of every byte that it uses.
/// A model's files have no checksums, so it reads only the wanted bytes of those. It holds one open
/// file and one chunk at a time. A damaged or missing file is a CheckpointError.
class Reader {
 public:
  /// `manifest` must list at least the stored pieces that will be needed.
  Reader(fs::path path, Manifest manifest)
      : path_(std::move(path)), manifest_(std::move(manifest)) {}

  /// Returns the checkpoint's folder, or the path by which the user named the model.
  const fs::path& path() const { return path_; }
  const Manifest& manifest() const { return manifest_; }

  /// Reads the piece `wanted` of tensor `name` into `out`. That must be a host tensor with the
  /// piece's number of elements and the stored dtype. The piece's whole may have another shape.
  void read(const std::string& name, const Piece& wanted, const Tensor& out);
  /// Makes the same checks as read(), and keeps no bytes.
  void verify(const std::string& name, const Piece& wanted);
  /// Closes the open file, if there is one.
  void close() { open_.reset(); }

 private:
  const File& file_of(int member);
  std::string read_chunk(const std::string& name, const StoredPiece& stored, std::int64_t index);
  // It only verifies if `out` is null.
  void read_into(const std::string& name, const Piece& wanted, char* out);
  void read_unchecked(const StoredPiece& stored, std::int64_t size, const Piece& wanted, char* out);

  fs::path path_;
  Manifest manifest_;
  std::set<int> checked_;  // The members whose files' sizes and headers have been verified.
  std::optional<std::pair<int, File>> open_;  // The open file, and the member that wrote it.
};

}  // namespace rankwise::train

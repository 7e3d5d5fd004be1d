// The manifest of a checkpoint, which lists its tensors and says in which file each piece lies.
// docs/checkpoint-format.md specifies the format. Only the code in checkpoint/ uses it.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/format/files.hpp"
#include "parameters/parts.hpp"

namespace rankwise::train {

constexpr std::string_view kManifestName = "manifest.json";
/// Each checksum covers a chunk of this many bytes, so that a reader can verify some of a piece
/// without reading the rest.
constexpr std::int64_t kChunkBytes = std::int64_t{4} << 20;

/// Describes the safetensors file of one member.
struct StoredFile {
  std::int64_t bytes = 0;
  std::int64_t header_bytes = 0;
  std::string header_sha256;
  fs::path path;  ///< It is set only for a model's file, which is in no checkpoint.
};

/// Says where one piece of a tensor is stored.
struct StoredPiece {
  Piece piece;
  int member = 0;                   ///< The member whose file holds the piece.
  std::int64_t offset = 0;          ///< The offset of its first byte in that file.
  std::vector<std::string> sha256;  ///< The checksum of each chunk. A model's file has none.
};

/// Describes a whole tensor, and lists its pieces.
struct StoredTensor {
  DType dtype = DType::Float32;
  Shape shape;
  bool is_weight = false;
  std::vector<StoredPiece> pieces;
  Shape stored_shape;  ///< As in Part.

  /// Returns whether a part is one of this tensor. Each may have two shapes, and one must match.
  bool has_shape_of(const Part& part) const;
};

/// A checkpoint's manifest, or a partial manifest with what one member has written or must read.
struct Manifest {
  std::int64_t step = 0;
  std::map<int, StoredFile> files;  ///< The key is the member that wrote the file.
  std::map<std::string, StoredTensor> tensors;
  /// The names of the checkpoints that were in the folder at the save, and were not the run's own.
  std::vector<std::string> foreign;
  /// The id of the run that saved it, if that was an elastic job.
  std::string run;

  /// Adds the files and pieces of another member's partial manifest.
  void merge(Manifest other);
};

/// Returns the name of a member's file, such as "rank-00003.safetensors".
std::string file_name_of(int member);

/// These two convert a partial manifest to and from a message between members.
std::string pack_manifest(const Manifest& manifest);
Manifest unpack_manifest(std::string_view bytes);

/// Returns the first bytes of a checkpoint's manifest, which hold its checksum and so identify it.
/// It does not verify them.
std::string stated_checksum(const fs::path& checkpoint);
/// Returns whether the folder has a manifest file whose first bytes are those of a manifest.
bool is_checkpoint(const fs::path& folder);
/// Writes the manifest into the folder `checkpoint`, and syncs the file to disk.
void write_manifest(const Manifest& manifest, const fs::path& checkpoint);
/// Reads the manifest of a checkpoint. It also checks that every piece lies within its file, and
/// that the pieces hold each element of their tensor exactly once.
Manifest read_manifest(const fs::path& checkpoint);

}  // namespace rankwise::train

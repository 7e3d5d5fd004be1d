// Implements Reader. It intersects the wanted piece with each stored piece, and reads only the
// chunks that hold common elements.

#include "checkpoint/format/reader.hpp"

#include <fmt/format.h>

#include "rankwise/detail/text.hpp"

namespace rankwise::train {

const File& Reader::file_of(int member) {
  if (open_ && open_->first == member) return open_->second;
  open_.reset();
  const StoredFile& stored = manifest_.files.at(member);
  File file = File::open(stored.path.empty() ? path_ / file_name_of(member) : stored.path);
  if (!checked_.contains(member)) {
    const bool same = file.size() == stored.bytes &&
                      sha256(file.read(0, stored.header_bytes)) == stored.header_sha256;
    if (!same && !stored.path.empty()) {
      fail_at(file.path(),
              "it is not the file that member 0 has read\nhint: all members must name the same "
              "model");
    }
    if (file.size() != stored.bytes) {
      fail_at(file.path(), fmt::format("it is damaged: it has {} bytes, and was written with {}",
                                       file.size(), stored.bytes));
    }
    if (!same) fail_at(file.path(), "it is damaged: its header does not match its checksum");
    checked_.insert(member);
  }
  return open_.emplace(member, std::move(file)).second;
}

std::string Reader::read_chunk(const std::string& name, const StoredPiece& stored,
                               std::int64_t index) {
  const File& file = file_of(stored.member);
  const auto size = static_cast<std::int64_t>(size_of(manifest_.tensors.at(name).dtype));
  const std::int64_t begin = index * kChunkBytes;
  std::string bytes =
      file.read(stored.offset + begin, std::min(kChunkBytes, stored.piece.count * size - begin));
  if (sha256(bytes) != stored.sha256.at(index)) {
    fail_at(file.path(),
            fmt::format("it is damaged: {} does not match its checksum", detail::quote(name)));
  }
  return bytes;
}

void Reader::read_unchecked(const StoredPiece& stored, std::int64_t size, const Piece& wanted,
                            char* out) {
  if (wanted.count == 0) return;
  const File& file = file_of(stored.member);
  if (out == nullptr) return;
  for_each_common_run(stored.piece, wanted, [&](const Run& run) {
    file.read(stored.offset + run.in_a * size, run.length * size, out + run.in_b * size);
  });
}

void Reader::read_into(const std::string& name, const Piece& wanted, char* out) {
  const StoredTensor& tensor = manifest_.tensors.at(name);
  const auto size = static_cast<std::int64_t>(size_of(tensor.dtype));
  for (const StoredPiece& stored : tensor.pieces) {
    if (stored.sha256.empty() && stored.piece.count > 0) {
      read_unchecked(stored, size, wanted, out);
      continue;
    }
    std::string chunk;
    std::int64_t index = -1;
    for_each_common_run(stored.piece, wanted, [&](const Run& run) {
      const std::int64_t end = (run.in_a + run.length) * size;
      for (std::int64_t at = run.in_a * size; at < end; at = (index + 1) * kChunkBytes) {
        if (at / kChunkBytes != index) chunk = read_chunk(name, stored, index = at / kChunkBytes);
        if (out != nullptr)
          chunk.copy(out + (at + (run.in_b - run.in_a) * size), end - at, at % kChunkBytes);
      }
    });
  }
}

void Reader::read(const std::string& name, const Piece& wanted, const Tensor& out) {
  read_into(name, wanted, static_cast<char*>(out.data()));
}

void Reader::verify(const std::string& name, const Piece& wanted) {
  read_into(name, wanted, nullptr);
}

}  // namespace rankwise::train

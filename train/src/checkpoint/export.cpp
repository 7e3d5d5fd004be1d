// Implements export_checkpoint(). It streams each tensor through a buffer of at most 64 MiB into a
// temporary file, and renames that file when it is complete.

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include "checkpoint/folder/checkpoint_folder.hpp"
#include "checkpoint/format/reader.hpp"
#include "checkpoint/format/safetensors.hpp"
#include "rankwise/detail/scope_exit.hpp"
#include "rankwise/train/checkpoints.hpp"

namespace rankwise::train {
namespace {

/// Returns the checkpoint that `path` means: the one that holds this manifest, the latest in this
/// folder, or else `path` itself.
fs::path find_checkpoint(const fs::path& path) {
  if (path.filename() == kManifestName) return path.has_parent_path() ? path.parent_path() : ".";
  const std::vector<CommittedCheckpoint> all = list_committed(path);
  return all.empty() ? path : all.back().path;
}

void require_replaceable(const fs::path& file) {
  if (is_checkpoint(file.parent_path()))
    fail_at(file, "it lies in a checkpoint, and would be pruned with it; name another folder");
  std::error_code ignored;
  // A link is not followed, because the rename would replace the link itself.
  const fs::file_status status = fs::symlink_status(file, ignored);
  if (fs::exists(status) && !fs::is_regular_file(status))
    fail_at(file, "it is there, and is no plain file");
}

/// Returns a descriptor that holds a lock on `file`, or -1 if the file cannot be locked.
int open_locked(const fs::path& file) {
  const int descriptor = open(file.c_str(), O_WRONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC);
  if (descriptor < 0 || flock(descriptor, LOCK_EX | LOCK_NB) == 0) return descriptor;
  close(descriptor);
  return -1;
}

/// Removes the temporary files that killed exports to `file` have left. An export that is running
/// locks its file before it writes the first byte.
void remove_killed_exports(const fs::path& file) {
  const std::string stem = file.filename().string() + ".";
  std::error_code error;
  for (fs::directory_iterator entry(file.parent_path() / ".", error), end; !error && entry != end;
       entry.increment(error)) {
    std::error_code ignored;
    if (!is_temp_name(entry->path().filename().string(), stem) || entry->file_size(ignored) == 0)
      continue;
    if (const int lock = open_locked(entry->path()); lock >= 0) {
      fs::remove(entry->path(), ignored);
      close(lock);
    }
  }
}

void copy_tensor(Reader& reader, const TensorInfo& info, File& file,
                 const std::function<void()>& require_wanted) {
  constexpr std::int64_t kBufferBytes = 16 * kChunkBytes;
  const std::int64_t total = numel_of(info.shape);
  const std::int64_t most = kBufferBytes / static_cast<std::int64_t>(size_of(info.dtype));
  const Tensor buffer = Tensor::zeros({std::min(most, total)}, info.dtype);
  Piece piece{all_of(info.shape)};
  for (; piece.part.first < total; piece.part.first += piece.count) {
    require_wanted();
    piece.count = std::min(most, total - piece.part.first);
    const Tensor elements = buffer.slice(0, piece.count);
    reader.read(info.name, piece, elements);
    file.write({static_cast<const char*>(elements.data()), elements.bytes()});
  }
}

}  // namespace

std::int64_t export_checkpoint(const fs::path& checkpoint, const fs::path& file,
                               const ExportOptions& options) {
  const fs::path folder = find_checkpoint(checkpoint);
  Reader reader(folder, read_manifest(folder));
  require_replaceable(file);
  std::vector<TensorInfo> infos;
  for (const auto& [name, tensor] : reader.manifest().tensors) {
    if (tensor.is_weight || !options.weights_only)
      infos.push_back({name, tensor.dtype, shape_in_files(tensor.shape, tensor.stored_shape)});
  }

  const auto require_wanted = [&] {
    if (options.cancelled && options.cancelled()) fail_at(file, "the export was cancelled");
  };

  remove_killed_exports(file);
  const fs::path temp_file = fmt::format("{}.{}", file.string(), new_temp_path("").string());
  File out = File::create(temp_file);
  const int lock = open_locked(temp_file);
  const detail::ScopeExit clean_up([&] {
    if (lock >= 0) close(lock);
    remove_temp(temp_file);
  });
  write_header(out, infos, reader.manifest().step);
  for (const TensorInfo& info : infos) copy_tensor(reader, info, out, require_wanted);
  require_wanted();
  out.finish();
  require_wanted();
  rename_durably(temp_file, file);
  return reader.manifest().step;
}

}  // namespace rankwise::train

// File operations for checkpoints, with the syncs that make them survive a power cut, and SHA-256.
// Only the code in checkpoint/ and its tests use them. Every failure is a CheckpointError whose
// message begins with the path.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

namespace rankwise::train {

namespace fs = std::filesystem;

/// Throws a CheckpointError with the message "PATH: REASON".
[[noreturn]] void fail_at(const fs::path& path, std::string_view reason);
/// If `error` is set, throws a CheckpointError such as "PATH: cannot ACTION it: No space left
/// on device".
void require_success(const fs::path& path, std::string_view action, std::error_code error);

/// An open file, either for writing from start to end or for reading at any offset.
class File {
 public:
  /// Creates a file for writing. It must not exist yet.
  static File create(const fs::path& path);
  /// Opens a file for writing from its start. It must exist.
  static File overwrite(const fs::path& path);
  /// Opens a regular file for reading.
  static File open(const fs::path& path);

  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  const fs::path& path() const { return path_; }
  /// Returns the size that the file had when it was opened, plus the bytes written since.
  std::int64_t size() const { return size_; }

  /// Appends all of `bytes`.
  void write(std::string_view bytes);
  /// Syncs the file to disk, and closes it.
  void finish();
  /// Closes the file without a sync. A network file system may report a failed write only then.
  void close();
  /// Returns exactly `count` bytes from `offset` on. A file that ends sooner is reported
  /// as damaged.
  std::string read(std::int64_t offset, std::int64_t count) const;
  /// Does the same into memory of the caller's.
  void read(std::int64_t offset, std::int64_t count, char* out) const;

 private:
  File(fs::path path, int flags, std::string_view action);

  fs::path path_;
  int descriptor_;
  std::int64_t size_ = 0;
};

/// Returns the absolute path without links, "." or "..". The path need not exist.
fs::path resolved(const fs::path& path);
/// Returns the paths of the entries in `folder`. A missing folder has none.
std::vector<fs::path> folder_entries(const fs::path& folder);
/// Creates a folder and its missing parents, and syncs each new entry to disk.
void make_folder(const fs::path& folder);
/// Blocks until the folder's entries are on disk.
void sync_folder(const fs::path& folder);
/// Removes a file.
void remove_file(const fs::path& file);
/// Renames atomically, and blocks until the new name is on disk.
void rename_durably(const fs::path& from, const fs::path& to);

/// Returns 16 random hexadecimal digits, for a name that no other process picks.
std::string random_suffix();
/// Returns the SHA-256 of `bytes` as 64 hexadecimal digits.
std::string sha256(std::string_view bytes);
/// Does the same for a file's bytes from `offset` to its end, without holding them in memory.
std::string sha256(const File& file, std::int64_t offset);

}  // namespace rankwise::train

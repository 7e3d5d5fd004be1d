#pragma once

// The file system, as far as a checkpoint must know what is on the disk. Each failure is a
// CheckpointError that begins with the path.

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <system_error>

namespace rankwise::train {

namespace fs = std::filesystem;

[[noreturn]] void fail_at(const fs::path& path, std::string_view reason);
/// "PATH: cannot ACTION it: No space left on device", unless there is no error.
void require_success(const fs::path& path, std::string_view action, std::error_code error);

class File {
 public:
  /// One that is not there yet.
  static File create(const fs::path& path);
  static File open(const fs::path& path);

  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  const fs::path& path() const { return path_; }
  /// When it was opened, and with what was written since.
  std::int64_t size() const { return size_; }

  void write(std::string_view bytes);
  /// Closes it, once all of it is on the disk.
  void finish();
  std::string read(std::int64_t offset, std::int64_t count) const;

 private:
  File(fs::path path, int flags, std::string_view action);

  fs::path path_;
  int descriptor_;
  std::int64_t size_ = 0;
};

/// Returns once the folder's list of names is on the disk.
void sync_folder(const fs::path& folder);
/// At once, and for good.
void rename_durably(const fs::path& from, const fs::path& to);

/// 16 hexadecimal digits that no other process picks.
std::string random_suffix();
/// In 64 hexadecimal digits.
std::string sha256(std::string_view bytes);

}  // namespace rankwise::train

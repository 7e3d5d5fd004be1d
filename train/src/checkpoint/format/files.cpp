// Implements the file operations of checkpoints with POSIX calls, because the standard streams
// cannot sync. OpenSSL computes SHA-256, by its functions that keep no global state. The others
// stop working within exit(), when a save may still be running in the background.

#define OPENSSL_SUPPRESS_DEPRECATED

#include "checkpoint/format/files.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/sha.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <random>
#include <thread>
#include <utility>

#include "rankwise/train/checkpoints.hpp"

namespace rankwise::train {
namespace {

/// Makes a system call, and repeats it if a signal interrupts it. Throws a CheckpointError if
/// it fails.
template <class Call>
auto call_system(const fs::path& path, std::string_view action, Call call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  if (result < 0) require_success(path, action, {errno, std::generic_category()});
  return result;
}

/// Works like open(), but waits some seconds for a free descriptor. Thousands of simulated ranks
/// share one process's descriptors, and each holds one only while it reads or writes.
int open_when_possible(const fs::path& path, int flags) {
  for (std::chrono::milliseconds pause{8};; pause += pause / 2) {
    const int descriptor = ::open(path.c_str(), flags | O_CLOEXEC, 0666);
    if (descriptor >= 0 || errno != EMFILE || pause > std::chrono::seconds(10)) return descriptor;
    std::this_thread::sleep_for(pause);
  }
}

/// Ends a hash, and returns its hexadecimal digits.
std::string digest_text(SHA256_CTX& context) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256_Final(digest.data(), &context);
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

}  // namespace

void fail_at(const fs::path& path, std::string_view reason) {
  throw CheckpointError(fmt::format("{}: {}", path.string(), reason));
}

void require_success(const fs::path& path, std::string_view action, std::error_code error) {
  if (error) fail_at(path, fmt::format("cannot {} it: {}", action, error.message()));
}

File::File(fs::path path, int flags, std::string_view action)
    : path_(std::move(path)),
      descriptor_(call_system(path_, action, [&] { return open_when_possible(path_, flags); })) {}

File File::create(const fs::path& path) { return {path, O_WRONLY | O_CREAT | O_EXCL, "create"}; }

File File::overwrite(const fs::path& path) { return {path, O_WRONLY, "write"}; }

File File::open(const fs::path& path) {
  File file(path, O_RDONLY | O_NONBLOCK, "open");  // Without O_NONBLOCK, a FIFO would block.
  struct stat status{};
  call_system(path, "open", [&] { return fstat(file.descriptor_, &status); });
  if (!S_ISREG(status.st_mode)) fail_at(path, "it is no plain file");
  file.size_ = status.st_size;
  return file;
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)),
      descriptor_(std::exchange(other.descriptor_, -1)),
      size_(other.size_) {}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

void File::write(std::string_view bytes) {
  size_ += std::ssize(bytes);
  while (!bytes.empty()) {
    bytes.remove_prefix(call_system(
        path_, "write", [&] { return ::write(descriptor_, bytes.data(), bytes.size()); }));
  }
}

void File::finish() {
  call_system(path_, "write", [&] { return fsync(descriptor_); });
  close();
}

void File::close() {
  if (::close(std::exchange(descriptor_, -1)) != 0 && errno != EINTR)
    require_success(path_, "write", {errno, std::generic_category()});
}

std::string File::read(std::int64_t offset, std::int64_t count) const {
  std::string bytes(count, '\0');
  read(offset, count, bytes.data());
  return bytes;
}

void File::read(std::int64_t offset, std::int64_t count, char* out) const {
  for (std::int64_t done = 0; done < count;) {
    const auto got = call_system(
        path_, "read", [&] { return pread(descriptor_, out + done, count - done, offset + done); });
    if (got == 0) fail_at(path_, "it is damaged: it is cut off");
    done += got;
  }
}

fs::path resolved(const fs::path& path) {
  std::error_code error;
  fs::path result = fs::absolute(path, error);
  if (!error) result = fs::weakly_canonical(result, error);
  require_success(path, "open", error);
  return result.has_filename() ? result : result.parent_path();
}

std::vector<fs::path> folder_entries(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    paths.push_back(entry->path());
  }
  if (error != std::errc::no_such_file_or_directory) require_success(folder, "list", error);
  return paths;
}

void make_folder(const fs::path& folder) {
  std::error_code error;
  if (folder.empty() || fs::is_directory(folder, error)) return;
  if (folder.has_relative_path()) make_folder(folder.parent_path());
  fs::create_directory(folder, error);
  require_success(folder, "create", error);
  sync_folder(folder.parent_path());
}

void sync_folder(const fs::path& folder) {
  const fs::path path = folder.empty() ? "." : folder;
  const int descriptor = call_system(
      path, "open", [&] { return open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC); });
  const int error = fsync(descriptor) == 0 ? 0 : errno;
  close(descriptor);
  // Some network file systems cannot sync a folder. They make its changes durable as they happen.
  if (error != EINVAL && error != ENOTSUP)
    require_success(path, "write", {error, std::generic_category()});
}

void remove_file(const fs::path& file) {
  call_system(file, "remove", [&] { return unlink(file.c_str()); });
}

void rename_durably(const fs::path& from, const fs::path& to) {
  call_system(to, "create", [&] { return std::rename(from.c_str(), to.c_str()); });
  sync_folder(to.parent_path());
}

std::string random_suffix() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

std::string sha256(std::string_view bytes) {
  SHA256_CTX context;
  SHA256_Init(&context);
  SHA256_Update(&context, bytes.data(), bytes.size());
  return digest_text(context);
}

std::string sha256(const File& file, std::int64_t offset) {
  constexpr std::int64_t kBufferBytes = 1 << 20;
  SHA256_CTX context;
  SHA256_Init(&context);
  for (; offset < file.size(); offset += kBufferBytes) {
    const std::string bytes = file.read(offset, std::min(kBufferBytes, file.size() - offset));
    SHA256_Update(&context, bytes.data(), bytes.size());
  }
  return digest_text(context);
}

}  // namespace rankwise::train

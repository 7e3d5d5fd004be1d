// Implements DiskWatch, and the wrappers to which the linker redirects write(), fsync() and
// rename(). A mutex serializes the calls that a watch sees.

#include "train/checkpoint/disk.hpp"

#include <sys/types.h>

#include <atomic>
#include <cerrno>
#include <mutex>

namespace rankwise::test {
namespace {

std::atomic<bool> watching = false;
std::mutex one_call;
std::string watched_folder;
DiskWatch::Hook watcher;

template <class Call>
auto watched(const char* name, const std::string& link, const Call& call) -> decltype(call()) {
  if (!watching) return call();
  std::error_code ignored;
  const std::filesystem::path path = std::filesystem::canonical(link, ignored);
  if (!path.string().starts_with(watched_folder)) return call();
  const std::lock_guard lock(one_call);
  const int error = watcher(name, path);
  if (error == 0) return call();
  errno = error;
  return -1;
}

std::string link_of(int descriptor) { return "/proc/self/fd/" + std::to_string(descriptor); }

}  // namespace

DiskWatch::DiskWatch(const std::filesystem::path& folder, Hook hook) {
  watched_folder = std::filesystem::weakly_canonical(folder);
  watcher = std::move(hook);
  watching = true;
}

DiskWatch::~DiskWatch() { watching = false; }

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker's names.
extern "C" {

ssize_t __real_write(int descriptor, const void* bytes, size_t count);
int __real_fsync(int descriptor);
int __real_rename(const char* from, const char* to);

ssize_t __wrap_write(int descriptor, const void* bytes, size_t count) {
  constexpr size_t kMost = 300;  // Short writes let the hook see half-written files.
  return watched("write", link_of(descriptor), [&] {
    return __real_write(descriptor, bytes, watching ? std::min(count, kMost) : count);
  });
}

int __wrap_fsync(int descriptor) {
  return watched("fsync", link_of(descriptor), [&] { return __real_fsync(descriptor); });
}

int __wrap_rename(const char* from, const char* to) {
  return watched("rename", from, [&] { return __real_rename(from, to); });
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

}  // namespace rankwise::test

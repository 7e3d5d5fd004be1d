// This file implements close_on_fork.hpp. Linux has no such flag, so a handler of pthread_atfork()
// does the work. It knows each socket by its inode, because the number of a closed descriptor may
// since have gone to one of the program's own files.

#include "socket/close_on_fork.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <optional>

#include "rankwise/detail/never_destroyed.hpp"

namespace rankwise::tcp {
namespace {

struct OwnSockets {
  std::mutex mutex;
  std::map<int, ino_t> inodes;  // By descriptor.
};

OwnSockets& own_sockets() { return detail::never_destroyed<OwnSockets>(); }

std::optional<ino_t> socket_inode(int descriptor) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0 || !S_ISSOCK(status.st_mode)) return std::nullopt;
  return status.st_ino;
}

// The child's copies of the socket objects still hold their numbers, and may close them. So each
// number is given to an unconnected socket, and does not become free for the child's own files.
void disconnect_child() {
  const int unconnected = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  for (const auto& [descriptor, inode] : own_sockets().inodes) {
    if (socket_inode(descriptor) == inode && dup3(unconnected, descriptor, O_CLOEXEC) < 0)
      close(descriptor);
  }
  if (unconnected >= 0) close(unconnected);
  own_sockets().mutex.unlock();
}

}  // namespace

void close_on_fork(int descriptor) {
  OwnSockets& sockets = own_sockets();
  [[maybe_unused]] static const int kRegistered = pthread_atfork(
      [] { own_sockets().mutex.lock(); }, [] { own_sockets().mutex.unlock(); }, disconnect_child);
  fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  const std::scoped_lock lock(sockets.mutex);
  if (const std::optional<ino_t> inode = socket_inode(descriptor))
    sockets.inodes[descriptor] = *inode;
}

}  // namespace rankwise::tcp

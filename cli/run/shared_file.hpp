// A file in memory, to which `rankwise run` and its processes append. Only the supervisor uses it.

#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <string>
#include <string_view>

#include "rankwise/detail/util/descriptor.hpp"

namespace rankwise::cli {

class SharedFile {
 public:
  explicit SharedFile(const char* name)
      : file_(memfd_create(name, MFD_CLOEXEC), "cannot make a file in memory") {
    fcntl(file_.number(), F_SETFL, O_APPEND);
  }

  /// Returns the path by which other processes of this user open the file.
  std::string path() const {
    return "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(file_.number());
  }

  void append(std::string_view bytes) const {
    [[maybe_unused]] const ssize_t written = write(file_.number(), bytes.data(), bytes.size());
  }

  /// Returns the bytes that were appended since the last call.
  std::string read_new() {
    std::string bytes;
    std::array<char, 4096> buffer{};
    for (ssize_t size = 0; (size = pread(file_.number(), buffer.data(), buffer.size(), read_)) > 0;
         read_ += size)
      bytes.append(buffer.data(), static_cast<std::size_t>(size));
    return bytes;
  }

 private:
  detail::Descriptor file_;
  off_t read_ = 0;
};

}  // namespace rankwise::cli

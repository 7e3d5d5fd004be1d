#pragma once

#include <fcntl.h>
#include <unistd.h>

#include "rankwise/detail/launcher.hpp"

namespace rankwise::tcp {

/// Tells `rankwise run`, if that started this process, whose exit status is the job's.
inline void blame_before_launcher(int rank) {
  const std::optional<std::string> file = detail::process_environment(detail::kBlameVariable);
  const int descriptor = file ? open(file->c_str(), O_WRONLY | O_APPEND | O_CLOEXEC) : -1;
  if (descriptor < 0) return;
  [[maybe_unused]] const ssize_t written = write(descriptor, &rank, sizeof(rank));
  close(descriptor);
}

}  // namespace rankwise::tcp

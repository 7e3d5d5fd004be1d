// Implements launcher_files.hpp.

#include "rankwise/detail/config/launcher_files.hpp"

#include <fcntl.h>
#include <unistd.h>

#include "rankwise/detail/config/launcher.hpp"

namespace rankwise::detail {

void append_to_launcher_file(const char* variable, std::string_view bytes) {
  const std::optional<std::string> file = process_environment(variable);
  const int descriptor = file ? open(file->c_str(), O_WRONLY | O_APPEND | O_CLOEXEC) : -1;
  if (descriptor < 0) return;
  [[maybe_unused]] const ssize_t written = write(descriptor, bytes.data(), bytes.size());
  close(descriptor);
}

void blame_process(int number) {
  append_to_launcher_file(kBlameVariable, {reinterpret_cast<const char*>(&number), sizeof(number)});
}

}  // namespace rankwise::detail

// Implements simulate.hpp. pip installs the script beside this program, so it is looked for there
// first: the PATH may lead to another Python environment.

#include "simulate/simulate.hpp"

#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <system_error>

namespace rankwise::cli {

void exec_simulate(char** argv) {
  const std::string name = "rankwise-simulate";
  std::error_code ignored;
  const std::filesystem::path beside =
      std::filesystem::read_symlink("/proc/self/exe", ignored).replace_filename(name);
  const bool is_beside = beside.is_absolute() && std::filesystem::exists(beside, ignored);
  std::string script = is_beside ? beside.string() : name;
  argv[0] = script.data();
  execvp(script.c_str(), argv);
  if (const int error = errno; is_beside || error != ENOENT)
    throw std::system_error(error, std::generic_category(), "cannot start " + script);
  throw std::runtime_error(
      "`simulate` needs Rankwise's Python package and PyTorch; in a clone of Rankwise, install "
      "both with: pip install '.[torch]'");
}

}  // namespace rankwise::cli

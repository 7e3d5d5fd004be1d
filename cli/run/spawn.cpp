// Starts children with fork and exec, and finds them by scanning /proc.

#include "run/spawn.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <system_error>

#include "rankwise/detail/util/units.hpp"

namespace rankwise::cli {
namespace {

/// Sets up the child of a fork and executes the program. If that fails, it writes errno to
/// `error_pipe`. Allocating here is safe, because this program has only one thread.
[[noreturn]] void exec_child(Child child, pid_t parent, int error_pipe) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  sigprocmask(SIG_SETMASK, &child.mask, nullptr);
  for (const auto& [own, other] : child.redirections) dup2(other, own);
  setrlimit(RLIMIT_NOFILE, &child.descriptor_limit);
  for (const auto& [name, value] : child.variables) {
    value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }
  std::vector<char*> arguments(child.command.size() + 1, nullptr);
  for (std::size_t i = 0; i < child.command.size(); ++i) arguments[i] = child.command[i].data();
  execvp(arguments.front(), arguments.data());
  const int error = errno;
  _exit(write(error_pipe, &error, sizeof(error)) > 0 ? 127 : 126);
}

[[noreturn]] void throw_start_error(int error, const std::string& program) {
  throw std::system_error(error, std::generic_category(), "cannot start " + program);
}

/// Reads the parent's id from a process's stat file. Its format is "PID (NAME) STATE PARENT ...",
/// and the name may hold any character.
pid_t parent_of(const std::filesystem::path& process) {
  std::ostringstream whole;
  whole << std::ifstream(process / "stat").rdbuf();
  const std::string stat = whole.str();
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  char state = 0;
  pid_t parent = 0;
  fields >> state >> parent;
  return parent;
}

}  // namespace

pid_t Spawner::spawn(const Child& child) const {
  const pid_t parent = getpid();
  const pid_t process = fork();
  if (process == 0) exec_child(child, parent, errors_.write_end.number());
  if (process < 0) throw_start_error(errno, child.command.front());
  return process;
}

void Spawner::require_started(const std::string& program) const {
  if (int error = 0; read(errors_.read_end.number(), &error, sizeof(error)) > 0)
    throw_start_error(error, program);
}

void adopt_orphans() { prctl(PR_SET_CHILD_SUBREAPER, 1); }

std::vector<pid_t> children() {
  std::vector<pid_t> found;
  if (siginfo_t info{}; waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) != 0) return found;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const std::optional<std::int64_t> id = detail::parse_integer(entry.path().filename().string());
    if (id && parent_of(entry.path()) == getpid()) found.push_back(static_cast<pid_t>(*id));
  }
  return found;
}

void kill_children(const std::vector<pid_t>& excluded) {
  for (bool any = true; any;) {
    any = false;
    for (const pid_t child : children()) {
      if (std::ranges::count(excluded, child) > 0 || kill(child, SIGKILL) != 0) continue;
      if (waitpid(child, nullptr, 0) == child) any = true;
    }
  }
}

}  // namespace rankwise::cli

// Starts, lists and kills the child processes of `rankwise run`, on Linux. The calling process must
// have only one thread, because the child of a fork allocates memory before it calls exec.

#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <csignal>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "run/pipe.hpp"

namespace rankwise::cli {

/// Changes to the environment, by name. A variable without a value is removed.
using Variables = std::map<std::string, std::optional<std::string>>;

/// How to start one child process.
struct Child {
  std::vector<std::string> command;
  Variables variables;
  /// The signals that are blocked in the child.
  sigset_t mask{};
  rlimit descriptor_limit{};
  /// Maps a descriptor of the child to the descriptor of this process that replaces it.
  std::map<int, int> redirections;
};

/// Starts processes that are killed when this one dies. It never waits for a child, because a child
/// may be stopped before it has executed its program.
class Spawner {
 public:
  pid_t spawn(const Child& child) const;
  /// Throws if a child has ended because its program could not be executed.
  void require_started(const std::string& program) const;

 private:
  // Such a child writes its errno into this pipe.
  Pipe errors_ = make_pipe(O_NONBLOCK, "cannot make a pipe");
};

/// Makes this process a subreaper, so that its orphaned descendants become its own children.
void adopt_orphans();
/// Kills and reaps all children except the `excluded` ones. After adopt_orphans(), that includes
/// the descendants of the killed children.
void kill_children(const std::vector<pid_t>& excluded);
/// Returns the ids of this process's children.
std::vector<pid_t> children();

}  // namespace rankwise::cli

// This header declares a process's side of the file that `rankwise run --elastic` shares with its
// processes. launcher.hpp describes the file. Any thread may use it.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rankwise/detail/membership/messages.hpp"

namespace rankwise::tcp {

/// Under any other launcher there is no such file. It then reads as empty, and writes do nothing.
class MembershipFile {
 public:
  MembershipFile();

  /// Returns the launcher's number for this process, or -1.
  int process() const { return process_; }
  /// Returns the processes that the launcher has seen end.
  std::vector<int> read_deaths() const;
  /// Writes that this process starts a world that needs all of its ranks. After a loss, the
  /// launcher then stops the others, even if they still wait for the lost rank to connect.
  void write_fixed() const;
  void write_members(const detail::View& view) const;
  /// Writes that the job is over, unless a later generation has started without this process.
  void write_end(bool founder) const;

 private:
  /// Returns the numbers of each line that begins with `word`.
  std::vector<std::vector<int>> read(const std::string& word) const;
  static void append(const std::string& line);

  std::optional<std::string> path_;
  int process_ = -1;
};

}  // namespace rankwise::tcp

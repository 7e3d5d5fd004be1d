// Puts a rank's number before each line of its output, for `rankwise run --prefix-output`. Only the
// supervisor uses it, from its one thread.

#pragma once

#include <functional>
#include <string>

#include "run/pipe.hpp"

namespace rankwise::cli {

/// Owns a pipe into which a rank writes, and copies its contents to the descriptor `target` of this
/// process. It writes whole lines, each with `prefix` before it.
class OutputRelay {
 public:
  /// The relay waits while the target is full. Once `interrupted` returns true, it drops the output
  /// that the target does not take, so that a stalled reader cannot keep the job alive.
  OutputRelay(std::string prefix, int target, std::function<bool()> interrupted);
  OutputRelay(const OutputRelay&) = delete;
  OutputRelay& operator=(const OutputRelay&) = delete;
  /// Forwards what is left in the pipe, and ends the last line if it is unfinished.
  ~OutputRelay();

  /// Gives up the end of the pipe that the rank writes to. The caller closes it once the rank has
  /// inherited it.
  detail::Descriptor take_write_end() { return std::move(pipe_.write_end); }
  int read_end() const { return pipe_.read_end.number(); }
  /// Reads from the pipe once, and forwards the lines that are complete. Returns false once the
  /// pipe or the target is closed.
  bool forward_some();

 private:
  bool write_line(std::string_view line);
  bool wait_for_target();

  std::string prefix_;
  int target_;
  std::function<bool()> interrupted_;
  bool stalled_ = false;  // Whether the target has stayed full after an interruption.
  Pipe pipe_ = make_pipe(0, "cannot make a pipe for a rank's output");
  std::string line_;
};

}  // namespace rankwise::cli

#pragma once

// Which rank this is, for code that holds no group. Ranks count in the world.
//
// Where ranks are threads, each rank's thread has its own answers. With one rank a process, all its
// threads have that rank's. Outside any world, this is rank 0 of 1.

#include <sstream>
#include <string_view>

namespace rankwise {

class ProcessGroup;

namespace detail {
struct Identity {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
};

void print_lines(std::string_view text);
}  // namespace detail

namespace this_rank {

/// From 0 to size() - 1.
int rank();
/// The number of ranks in the world.
int size();
/// Among the ranks of its host; on the simulator, of its simulated node.
int local_rank();
/// Whether it is rank 0.
bool is_root();

/// Writes the parts to standard output as `<<` would, with "[RANK] " before each line and a line
/// break at the end. No other print() gets in between, from any thread or process of this host.
template <class... Parts>
void print(const Parts&... parts) {
  std::ostringstream text;
  (void)(text << ... << parts);
  detail::print_lines(text.str());
}

/// While it lives, this thread answers as that group's rank. It is for the threads that a rank
/// starts, where ranks are threads themselves.
class Scope {
 public:
  [[nodiscard]] explicit Scope(const ProcessGroup& group);
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope();

 private:
  detail::Identity identity_;
  const detail::Identity* outer_;
};

}  // namespace this_rank
}  // namespace rankwise

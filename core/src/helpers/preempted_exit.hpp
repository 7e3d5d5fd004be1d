// Makes a Preempted that nothing catches end the process with kPreemptedStatus, in place of an
// abort. Only preemption.cpp uses it. Any thread may use these classes.

#pragma once

#include <thread>

namespace rankwise::detail {

/// Stands for a rank that would save if it were preempted, and has yet to. The exit waits for those
/// of other threads, so that the first world to save does not cut another one short.
class UnsavedRank {
 public:
  UnsavedRank();
  UnsavedRank(const UnsavedRank&) = delete;
  UnsavedRank& operator=(const UnsavedRank&) = delete;
  ~UnsavedRank();

 private:
  std::thread::id thread_ = std::this_thread::get_id();
};

/// Each Preempted holds one of these. The first sets the handler of std::terminate(), which leaves
/// all other causes to the handler that the program had.
class PreemptedExit {
 public:
  PreemptedExit();
  PreemptedExit(const PreemptedExit&) = delete;
  PreemptedExit& operator=(const PreemptedExit&) = delete;
  ~PreemptedExit();
};

}  // namespace rankwise::detail

// `rankwise report` summarizes the trace of a run. Only main.cpp calls it.

#pragma once

#include <string>

namespace rankwise::cli {

/// The arguments of `rankwise report`.
struct Report {
  std::string trace;
  std::string svg;  ///< If it is not empty, the ranks' timeline is drawn to this file.
  bool json = false;
};

/// Prints where the time in the trace goes.
void run_report(const Report& report);

}  // namespace rankwise::cli

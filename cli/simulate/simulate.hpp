// `rankwise simulate`, which the Python package implements. Only main.cpp uses it.

#pragma once

namespace rankwise::cli {

/// Replaces this process by the Python package's script. `argv` begins with the word "simulate",
/// and ends with a null pointer. Throws if the package is not installed.
[[noreturn]] void exec_simulate(char** argv);

}  // namespace rankwise::cli

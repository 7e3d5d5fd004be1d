// Finds the repository's files for the tests that read them.
#pragma once

#include <string>

namespace rankwise::test {

// Returns the absolute path of a file, given its path from the repository's root.
std::string source_path(const std::string& relative);

}  // namespace rankwise::test

// Checks that an error fits a screen of 24 lines, for the tests of this folder.

#pragma once

#include <algorithm>

#include "testing.hpp"

namespace rankwise::test {

inline void check_fits_screen(const Caught& report) {
  CHECK(std::ranges::count(report.text, '\n') < 24);
  CHECK(report.text.size() < std::size_t{24} * 120);
}

}  // namespace rankwise::test

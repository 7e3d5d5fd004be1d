#pragma once

#include <algorithm>
#include <vector>

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

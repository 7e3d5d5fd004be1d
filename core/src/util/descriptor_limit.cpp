// This file implements descriptor_limit.hpp.

#include "rankwise/detail/util/descriptor_limit.hpp"

#include <filesystem>
#include <utility>

namespace rankwise::detail {

rlim_t raise_descriptor_limit(std::int64_t needed) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  std::error_code unknown;
  const std::int64_t in_use =
      std::distance(std::filesystem::directory_iterator("/proc/self/fd", unknown), {});
  if (!unknown && std::cmp_less_equal(in_use + needed, limit.rlim_cur / 2)) return limit.rlim_cur;
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  return setrlimit(RLIMIT_NOFILE, &raised) == 0 ? raised.rlim_cur : limit.rlim_cur;
}

}  // namespace rankwise::detail

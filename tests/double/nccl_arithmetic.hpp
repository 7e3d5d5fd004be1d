#pragma once

#include <string>
#include <vector>

#include "rankwise/detail/nccl_library.hpp"

namespace rankwise::test::gpus {

std::size_t bytes_of(nccl::Type type);

/// The ranks' buffers, reduced as NCCL's ring might.
std::string ring_reduce(const std::vector<std::string>& inputs, nccl::Type type, nccl::Op op);

}  // namespace rankwise::test::gpus

#pragma once

#include <memory>

#include "mesh.hpp"
#include "rankwise/primitive.hpp"

namespace rankwise::tcp {

/// Every call, over a connected mesh.
std::unique_ptr<CommunicationPrimitive> make_rank(Mesh mesh);

}  // namespace rankwise::tcp

#pragma once

#include <memory>

#include "mesh.hpp"
#include "rankwise/detail/control_plane.hpp"

namespace rankwise::tcp {

ControlPlane make_control_plane(Mesh mesh);

/// A rank of the "tcp" backend, whose data takes those same connections.
std::unique_ptr<CommunicationPrimitive> make_rank(ControlPlane plane);

}  // namespace rankwise::tcp

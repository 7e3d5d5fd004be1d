#pragma once

#include "rankwise/config.hpp"

namespace rankwise::tcp {

/// The "tcp" Backend. With `config.rank`, joins the world whose rank 0 listens at
/// `config.tcp.address`, or where the launcher says; without, connects all ranks within this
/// process, over loopback.
Primitives connect(const Config& config);

}  // namespace rankwise::tcp

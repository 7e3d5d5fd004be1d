#pragma once

#include <rankwise/config.hpp>
#include <rankwise/primitive.hpp>

/// A rankwise::Backend, from the public headers alone. It has only send and receive, between ranks
/// that are threads. `conformance_tests --backend=mailbox` runs the whole suite on it.
rankwise::Primitives connect_mailbox(const rankwise::Config& config);

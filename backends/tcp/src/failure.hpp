#pragma once

#include <exception>
#include <nlohmann/json_fwd.hpp>

#include "asio.hpp"
#include "rankwise/errors.hpp"

namespace rankwise::tcp {

/// The connection to `rank` has broken.
PeerError lost(int rank, const ErrorCode& error);

/// An error as a control message carries it: its type, its text and the ranks that it blames. What
/// is no Error becomes a PeerError that blames `rank`, where it was thrown.
nlohmann::json encode_error(const std::exception_ptr& error, int rank);
std::exception_ptr decode_error(const nlohmann::json& encoded);

}  // namespace rankwise::tcp

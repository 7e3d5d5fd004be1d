// This header builds the errors that blame a peer, and converts errors to and from the JSON that
// carries them between ranks. All parts of the TCP backend may use it, from any thread.

#pragma once

#include <exception>
#include <nlohmann/json_fwd.hpp>

#include "rankwise/detail/membership/generation.hpp"
#include "rankwise/errors.hpp"
#include "socket/asio.hpp"

namespace rankwise::tcp {

/// Returns the error for a broken connection to `rank`.
detail::MembershipChange lost_peer_error(int rank, const ErrorCode& error);

/// Returns the error for a `rank` that has sent something that the protocol forbids.
PeerError protocol_error(int rank, std::string_view what_it_sent);

/// Returns the error for a `rank` whose own system keeps it from connecting to `peer`.
BackendError dial_error(int rank, int peer, const ErrorCode& error);

/// If `error` is a failed system call of this rank, returns it as a BackendError. Returns any other
/// error unchanged.
std::exception_ptr as_backend_error(const std::exception_ptr& error, int rank);

/// Encodes an error for a control message, as its type, its text and the ranks that it blames. An
/// exception that is not an Error becomes a PeerError that blames `rank`, where it was thrown.
nlohmann::json encode_error(const std::exception_ptr& error, int rank);
/// Reverses encode_error(). A type that this version does not know becomes a plain Error.
std::exception_ptr decode_error(const nlohmann::json& encoded);

}  // namespace rankwise::tcp

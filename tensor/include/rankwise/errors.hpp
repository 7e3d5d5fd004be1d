#pragma once

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace rankwise {

/// The base of all that Rankwise throws. An error of a call ends the world, unless it is a
/// UsageError or the function's comment says that the group stays usable.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, std::vector<int> ranks = {})
      : std::runtime_error(message), ranks_(std::move(ranks)) {}

  /// The ranks to blame, counted in the world and in rising order. Empty where none is known.
  const std::vector<int>& ranks() const noexcept { return ranks_; }

 private:
  std::vector<int> ranks_;
};

/// A bad config file or environment variable: which key, which value, what fits.
struct ConfigError : Error {
  using Error::Error;
};

/// A bad argument, found locally before anything is sent.
struct UsageError : Error {
  using Error::Error;
};

/// Ranks disagree about a call.
struct MismatchError : Error {
  using Error::Error;
};

/// No rank can go on.
struct DeadlockError : Error {
  using Error::Error;
};

/// A buffer was touched while in flight.
struct RaceError : Error {
  using Error::Error;
};

/// A NaN or an infinity went into a collective, under the config's `check_finite`.
struct NumericError : Error {
  using Error::Error;
};

/// Another rank failed or was lost. The message begins "rank N".
struct PeerError : Error {
  using Error::Error;
};

/// A call, or the start of the world, took longer than the config's timeout.
struct TimeoutError : Error {
  using Error::Error;
};

/// The system said no: a port in use, too few descriptors, no GPU.
struct BackendError : Error {
  using Error::Error;
};

}  // namespace rankwise

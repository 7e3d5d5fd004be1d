// Implements generation.hpp.

#include "rankwise/detail/membership/generation.hpp"

#include <fmt/format.h>

#include "rankwise/detail/diagnosis/call_errors.hpp"

namespace rankwise::detail {

std::exception_ptr timeout_as_loss(const std::exception_ptr& cause) {
  try {
    if (cause) std::rethrow_exception(cause);
  } catch (const TimeoutError& error) {
    if (error.ranks().empty()) return cause;
    return std::make_exception_ptr(MembershipChange(
        fmt::format("rank {} was lost: {}", error.ranks().front(), error.what()), error.ranks()));
  } catch (...) {
    return cause;
  }
  return nullptr;
}

std::exception_ptr loss_as_peer_error(const std::exception_ptr& cause) {
  try {
    if (cause) std::rethrow_exception(cause);
  } catch (const MembershipChange& loss) {
    return std::make_exception_ptr(PeerError(loss.what(), loss.ranks()));
  } catch (...) {
    return cause;
  }
  return nullptr;
}

std::string format_members(std::vector<int> ids) {
  return "member" + format_ranks(std::move(ids)).substr(std::string_view("rank").size());
}

Config config_of_generation(const Config& job, const View& view) {
  Config config = job;
  config.world_size = static_cast<int>(view.members.size());
  config.rank.reset();
  config.generation.emplace();
  // Each world writes a whole trace, so "trace.json" is followed by "trace.generation-1.json".
  if (!config.trace.empty() && view.number > 0) {
    config.trace.replace_extension(
        fmt::format("generation-{}{}", view.number, job.trace.extension().string()));
  }
  return config;
}

}  // namespace rankwise::detail

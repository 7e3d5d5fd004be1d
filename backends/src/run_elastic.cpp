// Implements run_elastic(). It picks the backend's side of the membership protocol, and runs the
// members of this process.

#include <fmt/format.h>

#include <numeric>
#include <tuple>

#include "elastic_loop.hpp"
#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/config/launcher_files.hpp"
#include "rankwise/detail/connect.hpp"
#include "rankwise/detail/membership_file.hpp"
#include "rankwise/detail/tcp_member.hpp"
#include "rankwise/detail/text.hpp"
#include "rankwise/run.hpp"
#include "simulated_job.hpp"

namespace rankwise {
namespace {

bool joins_running_job() {
  const std::string value = detail::process_environment(detail::kJoinVariable).value_or("");
  if (value.empty() || value == "0" || value == "1") return value == "1";
  throw ConfigError(
      fmt::format("{} is {}, but must be 0 or 1", detail::kJoinVariable, detail::quote(value)));
}

/// Returns whether this process is one rank of a job that other processes can reach.
bool has_rendezvous(const Config& job) {
  return job.rank && (job.world_size > 1 || !job.tcp.address.empty() ||
                      detail::process_environment("MASTER_PORT"));
}

void run_process(const Config& job, bool founder, const ElasticMain& rank_main) {
  std::unique_ptr<detail::MembershipClient> client = tcp::make_member(
      job, founder, [](const Config& config) { return detail::connect(config).front(); });
  const detail::MemberResult result = detail::run_member(*client, rank_main);
  if (result.forked) std::ignore = client.release();
  if (result.is_own && result.kind == detail::Decision::Kind::Failed && !result.forked) {
    // The launcher then gives the job this process's exit status.
    if (const int process = tcp::MembershipFile().process(); process >= 0)
      detail::blame_process(process);
  }
  client.reset();  // Its last messages must leave even if nothing catches the exception.
  if (result.error) std::rethrow_exception(result.error);
  if (result.preempted) std::rethrow_exception(result.preempted);
}

/// Threads of one process are lost only together, so their job has one generation.
void run_threads(const Config& job, const ElasticMain& rank_main) {
  Generation only{.members = std::vector<int>(job.world_size.value())};
  std::iota(only.members.begin(), only.members.end(), 0);
  detail::run_resolved(job, [&](ProcessGroup& world) { rank_main(world, only); });
}

}  // namespace

void run_elastic(const Config& config, const ElasticMain& rank_main) {
  if (!rank_main) throw UsageError("run_elastic was given an empty function");
  Config given = config;
  if (!given.elastic) given.elastic.emplace();
  const bool joins = joins_running_job() && given.backend != "sim";
  Config job = detail::resolve(given);
  if (joins && !job.rank) {  // A newcomer needs no launcher.
    given.rank = 0;
    job = detail::resolve(given);
  }
  if (job.backends.contains(job.backend)) {
    throw ConfigError(fmt::format(R"(run_elastic needs the backend "sim", "tcp" or "nccl", not {})",
                                  detail::quote(job.backend)));
  }
  if (!joins) detail::require_size_within_limits(job);

  detail::ProcessIdentity::mark_world_starter();
  if (job.backend == "sim") return detail::run_simulated_job(job, rank_main);
  if (joins || has_rendezvous(job)) return run_process(job, !joins, rank_main);
  run_threads(job, rank_main);
}

}  // namespace rankwise

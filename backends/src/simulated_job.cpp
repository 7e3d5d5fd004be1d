// Implements simulated_job.hpp. Each founder and each possible newcomer has a thread for life.

#include "simulated_job.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <tuple>

#include "elastic_loop.hpp"
#include "rank_main.hpp"
#include "rankwise/detail/elastic_sim.hpp"
#include "rankwise/detail/membership/generation.hpp"
#include "rankwise/detail/threads.hpp"

namespace rankwise::detail {
namespace {

/// Throws what has ended the job, unless it has finished. The members' results may differ, and
/// those of the latest generation count.
void conclude_job(const std::vector<MemberResult>& results) {
  const MemberResult& best = *std::ranges::max_element(results, {}, [](const MemberResult& result) {
    return std::tuple(result.kind == Decision::Kind::Finished && result.generation >= 0,
                      result.generation, result.kind == Decision::Kind::Failed, result.is_own);
  });
  if (!best.error) {
    for (const MemberResult& result : results) {
      if (result.preempted && result.generation == best.generation)
        std::rethrow_exception(result.preempted);
    }
    return;
  }
  // What a lost member throws while it unwinds would never be seen in a real job.
  if (best.is_own && best.kind == Decision::Kind::Dropped)
    throw MembershipChange(fmt::format("member {} was lost, and no other is left", best.id));
  if (best.is_own && results.size() > 1) rethrow_from_thread(best.error, best.id);
  std::rethrow_exception(best.error);
}

}  // namespace

void run_simulated_job(const Config& job, const ElasticMain& rank_main) {
  require_threads(job.world_size.value_or(1));
  std::vector<std::unique_ptr<MembershipClient>> clients = sim::make_members(job);
  std::vector<MemberResult> results(clients.size());
  std::vector<std::exception_ptr> errors(clients.size());  // Those of the simulation itself.
  std::vector<int> numbers(clients.size());
  std::iota(numbers.begin(), numbers.end(), 0);
  run_on_threads(numbers, [&](int i) {
    std::unique_ptr<MembershipClient> client = std::move(clients[i]);
    try {
      results[i] = run_member(*client, rank_main);
    } catch (...) {
      errors[i] = std::current_exception();
    }
    if (results[i].forked) std::ignore = client.release();
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
  conclude_job(results);
}

}  // namespace rankwise::detail

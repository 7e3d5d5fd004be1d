// Implements rank_main.hpp.

#include "rank_main.hpp"

#include <cstdio>

#include "rankwise/detail/cuda.hpp"
#include "rankwise/detail/helpers/preempted.hpp"
#include "rankwise/preemption.hpp"

namespace rankwise::detail {
namespace {

thread_local int quiet_rethrow_scopes = 0;

}  // namespace

void set_thread_device(const Rank& rank) {
  if (const std::optional<Device> gpu = rank.placement().gpu) cuda().set_device(gpu->index);
}

RankResult run_rank_main(Rank& rank, const RankMain& rank_main,
                         const std::function<void()>& on_error) {
  ProcessGroup world = rank.make_world();
  const this_rank::Scope identity(world);
  RankResult result;
  const std::string& preemption = rank.helper_state().preemption;
  const auto fail = [&](const char* reason) {
    if (!preemption.empty()) {
      std::fprintf(stderr, "rankwise: rank %d went on after its preemption, and then failed: %s\n",
                   world.rank(), reason);
      return;
    }
    result.thrown = std::current_exception();
    on_error();
    rank.fail(reason);
  };
  try {
    set_thread_device(rank);
    rank_main(world);
  } catch (const Preempted&) {
    if (rank.ended()) {
      result.preempted = std::current_exception();
    } else {
      fail("another world that it ran was preempted");
    }
  } catch (const std::exception& error) {
    fail(error.what());
  } catch (...) {
    fail("it threw something that is not a std::exception");
  }
  // A function that has caught its Preempted must not make an unfinished job look finished.
  if (!preemption.empty() && !result.preempted) result.preempted = make_preempted(preemption);
  result.cause = rank.close();
  if (result.cause) on_error();
  result.is_own = result.thrown && (rank.caused_failure() || rank.forked());
  return result;
}

void rethrow_from_thread(const std::exception_ptr& thrown, int rank) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error&) {
    throw;
  } catch (...) {
    if (quiet_rethrow_scopes == 0)
      std::fprintf(stderr, "rankwise: rank %d threw the exception that ends this world\n", rank);
    throw;
  }
}

QuietRethrowScope::QuietRethrowScope() { ++quiet_rethrow_scopes; }
QuietRethrowScope::~QuietRethrowScope() { --quiet_rethrow_scopes; }

}  // namespace rankwise::detail

// Implements save_if_preempted(). One allreduce tells all ranks whether any has been asked to end.
// A rank closes before it throws, so that nothing on the unwinding stack can fail the world.

#include "rankwise/preemption.hpp"

#include <fmt/format.h>

#include <csignal>
#include <cstdio>
#include <optional>

#include "helpers/preempted_exit.hpp"
#include "helpers/preemption_signals.hpp"
#include "rankwise/detail/config/launcher_files.hpp"
#include "rankwise/detail/group/attachments.hpp"
#include "rankwise/detail/group/elastic_member.hpp"
#include "rankwise/detail/group/rank.hpp"
#include "rankwise/detail/helpers/helper_call.hpp"
#include "rankwise/detail/helpers/preempted.hpp"
#include "rankwise/scalars.hpp"

namespace rankwise {
namespace {

/// What a rank keeps from its first call until its world ends, or in an elastic job for its life.
struct PreemptionWatch {
  detail::PreemptionSignals signals;
  std::optional<detail::UnsavedRank> unsaved{std::in_place};
  /// The request that the ranks have agreed on, or 0. It outlasts the loss of the rank that made
  /// it.
  std::int64_t request = 0;
};

struct HeldByPreempted {
  detail::PreemptionSignals signals;
  detail::PreemptedExit exit;
};

std::shared_ptr<PreemptionWatch> preemption_watch_of(const ProcessGroup& world) {
  detail::ElasticMember* member = detail::elastic_member_of(world);
  detail::Attachments& owner =
      member != nullptr ? member->attachments : detail::attachments_of(world);
  return owner.get<PreemptionWatch>("preemption");
}

// A request is one number above 0, which holds a rank and a signal. The simulator's fault has none.
std::int64_t own_request(const detail::Rank& rank, const PreemptionWatch& watch) {
  if (watch.request != 0) return watch.request;
  const int signal = watch.signals.pending();
  if (signal == 0 && !rank.has_preempt_fault()) return 0;
  return (std::int64_t{rank.identity().rank} + 1) * NSIG + signal;
}

std::string describe_request(std::int64_t request) {
  const std::int64_t signal = request % NSIG;
  const std::string cause = signal == 0         ? "a simulated fault"
                            : signal == SIGTERM ? "SIGTERM"
                            : signal == SIGUSR1 ? "SIGUSR1"
                            : signal == SIGUSR2 ? "SIGUSR2"
                                                : fmt::format("signal {}", signal);
  return fmt::format("rank {} was preempted by {}", request / NSIG - 1, cause);
}

}  // namespace

void save_if_preempted(const ProcessGroup& world, const std::function<void()>& save,
                       CallSite site) {
  const detail::HelperCall call("save_if_preempted", world, std::move(site));
  detail::Rank& rank = detail::Rank::of(world);
  rank.require_running();
  call.require_whole_world();
  if (!save) call.refuse("it was given an empty function");
  const std::shared_ptr<PreemptionWatch> watch = preemption_watch_of(world);
  watch->request = max_across(call.group, own_request(rank, *watch), call.name, call.site);
  if (watch->request == 0) return;

  std::string message = describe_request(watch->request);
  if (world.rank() == 0)
    std::fprintf(stderr, "rankwise: %s, so the job saves and ends\n", message.c_str());
  save();
  const bool elastic = detail::elastic_member_of(world) != nullptr;
  const std::exception_ptr cause = rank.close();
  watch->unsaved.reset();
  detail::PreemptionSignals::mark_answered();
  // After a loss, the members of an elastic job must first agree whether the world had ended.
  if (cause && !elastic) std::rethrow_exception(cause);
  if (!cause && !rank.simulated())
    detail::append_to_launcher_file(detail::kSavedVariable, "saved\n");
  rank.helper_state().preemption = message;
  throw Preempted(std::move(message), std::make_shared<HeldByPreempted>());
}

std::exception_ptr detail::make_preempted(std::string message) {
  return std::make_exception_ptr(
      Preempted(std::move(message), std::make_shared<HeldByPreempted>()));
}

void watch_for_preemption(std::initializer_list<int> more_signals) {
  const detail::PreemptionSignals named(more_signals);
  detail::PreemptionSignals::keep_handlers();
}

}  // namespace rankwise

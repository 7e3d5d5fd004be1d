// Builds the GPipe, 1F1B, interleaved and forward-only schedules.

#include "rankwise/train/schedule.hpp"

#include <fmt/format.h>

#include <cstdint>

#include "rankwise/detail/one_f_one_b_order.hpp"
#include "rankwise/errors.hpp"

namespace rankwise::train {
namespace {

void require_schedule_sizes(int stages, int micro_batches, int chunks) {
  constexpr std::int64_t kMaxPasses = std::int64_t{1} << 24;
  if (stages > 0 && micro_batches > 0 && chunks > 0 &&
      std::int64_t{stages} * micro_batches <= kMaxPasses / chunks) {
    return;
  }
  throw UsageError(fmt::format(
      "a schedule cannot have {} stages{} and {} micro-batches: each number is above 0, and their "
      "product is at most {}",
      stages, chunks == 1 ? "" : fmt::format(" of {} chunks", chunks), micro_batches, kMaxPasses));
}

}  // namespace

Schedule gpipe(int stages, int micro_batches) {
  Schedule schedule = forward_only(stages, micro_batches);
  for (std::vector<Action>& actions : schedule) {
    for (int m = 0; m < micro_batches; ++m) actions.push_back({Action::Pass::Backward, m});
  }
  return schedule;
}

Schedule one_f_one_b(int stages, int micro_batches) {
  return interleaved_one_f_one_b(stages, micro_batches, 1);
}

Schedule interleaved_one_f_one_b(int stages, int micro_batches, int chunks) {
  require_schedule_sizes(stages, micro_batches, chunks);
  const detail::OneFOneBOrder order(stages, chunks, micro_batches);
  Schedule schedule(stages);
  for (int stage = 0; stage < stages; ++stage) {
    for (int slot = 0; slot < order.size(); ++slot) {
      if (const auto pass = order.at(stage, slot)) {
        schedule[stage].push_back({pass->backward ? Action::Pass::Backward : Action::Pass::Forward,
                                   pass->micro_batch, pass->chunk / stages});
      }
    }
  }
  return schedule;
}

Schedule forward_only(int stages, int micro_batches, int chunks) {
  Schedule schedule = interleaved_one_f_one_b(stages, micro_batches, chunks);
  for (std::vector<Action>& actions : schedule)
    std::erase_if(actions, [](const Action& one) { return one.pass == Action::Pass::Backward; });
  return schedule;
}

}  // namespace rankwise::train

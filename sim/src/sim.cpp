#include "rankwise/sim.hpp"

#include <set>

#include "world.hpp"

namespace rankwise::sim {
namespace {

class SimulatedRank final : public CommunicationPrimitive {
 public:
  SimulatedRank(std::shared_ptr<World> world, int rank)
      : world_(std::move(world)), rank_(rank), seat_(world_->seat(rank)) {}

  void submit(std::shared_ptr<Request> request) override {
    if (detail::involves_others(*request)) note_activity();
    world_->submit(rank_, std::move(request));
  }

  void abort(std::exception_ptr cause) override {
    seat_.cause = std::move(cause);
    world_->park(rank_, Pause::Abort);
  }

  std::exception_ptr failure() const override { return world_->failure(); }

  void close() override { world_->park(rank_, Pause::Finish); }

  void wait(const Request& request, Time deadline) override {
    if (detail::involves_others(request)) note_activity();
    polled_.erase(&request);
    park(Pause::Wait, request, deadline);
  }

  // A test costs no time. But a rank that asks about the same request again, having done nothing in
  // between, is in a polling loop, which would never end unless the clock moved.
  void poll(const Request& request, Time deadline) override {
    const bool repeated = polled_.contains(&request);
    if (repeated) polled_.clear();
    polled_.insert(&request);
    park(repeated ? Pause::Idle : Pause::Test, request, deadline);
  }

  Time now() const override { return seat_.clock; }

  void elapse(Time duration) override {
    if (duration > kEndOfTime - seat_.clock) {
      throw UsageError("elapse: the virtual clock ends at 100 years");
    }
    if (duration > Time::zero()) note_activity();
    seat_.clock += duration;
  }

 private:
  void park(Pause why, const Request& request, Time deadline) {
    if (request.finished()) return;
    seat_.awaited = &request;
    seat_.deadline = std::max(deadline, seat_.clock);
    world_->park(rank_, why);
  }

  void note_activity() {
    polled_.clear();
    seat_.vain_polls = 0;
  }

  std::shared_ptr<World> world_;
  int rank_;
  Seat& seat_;
  std::set<const Request*> polled_;
};

}  // namespace

Primitives connect(const Config& config) {
  const int size = config.world_size.value_or(1);
  const auto world = std::make_shared<World>(size, config.sim.cluster);
  Primitives ranks;
  for (int rank = 0; rank < size; ++rank) {
    ranks.push_back(std::make_unique<SimulatedRank>(world, rank));
  }
  return ranks;
}

}  // namespace rankwise::sim

// Implements elastic_sim.hpp. It connects the members' threads with the simulated membership
// protocol, and makes the world of each generation.
//
// A thread leaves a request and blocks. The last thread to block hands all requests to the
// protocol, in the order of the processes, and runs it until some threads can go on. So no result
// depends on the timing of the threads.

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <numeric>

#include "assembly.hpp"
#include "elastic/membership_network.hpp"
#include "rankwise/detail/elastic_sim.hpp"
#include "rankwise/detail/group/rank.hpp"

namespace rankwise::sim {
namespace {

using CrashRecords = std::vector<CrashRecord>;

thread_local const std::shared_ptr<CrashRecords>* crashes_in_callback = nullptr;

class ElasticJob {
 public:
  explicit ElasticJob(const Config& job)
      : job_(job),
        gpu_options_(std::make_shared<const GpuOptions>(gpu_options_of(job))),
        network_(job),
        threads_(network_.process_count()),
        running_(network_.process_count()) {}

  int process_count() const { return network_.process_count(); }

  detail::Decision decide(int process, const detail::Report& report) {
    std::unique_lock lock(mutex_);
    Thread& thread = threads_[process];
    if (report.kind != detail::Report::Kind::Start) thread.report = report;
    block(thread, State::Deciding, lock);
    return thread.decision;
  }

  std::shared_ptr<detail::Rank> connect(int process) {
    std::unique_lock lock(mutex_);
    Thread& thread = threads_[process];
    block(thread, State::Connecting, lock);
    if (thread.start_error) std::rethrow_exception(std::exchange(thread.start_error, nullptr));
    return std::move(thread.rank);
  }

  bool has_newcomers(int process, Time now) {
    const std::scoped_lock lock(mutex_);
    try {
      return network_.has_newcomers(process, now);
    } catch (...) {
      error_ = std::current_exception();
      throw;
    }
  }

  void exit(int process) {
    const std::scoped_lock lock(mutex_);
    if (threads_[process].state != State::Running) return;
    threads_[process].state = State::Exiting;
    if (--running_ == 0) advance();
  }

 private:
  enum class State { Running, Deciding, Connecting, Exiting, Done };
  struct Thread {
    State state = State::Running;
    std::condition_variable woken;
    std::optional<detail::Report> report;  // It is empty once the protocol has it.
    Time clock{};                          // When it left its latest world.
    detail::Decision decision;
    std::shared_ptr<detail::Rank> rank;
    std::exception_ptr start_error;
    std::shared_ptr<VirtualGpu> gpu;

    bool waits() const { return state == State::Deciding || state == State::Connecting; }
  };

  void block(Thread& thread, State state, std::unique_lock<std::mutex>& lock) {
    if (thread.state == State::Running) {
      thread.state = state;
      if (--running_ == 0) advance();
      thread.woken.wait(lock, [&] { return !thread.waits(); });
    }
    if (error_) std::rethrow_exception(error_);
  }

  void wake(Thread& thread, State state) {
    thread.state = state;
    if (state == State::Running) ++running_;
    thread.woken.notify_one();
  }

  void advance() {
    try {
      if (error_) std::rethrow_exception(error_);
      if (world_) end_world();
      pass_requests();
      for (answer(); running_ == 0 && std::ranges::any_of(threads_, &Thread::waits); answer())
        network_.run();
    } catch (...) {
      error_ = std::current_exception();
      for (Thread& thread : threads_) wake(thread, State::Done);
    }
  }

  void pass_requests() {
    for (int process = 0; process < process_count(); ++process) {
      Thread& thread = threads_[process];
      if (thread.report) network_.report(process, std::move(*thread.report), thread.clock);
      thread.report.reset();
      if (thread.state != State::Exiting) continue;
      network_.exit(process);
      thread.state = State::Done;
    }
  }

  /// Wakes the threads whose requests have an answer.
  void answer() {
    for (const int id : network_.take_crashes()) {
      const detail::CallbackScope scope("on_crash");
      record_crash(id, network_.faults());
    }
    for (int process = 0; process < process_count(); ++process) {
      Thread& thread = threads_[process];
      if (thread.state == State::Deciding && network_.decision(process)) {
        thread.decision = network_.decision(process).value();
        wake(thread,
             thread.decision.kind == detail::Decision::Kind::Next ? State::Running : State::Done);
      } else if (thread.state == State::Connecting && network_.start_error(process)) {
        thread.start_error = network_.start_error(process);
        wake(thread, State::Running);
      }
    }
    if (running_ > 0) return;
    if (const std::optional<detail::View> view = network_.start_world()) start_world(*view);
  }

  void start_world(const detail::View& view) {
    Config config = detail::config_of_generation(job_, view);
    config.sim.on_crash = [this](int id) { record_crash(id, world_->faults()); };
    WorldStart start{network_.now(), {}, network_.faults()};
    for (const detail::Peer& member : view.members) start.ids.push_back(member.id);
    members_ = view.members;
    world_ = std::make_shared<World>(config, std::move(start));
    const std::shared_ptr<detail::TraceSinks> sinks = detail::open_trace_sinks(config);
    const auto ranks = std::make_shared<std::vector<int>>(members_.size());
    std::iota(ranks->begin(), ranks->end(), 0);
    for (const int rank : *ranks) {
      Thread& thread = thread_of(rank);
      const int id = members_[rank].id;
      if (!thread.gpu) thread.gpu = std::make_shared<VirtualGpu>(id, gpu_options_);
      config.generation.value().local_rank = id;
      thread.rank = std::make_shared<detail::Rank>(assemble_rank(world_, config, rank, thread.gpu),
                                                   config, rank, ranks, sinks);
    }
    for (const int rank : *ranks) wake(thread_of(rank), State::Running);
  }

  // A world that ends well does so for all ranks at once, when the last has finished.
  void end_world() {
    const std::shared_ptr<World> world = std::move(world_);
    failures_.push_back(world->failure());
    Time end = world->now();
    for (int rank = 0; !world->failure() && rank < std::ssize(members_); ++rank)
      end = std::max(end, world->rank_state(rank).clock);
    network_.end_world(end, world->faults());
    for (int rank = 0; rank < std::ssize(members_); ++rank) {
      Thread& thread = thread_of(rank);
      thread.clock = std::max(end, world->rank_state(rank).clock);
      const auto crash = std::ranges::find(*crashes_, members_[rank].id, &CrashRecord::id);
      if (crash != crashes_->end() && thread.report) crash->commits = thread.report->commits;
    }
  }

  Thread& thread_of(int rank) { return threads_[MembershipNetwork::process_of(members_[rank])]; }

  /// The scheduler of a running world calls it too. All other threads are parked or blocked then.
  void record_crash(int id, FaultTable& faults) {
    if (!job_.sim.on_crash) return;
    CrashRecord& record = crashes_->emplace_back(CrashRecord{.id = id});
    for (int other = 0; other < process_count(); ++other)
      record.progress.push_back({faults.of(other).calls(), faults.of(other).messages()});
    crashes_in_callback = &crashes_;
    try {
      job_.sim.on_crash(id);
    } catch (...) {
      crashes_in_callback = nullptr;
      throw;
    }
    crashes_in_callback = nullptr;
  }

  Config job_;
  std::shared_ptr<const GpuOptions> gpu_options_;
  std::shared_ptr<CrashRecords> crashes_ = std::make_shared<CrashRecords>();

  std::mutex mutex_;
  MembershipNetwork network_;
  std::deque<Thread> threads_;  // By process.
  int running_;                 // How many threads may still make a request, and are not blocked.
  std::shared_ptr<World> world_;
  std::vector<detail::Peer> members_;  // Of that world, by rank.
  std::exception_ptr error_;
  // ThreadSanitizer cannot see the reference count of an exception, so one that several threads
  // have read lives until all have ended.
  std::vector<std::exception_ptr> failures_;
};

class SimulatedMember final : public detail::MembershipClient {
 public:
  SimulatedMember(std::shared_ptr<ElasticJob> job, int process)
      : job_(std::move(job)), process_(process) {}
  ~SimulatedMember() override { job_->exit(process_); }

  detail::Decision decide(const detail::Report& report) override {
    return job_->decide(process_, report);
  }
  std::shared_ptr<detail::Rank> connect() override { return job_->connect(process_); }
  bool has_newcomers(Time now) override { return job_->has_newcomers(process_, now); }

 private:
  std::shared_ptr<ElasticJob> job_;
  int process_;
};

}  // namespace

void require_all_played(const Config& job) {
  if (job.sim.play.empty()) return;
  throw ConfigError(
      "run_elastic cannot use \"sim.play\", because every member takes part in choosing the next "
      "generation; remove it, or use run()");
}

std::vector<std::unique_ptr<detail::MembershipClient>> make_members(const Config& job) {
  require_all_played(job);
  const auto shared = std::make_shared<ElasticJob>(job);
  std::vector<std::unique_ptr<detail::MembershipClient>> members;
  members.reserve(shared->process_count());
  for (int process = 0; process < shared->process_count(); ++process)
    members.push_back(std::make_unique<SimulatedMember>(shared, process));
  return members;
}

std::shared_ptr<const std::vector<CrashRecord>> crashes_of_this_job() {
  return crashes_in_callback != nullptr ? *crashes_in_callback : nullptr;
}

}  // namespace rankwise::sim

// Declares Rank, through which every call of one rank reaches its backend. The code in backends/
// creates and closes it, and its groups, its handles and the Python binding share it. Only one
// thread at a time may use it, which its RankLock enforces.

#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <memory_resource>
#include <optional>
#include <string_view>
#include <vector>

#include "rankwise/config.hpp"
#include "rankwise/detail/config/launcher.hpp"
#include "rankwise/detail/group/attachments.hpp"
#include "rankwise/detail/group/process_identity.hpp"
#include "rankwise/detail/group/rank_lock.hpp"
#include "rankwise/detail/group/window_registry.hpp"
#include "rankwise/detail/internal_streams.hpp"
#include "rankwise/detail/operation/gpu_backend.hpp"
#include "rankwise/detail/operation/simulator.hpp"
#include "rankwise/detail/trace/tracer.hpp"
#include "rankwise/detail/util/free_list.hpp"
#include "rankwise/primitive.hpp"
#include "rankwise/process_group.hpp"
#include "rankwise/random.hpp"

namespace rankwise::detail {

class CallObserver;
class ElasticMember;
class GraphLaunchCheck;

/// The state behind a CommHandle.
struct Pending {
  std::uint64_t id = 0;
  /// It is null once the wait has returned.
  std::shared_ptr<Request> request;
  /// The deadline for test(). It starts anew whenever another call of the rank has finished since
  /// the last test().
  std::optional<std::chrono::nanoseconds> deadline;
  /// How many of the rank's calls had finished when the deadline was set.
  std::uint64_t finished_calls = 0;
  /// How long the process had been suspended when the deadline was last set or moved.
  std::chrono::nanoseconds time_suspended{};
  std::exception_ptr error;
  /// On the simulator, a stream's or an event's wait takes the request and leaves this event, which
  /// fires when the call ends. It is empty again once the host has waited.
  std::optional<Event> end;
  /// For a call in the graph of a virtual GPU, its handle in the latest launch.
  std::shared_ptr<CommHandle> launched;

  /// The kind and the line of the call, or of a batch's first call, and whether it was captured
  /// into a CUDA graph. They never change.
  CallKind kind = CallKind::Barrier;
  bool captured = false;
  CallSite site;
  /// It is set once the host has waited. The fields above then need no lock, as nothing writes
  /// them.
  std::atomic<bool> waited = false;
};

/// The state that a rank keeps for the helpers: its random streams, and the config's mesh.
struct HelperState {
  /// The parent of the streams of keyed_random(). It is the same on all ranks.
  Random common;
  /// The rank's own stream, as it was at the start.
  Random initial_random;
  std::vector<Mesh::Axis> mesh;
  /// Whether Config::Sim::play leaves out some of the world's ranks.
  bool has_absent_ranks = false;
  /// The stream that rank_random() returns.
  Random random = initial_random;
  /// The number of SameSeed objects that are alive.
  int seed_scopes = 0;
  /// What the layers above core keep for as long as the world lives.
  Attachments attachments;
  /// The training library's observers of this rank's calls. See call_observer.hpp.
  std::vector<std::weak_ptr<CallObserver>> call_observers;
  /// The rank's end calls each of these once, before it waits for the other ranks. Each finishes
  /// work that goes on in the background, makes no call, and returns the errors that the program
  /// has not been told of. The first error ends the world, and the others are printed.
  std::vector<std::function<std::vector<std::exception_ptr>()>> finishers;
  /// It is null outside run_elastic(), and once the rank's function has returned.
  ElasticMember* elastic_member = nullptr;
  /// The message of the Preempted that save_if_preempted() has thrown, if it has.
  std::string preemption;
};

/// One rank of a world. It owns the backend, and enforces the rules that are the same on all
/// backends: calls time out, every call of a failed world reports the first cause, and nothing is
/// used after the world has ended.
class Rank : public std::enable_shared_from_this<Rank> {
 public:
  /// `world_ranks` holds 0, 1, 2 and so on. All ranks of a process share that one list.
  Rank(std::unique_ptr<CommunicationPrimitive> primitive, const Config& config, int rank,
       std::shared_ptr<const std::vector<int>> world_ranks,
       const std::shared_ptr<TraceSinks>& sinks);

  /// Returns the rank that owns the group.
  static Rank& of(const ProcessGroup& group);
  /// Returns the handle's request, or null once it has been waited for. No other thread may be in a
  /// call of the rank.
  static std::shared_ptr<const Request> request_of(const CommHandle& handle) {
    return handle.pending_ ? handle.pending_->request : nullptr;
  }

  /// These three implement the functions of the same names in gpu_calls.hpp.
  BoundGpu bind_gpu(const Device& gpu);
  void wait_for_queued_calls();
  static void launch_now(const CommHandle& handle);

  /// These three serve GraphLaunchCheck, which holds the lock. The second throws if the world has
  /// failed or ended, or if nothing has waited for a captured call.
  std::weak_ptr<GraphLaunchCheck>& latest_graph_check() { return latest_graph_check_; }
  void prepare_graph_launch();
  /// Counts as the wait for a host_only call, as a stream's wait does, but does not block.
  void wait_in_background(const CommHandle& handle);

  /// Returns the group of all ranks. Call it only once.
  ProcessGroup make_world();
  /// Creates a group without a collective, for a framework whose ranks have already agreed on it.
  /// All members must give the same `key`, a hash that no other group of theirs has. `members` are
  /// world ranks.
  ProcessGroup make_group(std::uint64_t key, std::string name, std::vector<int> members);

  /// Hold this lock from before empty_request() until call(), start() or call_without_backend() has
  /// returned.
  RankLock& lock() { return lock_; }

  /// The time limit of each wait from now on, in place of Config::timeout. It may be shorter or
  /// longer. A framework whose groups and waits have limits of their own sets it before each call.
  void set_timeout(std::chrono::nanoseconds timeout);
  std::chrono::nanoseconds timeout() const { return timeout_; }

  /// Returns a request without operations, for the caller to fill and pass to one of the next three
  /// functions. It is a former call's if one is free.
  std::shared_ptr<Request> empty_request();
  /// Submits the request and waits for it. Throws if it fails.
  void call(std::shared_ptr<Request>&& request);
  /// Submits the request without waiting.
  CommHandle start(std::shared_ptr<Request>&& request);

  /// Adds a call to the capture of `stream`, which is on a virtual GPU. Each launch of the graph
  /// makes the call anew, by `start_call`.
  CommHandle capture(const Stream& stream, const Operation& first,
                     std::function<CommHandle()> start_call);

  /// One attempt at a call. It returns true once the call is done.
  using Step = std::function<bool(const Operation&)>;
  /// Carries out one call by running `step` until it returns true. The call is traced, times out
  /// and ends the world on failure, like any other.
  void call_without_backend(std::shared_ptr<Request>&& request, const Step& step);
  WindowRegistry& windows() { return windows_; }
  /// Runs WindowRegistry::release_dropped(). Every call that is not host_only does so too.
  void release_dropped_windows();

  /// These five leave the call's error in `pending`, and do not throw it. The caller must hold
  /// the lock.
  void wait(Pending& pending);
  /// This is the host's wait for a call that has Pending::end.
  void wait_for_end(Pending& pending, const CallSite& site) const;
  void wait(Pending& pending, const Stream& stream, const CallSite& site);
  void record(Pending& pending, const Event& event, const CallSite& site);
  void poll(Pending& pending);
  /// Handles the destruction of a call's handle. It waits for the call, unless a stream already
  /// does. If an exception is `unwinding` the stack, it ends the world first.
  void drop(Pending& pending, bool unwinding);

  /// This stream runs no work of its own. It waits for the event of ProcessGroup::after(), and the
  /// call then follows it.
  Stream& entry_stream(const Device& device) { return entry_streams_.on(device); }

  /// These two implement the functions of ProcessGroup. They also work in the update of a commit()
  /// that has closed the rank, where the clock stands still.
  std::chrono::nanoseconds now() const;
  void elapse(std::chrono::nanoseconds duration);
  /// On the simulator, returns once the other ranks' clocks have reached this rank's. It does not
  /// count as a call.
  void let_others_run();
  /// Returns whether events are traced. It is false once the world has ended.
  bool traced() const { return tracer_ != nullptr; }
  /// These three add a Span and a gradient sync to the trace, if there is one.
  void begin_span(SpanName name);
  void end_span(const SpanName& name, std::chrono::nanoseconds start);
  void end_sync(TraceEvent event);

  /// Reports that an exception has ended this rank's program. It ends the world with a PeerError
  /// that blames this rank.
  void fail(std::string_view reason);
  /// Waits for this rank's calls and then for the other ranks, and frees the backend. Returns the
  /// world's first cause, if it failed.
  std::exception_ptr close();
  /// Does the same within exit(), but frees nothing. It does nothing if the rank is within a call.
  /// If the rank has yet to wait for a call, it only returns an error that says so.
  std::exception_ptr close_at_exit();
  /// Calls those of HelperState::finishers that have not run yet, and returns their errors.
  std::vector<std::exception_ptr> run_finishers();

  /// After close(), returns whether the world's first cause is this rank's own failure, such as the
  /// one given to fail().
  bool caused_failure() const;

  /// Returns the backend. Throws a UsageError once the world has ended, and in a forked child.
  CommunicationPrimitive& primitive() const {
    if (!primitive_ || forked()) throw_unusable();
    return *primitive_;
  }
  /// Throws a UsageError once the world has ended, and the first cause once it has failed.
  void require_running() const;
  bool ended() const { return !primitive_ || forked(); }
  bool running() const { return primitive_ && !forked() && !primitive_->failure(); }
  /// Returns whether this is a child that fork() made of the rank's process. The backend's threads
  /// do not exist there, so the child makes no calls, and its end does not affect the world.
  bool forked() const { return process_fork_depth != fork_depth_; }
  /// Returns why this rank's calls cannot take tensors on `device`, or an empty string if they can.
  std::string why_unusable(const Device& device) const;

  /// Keeps a group under its name until the world ends, for find_group(). An empty name and "world"
  /// are ignored.
  void register_group(std::string name, const ProcessGroup& group);
  std::optional<ProcessGroup> registered_group(std::string_view name) const;

  HelperState& helper_state() { return helper_state_; }
  Identity identity() const {
    return {rank_, static_cast<int>(world_ranks_->size()), placement_.local_rank};
  }
  /// Returns whether this is the only rank of its process, and not one thread among several.
  bool is_process() const { return process_identity_.has_value(); }
  /// Returns whether the backend is TCP or NCCL. Such a rank may wait in real time for another
  /// rank's GPU.
  bool has_real_backend() const { return has_real_backend_; }
  bool simulated() const { return simulated_; }
  /// Returns whether the simulator has injected a preemption into this rank by now.
  bool has_preempt_fault() const { return simulator_ != nullptr && simulator_->preempted(); }
  /// Returns Simulator::gpu(), or the host if the rank is not simulated. Any thread may call it.
  const Device& virtual_gpu() const { return virtual_gpu_; }
  bool checks_finite() const { return check_finite_; }
  /// It is null unless the rank is simulated.
  std::shared_ptr<const MemoryInFlight> memory_in_flight() const;
  /// It is null unless the rank is simulated and its world still exists. Any thread may call it.
  std::shared_ptr<TrainingChecks> training_checks() const { return training_checks_.lock(); }
  /// Returns the tensors that are written by calls for which nothing has waited yet. No other
  /// thread may be in a call of the rank.
  std::vector<Tensor> outputs_in_flight() const;
  const Placement& placement() const { return placement_; }
  std::uint64_t unused_group_id() const { return unused_group_id_; }
  void mark_group_id_used(std::uint64_t id) { unused_group_id_ = id + 1; }

 private:
  /// Starts to count forks, if it has not yet, and returns `process_fork_depth`.
  static int fork_depth();
  [[noreturn]] void throw_unusable() const;
  /// Returns whether the update of a commit() is running.
  bool updating() const;
  /// Starts or moves the deadline for test(), and returns it.
  std::chrono::nanoseconds poll_deadline(Pending& pending) const;
  /// Makes the stream wait for the call, or the host if the backend cannot do that.
  void hand_over(Pending& pending, const Stream& stream, const CallSite& site);
  /// Sets Pending::end and retires the request, if the simulator can give an event for it.
  void take_end_event(Pending& pending, const CallSite& site);
  /// Does what record() does for a host event that can carry a simulated call's time.
  void record_on_host(Pending& pending, const Event& event, const CallSite& site);
  /// Passes what the virtual GPU has done so far to the tracer, if there are both.
  void trace_gpu_events();
  /// Frees the finished calls that a stream has waited for in place of the host.
  void release_handed_over();
  /// Repeats `attempt` until it returns true. Returns false at the timeout, and throws if the world
  /// fails first.
  bool retry_until_timeout(const std::function<bool()>& attempt) const;
  /// Repeats `step` for the request's call, and returns the call's error or null.
  std::exception_ptr run_step(const Request& request, const Step& step) const;
  /// Drops all windows, and waits until the GPU's work on them has finished.
  void leave_windows();
  /// Ends the world if the config's on_event callback has thrown.
  void check_tracer_error();
  /// Sets either the request or the error of `pending`.
  void submit(Pending& pending, std::shared_ptr<Request>&& request, bool blocking);
  /// Submits a request that is traced, or whose tensors need checking. Returns the world's failure
  /// if they fail the checks.
  std::exception_ptr check_and_submit(const std::shared_ptr<Request>& request);
  /// Ends the world for a request that CUDA or NCCL has refused, and returns its failure.
  std::exception_ptr fail_in_device(const Request& request, const BackendError& error);
  /// Returns the RaceError or the NumericError that keeps the calls from being made, or null.
  std::exception_ptr check_tensors(const std::vector<Operation>& calls) const;
  /// Runs the finishers, and then closes the backend and the trace, and sets `failure_`.
  void close_backend();
  /// Ends the world with a PeerError that blames this rank, unless it has ended or failed already.
  void abort_world(std::string_view reason);
  /// Forgets the handle's call, which has been waited for, and keeps its state for reuse.
  void retire_handle(Pending& pending);
  /// Records the end of a wait in the trace.
  void trace_wait(const Pending& pending, std::chrono::nanoseconds start);
  /// Waits for the call until `deadline`. The trace shows the rank as blocked since `start`.
  void wait_until(Pending& pending, std::chrono::nanoseconds start,
                  std::chrono::nanoseconds deadline);

  /// It is larger in a forked child than in its parent. getpid() would be a system call.
  static inline int process_fork_depth = 0;

  std::unique_ptr<CommunicationPrimitive> primitive_;
  /// The backend after close_at_exit(). Its destructor might use CUDA, which may have shut down.
  std::unique_ptr<CommunicationPrimitive> closed_primitive_;
  /// It is null if nothing receives trace events.
  std::unique_ptr<Tracer> tracer_;
  int rank_;
  RankLock lock_{rank_};
  int fork_depth_ = fork_depth();
  std::shared_ptr<const std::vector<int>> world_ranks_;
  std::chrono::nanoseconds timeout_;
  bool check_finite_;
  bool has_real_backend_;
  bool simulated_;
  /// It is `primitive_` on the simulator, and null elsewhere.
  Simulator* simulator_;
  Device virtual_gpu_;
  std::shared_ptr<MemoryInFlight> memory_in_flight_;
  std::weak_ptr<TrainingChecks> training_checks_;
  Placement placement_;
  std::optional<ProcessIdentity> process_identity_;
  HelperState helper_state_;
  /// These groups keep this Rank alive, so close() clears them.
  std::map<std::string, ProcessGroup, std::less<>> registered_groups_;
  WindowRegistry windows_;
  InternalStreams entry_streams_;
  /// An exit stream waits for a call, and record() then records its event there. That of captured
  /// calls becomes a part of their capture.
  InternalStreams exit_streams_;
  InternalStreams captured_exit_streams_;
  std::weak_ptr<GraphLaunchCheck> latest_graph_check_;
  std::uint64_t unused_group_id_ = 1;
  std::uint64_t handles_ = 0;
  FreeList<Request> free_requests_;
  FreeList<Pending> free_pendings_;
  std::pmr::unsynchronized_pool_resource nodes_;
  /// The non-blocking calls that nothing has waited for yet, by the id of their handle.
  std::pmr::map<std::uint64_t, std::shared_ptr<Pending>> unwaited_{&nodes_};
  /// The calls that only a stream has waited for, by the id of their handle.
  std::pmr::map<std::uint64_t, std::shared_ptr<Pending>> handed_over_{&nodes_};
  std::uint64_t finished_calls_ = 0;
  bool aborted_world_ = false;
  std::chrono::nanoseconds closed_at_{};
  /// The world's first cause, which close() saves before it destroys the backend.
  std::exception_ptr failure_;
};

}  // namespace rankwise::detail

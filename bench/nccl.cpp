// Measures Rankwise, with its checks on, beside bare NCCL in the same processes:
//
//   rankwise run -n RANKS -- bench_nccl [--brief] PART...
//
//   no-gpu      as `host`, with tables of CUDA and NCCL calls that do nothing; it runs alone
//   host        the host's time to queue a call
//   stream      the time of a stream of 1 MiB allreduces
//   transfers   the time and the memory of a rank's first transfers with all its peers
//   overlap     the time of an allgather and an allreduce on two groups, together and in turn
//
// The two alternate. Each time is the median over the runs of the slowest rank's time. With
// --brief, the runs are so few and so short that they only show that the program works.

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <ctime>
#include <map>
#include <rankwise/rankwise.hpp>

#include "median.hpp"
#include "nccl_bare.hpp"
#include "nccl_no_op.hpp"

namespace {

using namespace rankwise;
using namespace rankwise::bench;
using Work = std::function<void()>;

constexpr int kBuffers = 8;
constexpr std::int64_t kMebibyte = 1 << 18;  // In floats.

/// The microseconds of one piece of work.
struct Times {
  double host;       ///< Until the caller's thread has queued it.
  double caller;     ///< The processor time of the caller's thread until then.
  double total;      ///< Until the stream has run it.
  double processor;  ///< Of all the process's threads, until all ranks have finished.
};

std::chrono::nanoseconds thread_time() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

class Bench {
 public:
  Bench(ProcessGroup world, bool brief, bool no_gpu)
      : world_(std::move(world)), brief_(brief), no_gpu_(no_gpu) {}

  void host() {
    for (const std::int64_t elements : {std::int64_t{2}, large_}) {
      const Tensor data = buffers(1, elements)[0];
      const Command sum = command(Command::Kind::AllReduce, data, data);
      compare_host(
          fmt::format("allreduce of {} bytes and its wait", data.bytes()), 1,
          [&] { bare_.launch(stream_, sum); }, [&] { world_.iallreduce(data).wait(stream_); });
    }
    const std::vector<Tensor> data = buffers(kBuffers, 2);
    if (!no_gpu_) events_alone(data[0]);
    compare_host(
        "8 allreduces and then their waits", kBuffers, [&] { bare_sums(data); },
        [&] {
          std::array<CommHandle, kBuffers> handles;
          for (int i = 0; i < kBuffers; ++i) handles[i] = world_.iallreduce(data[i]);
          for (CommHandle& handle : handles) handle.wait(stream_);
        });
    const int next = (world_.rank() + 1) % world_.size();
    const int previous = (world_.rank() + world_.size() - 1) % world_.size();
    const std::array ring{command(Command::Kind::Send, data[0], data[0], next),
                          command(Command::Kind::Recv, data[1], data[1], previous)};
    compare_host(
        "a Batch round a ring and its wait", 1, [&] { bare_.launch(stream_, ring); },
        [&] { Batch(world_).send(data[0], next).recv(data[1], previous).submit().wait(stream_); });
  }

  void stream() {
    const int rounds = brief_ ? 1 : 50;
    const std::vector<Tensor> data = buffers(kBuffers, large_);
    const Work bare = repeated(rounds, [&] { bare_sums(data); });
    const Work in_flight = [&] {
      std::array<CommHandle, kBuffers> handles;
      for (int i = 0; i < rounds * kBuffers; ++i) {
        handles[i % kBuffers].wait(stream_);
        handles[i % kBuffers] = world_.iallreduce(data[i % kBuffers]);
      }
      for (CommHandle& handle : handles) handle.wait(stream_);
    };
    const Work in_turn = repeated(rounds, [&] {
      for (const Tensor& buffer : data) world_.iallreduce(buffer).wait(stream_);
    });
    const std::vector<Times> times = alternate({bare, in_flight, in_turn});
    const auto added = [&](int i) { return 100 * (times[i].total / times[0].total - 1); };
    print(
        "allreduces of {} bytes in a stream: bare NCCL {:.1f} us a call; Rankwise {:+.2f}% with 8 "
        "in flight, {:+.2f}% with 1; the goal is under 1%",
        data[0].bytes(), times[0].total / (rounds * kBuffers), added(1), added(2));
  }

  void transfers() {
    const std::vector<Tensor> data = buffers(world_.size() + 1, 2);
    const Tensor& sent = data.back();
    const auto for_peers = [&](const std::function<void(int)>& action) {
      for (int peer = 0; peer < world_.size(); ++peer) {
        if (peer != world_.rank()) action(peer);
      }
    };
    // Both sides already have a communicator of the world.
    world_.allreduce(sent);
    first_use("bare NCCL", [&] {
      std::vector<Command> group;
      for_peers([&](int peer) {
        group.push_back(command(Command::Kind::Send, sent, sent, peer));
        group.push_back(command(Command::Kind::Recv, data[peer], data[peer], peer));
      });
      bare_.launch(stream_, group);
    });
    first_use("a Batch", [&] {
      Batch batch(world_);
      for_peers([&](int peer) { batch.send(sent, peer).recv(data[peer], peer); });
      batch.submit().wait(stream_);
    });
    first_use("isend and irecv", [&] {
      std::vector<CommHandle> handles;
      for_peers([&](int peer) {
        handles.push_back(world_.isend(sent, peer));
        handles.push_back(world_.irecv(data[peer], peer));
      });
      for (CommHandle& handle : handles) handle.wait(stream_);
    });
  }

  // The groups are the axes of a mesh where the ranks fill one, and else copies of the world.
  void overlap() {
    const bool mesh = world_.size() >= 4 && world_.size() % 2 == 0;
    const ProcessGroup row = world_.split(mesh ? world_.rank() / 2 : 0).value_or(world_);
    const ProcessGroup column = world_.split(mesh ? world_.rank() % 2 : 0).value_or(world_);
    const BareNccl bare_row(row);
    const BareNccl bare_column(column);
    const std::vector<Tensor> data = buffers(2, 16 * large_);
    const Tensor all = Tensor::zeros({row.size(), data[0].numel()}, DType::Float32, gpu_);
    const Stream side = Stream::create(gpu_);
    const Event side_done = Event::create(gpu_);
    const auto bare = [&](const Stream& second) {
      bare_row.launch(stream_, command(Command::Kind::AllGather, data[0], all));
      bare_column.launch(second, command(Command::Kind::AllReduce, data[1], data[1]));
      side_done.record(second);
      stream_.wait(side_done);
    };
    const auto ours = [&](bool together) {
      CommHandle gathered = row.iallgather(data[0], all);
      if (!together) gathered.wait(stream_);
      CommHandle summed = column.iallreduce(data[1]);
      gathered.wait(stream_);
      summed.wait(stream_);
    };
    const std::vector<Times> times = alternate(
        {[&] { bare(stream_); }, [&] { bare(side); }, [&] { ours(false); }, [&] { ours(true); }});
    print(
        "two groups' calls of {} bytes, in turn and together: bare NCCL {:.0f} and {:.0f} us; "
        "Rankwise {:.0f} and {:.0f} us",
        data[0].bytes(), times[0].total, times[1].total, times[2].total, times[3].total);
  }

 private:
  std::vector<Tensor> buffers(int count, std::int64_t elements) const {
    return Tensor::zeros({count, elements}, DType::Float32, gpu_).unbind();
  }

  void bare_sums(const std::vector<Tensor>& data) const {
    for (const Tensor& buffer : data)
      bare_.launch(stream_, command(Command::Kind::AllReduce, buffer, buffer));
  }

  static Work repeated(int count, const Work& work) {
    return [=] {
      for (int i = 0; i < count; ++i) work();
    };
  }

  template <class... Arguments>
  void print(fmt::format_string<Arguments...> format, Arguments&&... arguments) const {
    if (world_.rank() != 0) return;
    fmt::print("{} ranks, {}\n", world_.size(),
               fmt::format(format, std::forward<Arguments>(arguments)...));
    std::fflush(stdout);
  }

  Times time(const Work& work) const {
    using Microseconds = std::chrono::duration<double, std::micro>;
    world_.barrier();
    const std::clock_t processor_start = std::clock();
    const std::chrono::nanoseconds start = world_.now();
    const Microseconds caller_start = thread_time();
    work();
    const Microseconds caller = thread_time() - caller_start;
    const Microseconds host = world_.now() - start;
    stream_.synchronize();
    const Microseconds total = world_.now() - start;
    world_.barrier();
    const double processor =
        1e6 * static_cast<double>(std::clock() - processor_start) / CLOCKS_PER_SEC;
    return {max_across(world_, host.count()), max_across(world_, caller.count()),
            max_across(world_, total.count()), max_across(world_, processor)};
  }

  std::vector<Times> alternate(const std::vector<Work>& works) const {
    std::vector<std::vector<Times>> runs(works.size());
    for (const Work& work : works) time(work);  // The first run makes the connections.
    for (int run = 0; run < (brief_ ? 1 : 9); ++run) {
      for (std::size_t i = 0; i < works.size(); ++i) runs[i].push_back(time(works[i]));
    }
    std::vector<Times> medians;
    for (const std::vector<Times>& times : runs) {
      const auto median_of = [&](double Times::* field) {
        std::vector<double> values(times.size());
        std::ranges::transform(times, values.begin(), field);
        return median(values);
      };
      medians.push_back({median_of(&Times::host), median_of(&Times::caller),
                         median_of(&Times::total), median_of(&Times::processor)});
    }
    return medians;
  }

  /// Times the four CUDA calls that any library needs to run a call beside the caller's stream.
  void events_alone(const Tensor& data) const {
    const Command sum = command(Command::Kind::AllReduce, data, data);
    const Stream side = Stream::create(gpu_);
    const Event ready = Event::create(gpu_);
    const Event done = Event::create(gpu_);
    const Work beside = [&] {
      ready.record(stream_);
      side.wait(ready);
      bare_.launch(side, sum);
      done.record(side);
      stream_.wait(done);
    };
    const std::vector<Times> times = alternate(
        {repeated(short_run_, [&] { bare_.launch(stream_, sum); }), repeated(short_run_, beside)});
    print("host's time for bare NCCL on a second stream, with two events: {:+.0f} ns a call",
          1000 * (times[1].host - times[0].host) / short_run_);
  }

  // On a GPU the runs are short, so that no launch waits for room in a queue.
  void compare_host(std::string_view title, int calls_each, const Work& bare,
                    const Work& ours) const {
    compare_runs(title, short_run_, calls_each, bare, ours);
    if (no_gpu_ && !brief_) compare_runs(title, 4000, calls_each, bare, ours);
  }

  void compare_runs(std::string_view title, int calls, int calls_each, const Work& bare,
                    const Work& ours) const {
    const Work our_run = repeated(calls / calls_each, ours);
    const std::vector<Times> times = alternate({repeated(calls / calls_each, bare), our_run});
    const auto nanoseconds = [&](double microseconds) { return 1000 * microseconds / calls; };
    print(
        "host's time for {}, in runs of {}: bare NCCL {:.0f} ns a call, Rankwise {:+.0f} ns; the "
        "goal is under +3000",
        title, calls, nanoseconds(times[0].host), nanoseconds(times[1].host - times[0].host));
    if (!no_gpu_) return;
    no_op::calls = {};
    our_run();
    const auto each = [&](long count) { return static_cast<double>(count) / calls; };
    print(
        "  processor time: {:.0f} ns for the caller, {:.0f} for all threads; the caller makes "
        "{:.1f} NCCL launches, {:.1f} CUDA calls that queue work, and {:.1f} others",
        nanoseconds(times[1].caller - times[0].caller), nanoseconds(times[1].processor),
        each(no_op::calls.nccl), each(no_op::calls.cuda_queued), each(no_op::calls.cuda_other));
  }

  void first_use(std::string_view title, const Work& work) const {
    world_.barrier();
    const double before = free_mebibytes();
    const Times times = time(work);
    print("first transfers with all peers by {}: {:.1f} ms, and {:.0f} MiB of rank 0's GPU", title,
          times.total / 1000, before - free_mebibytes());
  }

  ProcessGroup world_;
  bool brief_;
  bool no_gpu_;
  int short_run_ = brief_ ? kBuffers : 24;
  std::int64_t large_ = brief_ ? 256 : kMebibyte;
  Device gpu_ = world_.device();
  Stream stream_ = Stream::create(gpu_);
  StreamScope scope_{stream_};
  BareNccl bare_{world_};
};

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string_view, void (Bench::*)()> known{{"no-gpu", &Bench::host},
                                                            {"host", &Bench::host},
                                                            {"stream", &Bench::stream},
                                                            {"transfers", &Bench::transfers},
                                                            {"overlap", &Bench::overlap}};
  std::vector<std::string_view> parts(argv + 1, argv + argc);
  const bool brief = std::erase(parts, "--brief") > 0;
  const bool no_gpu = std::ranges::count(parts, "no-gpu") > 0;
  if (parts.empty() || (no_gpu && parts.size() > 1) ||
      !std::ranges::all_of(parts, [&](std::string_view part) { return known.contains(part); })) {
    std::fputs(
        "usage: bench_nccl [--brief] no-gpu\n       bench_nccl [--brief] "
        "host|stream|transfers|overlap...\n",
        stderr);
    return 2;
  }
  // The other parts would make connections first.
  std::ranges::stable_partition(parts, [](std::string_view part) { return part == "transfers"; });
  try {
    if (no_gpu) no_op::install();
    Process process(Config{.backend = "nccl"});
    if (process.world().size() < 2)
      throw UsageError("it needs at least 2 processes; start it with rankwise run");
    {
      Bench bench(process.world(), brief, no_gpu);
      for (const std::string_view part : parts) (bench.*known.at(part))();
    }
    process.close();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "bench_nccl: %s\n", error.what());
    return 1;
  }
}

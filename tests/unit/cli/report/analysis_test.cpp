// Tests where `rankwise report` says a run's time went, and which rank it names as the straggler.

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/trace/traced.hpp"
#include "report/summary.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("timing");

doctest::Approx millis(double milliseconds) {
  return doctest::Approx(milliseconds / 1e3).epsilon(1e-9);
}

TEST_CASE("the report parts compute, hidden and exposed time, and charges each call site") {
  const Traced config(slow_cluster(2));
  run(config, [](ProcessGroup& world) {
    CommHandle handle = world.iallreduce(kilobytes(8), ReduceOp::Sum, at(1));  // 10 ms.
    world.elapse(6ms);
    while (!handle.test()) {
    }
    world.elapse(world.rank() == 1 ? 20ms : 0ms);
    world.barrier(at(2));  // 1 ms.
  });
  const cli::Analysis analysis = config.analysis();
  const cli::TimeBreakdown& early = analysis.ranks.at(0);
  CHECK(early.compute == millis(6));
  CHECK(early.hidden == millis(6));
  CHECK(early.moving == millis(5));
  CHECK(early.waiting == millis(20));
  CHECK(analysis.ranks.at(1).compute == millis(26));
  CHECK(analysis.sites.at(0).site == "job.cpp:2");
  CHECK(analysis.sites.at(1).breakdown.exposed() == millis(8));
  CHECK(analysis.sites.at(1).breakdown.hidden == millis(12));
  CHECK(analysis.straggler.value().rank == 1);
  CHECK(analysis.straggler.value().cost == millis(20));
}

TEST_CASE("the straggler is the slow rank, not one that it made late; without one there is none") {
  for (const bool slow : {true, false}) {
    const Traced config(slow_cluster(8));
    run(config, [&](ProcessGroup& world) {
      const ProcessGroup pair = world.split(world.rank() / 2).value();
      const ProcessGroup across = world.split(world.rank() % 2).value();
      for (int step = 0; step < 8; ++step) {
        world.elapse(world.rank() == (slow ? 5 : step) ? 50ms : 10ms);
        pair.barrier();
        across.barrier();
      }
    });
    const std::optional<cli::Straggler> straggler = config.analysis().straggler;
    CHECK((straggler ? straggler->rank : -1) == (slow ? 5 : -1));
  }
}

TEST_CASE(
    "on a virtual GPU, a call is exposed while no kernel runs and the host computes nothing") {
  const Traced config(slow_gpus(2, "meta"));
  run(config, [](ProcessGroup& world) {
    const Stream main = Stream::current(world.device());
    const Span span(world, "step");
    CommHandle sum = world.iallreduce(gpu_kilobytes(world, 8), ReduceOp::Sum, at(1));  // 10 ms.
    main.launch({.name = "short", .time = 4ms}, {}, at(2));
    Stream::create(world.device()).launch({.name = "short", .time = 3ms}, {}, at(2));
    world.elapse(6ms);
    sum.wait(main);
    main.launch({.name = "long", .time = world.rank() == 1 ? 25ms : 5ms}, {}, at(3));
    world.iallreduce(gpu_kilobytes(world, 1), ReduceOp::Sum, at(4)).wait(main);  // 3 ms.
  });
  const cli::Analysis analysis = config.analysis();
  const cli::TimeBreakdown& early = analysis.ranks.at(0);
  CHECK(early.compute == millis(11));
  CHECK(early.hidden == millis(6));
  CHECK(early.moving == millis(7));
  CHECK(early.waiting == millis(20));
  CHECK(analysis.ranks.at(1).compute == millis(31));
  CHECK(analysis.sites.at(0).site == "job.cpp:4");
  CHECK(analysis.sites.at(0).breakdown.exposed() == millis(26));
  CHECK(analysis.sites.at(1).breakdown.exposed() == millis(8));
  CHECK(analysis.sites.at(1).breakdown.hidden == millis(12));
  CHECK(analysis.straggler.value().rank == 1);
  CHECK(analysis.straggler.value().cost == millis(20));
  CHECK(analysis.kernels.at(0).site == "job.cpp:3");
  CHECK(analysis.kernels.at(1).launches == 4);
  CHECK(analysis.kernels.at(1).time == millis(14));
  CHECK(analysis.spans.at("step").host == millis(12));
  CHECK(analysis.spans.at("step").gpu == millis(15 + 35));
  const cli::Timeline timeline = cli::read_timeline(config.trace);
  CHECK(timeline.ranks.at(0).peak_memory == 8000);
  // The picture has 900 pixels for the 38 ms, and shows the time from 6 to 10 ms as exposed.
  const std::string_view exposed =
      R"(x="213.0" y="48.0" width="93.0" height="14.0" fill="#f4a582")";
  CHECK(cli::timeline_svg(timeline, {}).find(exposed) != std::string::npos);
}

TEST_CASE("on a virtual GPU, the time after a rank has ended is idle, and not compute") {
  const Traced config(slow_gpus(2, "meta"));
  run(config, [](ProcessGroup& world) {
    Stream::current(world.device()).launch({.time = world.rank() == 0 ? 10ms : 40ms}, {}, at(1));
  });
  const cli::Summary summary = cli::summarize(cli::read_timeline(config.trace));
  CHECK(summary.time == millis(40));
  CHECK(summary.ranks.at(0).idle == millis(30));
  CHECK(summary.parts.front().share == doctest::Approx(50.0 / 80));
  CHECK(summary.parts.back().share == doctest::Approx(30.0 / 80));
}

TEST_CASE("exposed time goes to the call that held up the compute, not to one that was only open") {
  for (const char* device : {"meta", "cpu"}) {
    const Traced config(slow_gpus(2, device));
    run(config, [](ProcessGroup& world) {
      const Event summed = Event::create(world.device());
      const Tensor message = gpu_kilobytes(world, 1);
      CommHandle late = world.rank() == 0 ? world.irecv(message, 1, at(1)) : CommHandle();
      world.iallreduce(gpu_kilobytes(world, 8), ReduceOp::Sum, at(2)).record(summed);  // 10 ms.
      summed.synchronize();
      if (world.rank() == 1) late = world.isend(message, 0, at(1));
      world.elapse(5ms);
      late.wait();
    });
    const cli::Analysis analysis = config.analysis();
    CHECK(analysis.ranks.at(0).compute == millis(5));
    CHECK(analysis.ranks.at(0).hidden == millis(2));
    CHECK(analysis.sites.at(0).site == "job.cpp:2");
    CHECK(analysis.sites.at(0).breakdown.exposed() == millis(20));
    CHECK(analysis.sites.at(1).breakdown.exposed() == 0);
  }
}

TEST_CASE("the report's JSON is valid with numbers that are not finite, and with invalid UTF-8") {
  const cli::Summary summary{.time = std::nan(""), .spans = {{"a\xff\"", HUGE_VAL, 0.1 + 0.2}}};
  const nlohmann::json json = nlohmann::json::parse(cli::summary_json(summary));
  const nlohmann::json& span = json.at("spans").at(0);
  CHECK(json.at("time_s").is_null());
  CHECK(span.at("host_s").is_null());
  CHECK(span.at("gpu_s").get<double>() == 0.1 + 0.2);
  CHECK(span.at("name").get<std::string>() == "a\xef\xbf\xbd\"");
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

// Parses and validates a trace, which is JSON in Chrome's trace event format. The file may be
// damaged, so its sizes, its numbers and its nesting are checked against limits.

#include "report/timeline.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <istream>
#include <nlohmann/json.hpp>
#include <set>

#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/util/text_file.hpp"
#include "rankwise/errors.hpp"
#include "util/text.hpp"

namespace rankwise::cli {
namespace {

using Json = nlohmann::json;

constexpr std::size_t kMaxTraceBytes = std::size_t{2} << 30;
constexpr std::size_t kMaxEventBytes = std::size_t{4} << 20;
constexpr int kMaxTraceDepth = 16;
constexpr int kMaxJsonItems = 10'000;

void require_valid(bool holds, const char* otherwise) {
  if (!holds) throw UsageError(otherwise);
}

/// Gives the parser a trace's text block by block, so that the text is never in memory as a whole.
class TraceText : public std::streambuf {
 public:
  explicit TraceText(const std::string& file) : reader_(file, kMaxTraceBytes) {}

 private:
  int_type underflow() override {
    const bool is_first = block_.empty();
    block_ = reader_.next(kMaxEventBytes);
    require_valid(block_.size() < kMaxEventBytes || block_.find('}') != std::string::npos,
                  "an event is over the limit of 4 MiB");
    // Rankwise writes UTF-8. A copy that a shell has made in UTF-16 is converted in one piece.
    if (is_first && detail::is_utf16(block_)) {
      for (std::string more; !(more = reader_.next(kMaxEventBytes)).empty();) block_ += more;
      block_ = detail::as_utf8(std::move(block_));
    }
    setg(block_.data(), block_.data(), block_.data() + block_.size());
    return block_.empty() ? traits_type::eof() : traits_type::to_int_type(block_.front());
  }

  detail::BlockReader reader_;
  std::string block_;
};

double parse_seconds(const Json& microseconds) {
  const double value = microseconds.get<double>();
  require_valid(std::abs(value) < 1e16, "a time is out of range");
  return value / 1e6;
}

double parse_bytes_of(const Json& event) {
  const double bytes = event.at("args").at("bytes");
  require_valid(bytes >= 0 && bytes < 1e19, "a size is out of range");
  return bytes;
}

std::string parse_site_of(const Json& event) {
  const std::string site = event.at("args").at("site");
  return site.empty() ? "an unknown line" : site;
}

TracedCall parse_call(const Json& event, Interval time) {
  const Json& arguments = event.at("args");
  return {.time = time,
          .waiting = std::clamp(parse_seconds(arguments.at("waiting_us")), 0.0, time.length()),
          .name = event.at("name"),
          .tensor = arguments.value("tensor", ""),
          .site = parse_site_of(event),
          .algorithm = arguments.at("algorithm"),
          .match_id = arguments.at("meeting"),
          .request = arguments.at("request"),
          .bytes = parse_bytes_of(event),
          .failed = arguments.value("failed", false)};
}

void add_to_rank(const Json& event, std::string_view category, Interval time, RankTimeline& rank) {
  if (category == "call") rank.calls.push_back(parse_call(event, time));
  if (category == "wait") rank.waits.push_back({time, event.at("args").at("request")});
  if (category == "span") rank.spans.push_back({time, event.at("name")});
  if (category == "stream_span") rank.stream_spans.push_back({time, event.at("name")});
  if (category == "compute") rank.host_compute.push_back(time);
  if (category == "kernel")
    rank.kernels.push_back({time, event.at("name"), parse_site_of(event), parse_bytes_of(event)});
  if (category == "memory")
    rank.peak_memory = std::max(rank.peak_memory.value_or(0), parse_bytes_of(event));
  const bool is_queued_call = category == "call" && event.at("args").contains("on_gpu");
  if (category == "kernel" || category == "synchronize" || is_queued_call) rank.runs_ahead = true;
}

void add_event(const Json& event, Timeline& timeline) {
  const std::string phase = event.value("ph", "");
  const std::string category = event.value("cat", "");
  const bool is_memory = phase == "C" && category == "memory";
  if (phase != "X" && !is_memory) return;
  const double begin = parse_seconds(event.at("ts"));
  const Interval time{begin, is_memory ? begin : begin + parse_seconds(event.at("dur"))};
  const Json& pid = event.at("pid");
  require_valid(time.length() >= 0, "an event ends before it begins");
  require_valid(pid.is_number_unsigned() && pid < detail::kMaxWorldSize, "a pid is no rank");

  RankTimeline& rank = timeline.ranks.try_emplace(pid.get<int>(), RankTimeline{time}).first->second;
  if (category == "rank") {
    rank.closed = true;
    rank.truncated = event.at("args").at("dropped_events") != 0;
    if (timeline.failure.empty()) timeline.failure = event.at("args").value("failure", "");
  }
  rank.lifetime.begin = std::min(rank.lifetime.begin, time.begin);
  if (category != "rank" || !rank.truncated)
    rank.lifetime.end = std::max(rank.lifetime.end, time.end);
  if (is_memory || category == "kernel") timeline.has_virtual_gpus = true;
  add_to_rank(event, category, time, rank);
}

/// A trace that stops early may end with waits whose calls were never written. This drops those
/// waits, and ends the rank's lifetime before them.
void drop_trailing_waits(RankTimeline& rank) {
  if (rank.runs_ahead || (rank.closed && !rank.truncated)) return;
  std::set<std::uint64_t> requests;
  for (const TracedCall& call : rank.calls) requests.insert(call.request);
  for (; !rank.waits.empty() && !requests.contains(rank.waits.back().request);
       rank.waits.pop_back())
    rank.lifetime.end = rank.waits.back().time.begin;
}

/// Discards the JSON of each event as soon as it is read, because parsed JSON takes many times the
/// memory of its text.
Timeline parse_timeline(const std::string& file) {
  TraceText buffer(file);
  std::istream text(&buffer);
  Timeline timeline;
  int items = 0;  // The keys, values and brackets that the parser holds.
  int items_before_event = 0;
  const Json rest = Json::parse(text, [&](int depth, Json::parse_event_t step, const Json& parsed) {
    if (depth == 2 && step == Json::parse_event_t::object_start) items_before_event = items;
    require_valid(depth <= kMaxTraceDepth, "it nests too deep");
    require_valid(++items <= kMaxJsonItems, "a value is over the limit of 10000 items");
    if (depth != 2 || step != Json::parse_event_t::object_end) return true;
    add_event(parsed, timeline);
    items = items_before_event;
    return false;
  });
  require_valid(
      rest.contains("otherData") && rest["otherData"].contains("rankwise"),
      "it lacks Rankwise's mark; open a profiler's trace, or that of a plan, in Perfetto");
  const Json& about = rest["otherData"];
  require_valid(about["rankwise"] == 1, "a newer Rankwise wrote it");
  timeline.backend = about.at("backend");
  const Json& size = about.at("world_size");
  require_valid(size.is_number_unsigned() && size <= detail::kMaxWorldSize,
                "its world_size is no count of ranks");
  timeline.world_size = size;
  return timeline;
}

}  // namespace

Timeline read_timeline(const std::string& file) {
  const auto invalid = [&](std::string_view reason) {
    return UsageError(fmt::format("{}: this is no whole trace of Rankwise's: {}", file,
                                  printable(reason.substr(0, 200))));
  };
  Timeline timeline;
  try {
    timeline = parse_timeline(file);
  } catch (const ConfigError& error) {
    throw UsageError(fmt::format("{}: {}", file, error.what()));
  } catch (const std::bad_alloc&) {
    throw UsageError(file + ": its events are over this process's limit of memory");
  } catch (const Json::exception& error) {
    // The library's messages begin with an id, such as "[json.exception.parse_error.101] ".
    const std::string_view message = error.what();
    throw invalid(message.substr(message.find(' ') + 1));
  } catch (const std::exception& error) {
    throw invalid(error.what());
  }
  if (timeline.ranks.empty()) throw UsageError(file + ": the trace holds no events");
  for (auto& [rank, own] : timeline.ranks) drop_trailing_waits(own);
  timeline.time = timeline.ranks.begin()->second.lifetime;
  for (const auto& [rank, own] : timeline.ranks) {
    timeline.time = {std::min(timeline.time.begin, own.lifetime.begin),
                     std::max(timeline.time.end, own.lifetime.end)};
  }
  return timeline;
}

}  // namespace rankwise::cli

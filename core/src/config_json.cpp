// Config from JSON. Types are checked here, and ranges in validate().

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cerrno>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <span>
#include <system_error>

#include "rankwise/detail/config_support.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/units.hpp"
#include "rankwise/errors.hpp"

namespace rankwise {
namespace {

using detail::quote;
using Json = nlohmann::json;

constexpr std::size_t kMaxBytes = 1 << 20;
constexpr int kMaxDepth = 32;

/// Long text is cut, so that one huge value cannot bury the message.
std::string shorten(std::string text, std::size_t limit) {
  if (text.size() <= limit) return text;
  while (limit > 0 && (static_cast<unsigned char>(text[limit]) & 0xc0U) == 0x80U) --limit;
  return text.substr(0, limit) + "...";
}

Json parse_json(std::string_view text) {
  if (text.size() > kMaxBytes) throw ConfigError("a config is at most 1 MiB");
  // The parser would take a NUL for the end of the text, and drop the rest in silence.
  if (text.find('\0') != std::string_view::npos) {
    throw ConfigError("the config holds a NUL byte; save it as UTF-8 text");
  }
  std::vector<std::set<std::string>> keys;
  const auto watch = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (depth > kMaxDepth) {
      throw ConfigError(fmt::format("a config nests at most {} deep", kMaxDepth));
    }
    if (event == Json::parse_event_t::object_start) keys.emplace_back();
    if (event == Json::parse_event_t::object_end) keys.pop_back();
    if (event == Json::parse_event_t::key &&
        !keys.back().insert(parsed.get<std::string>()).second) {
      throw ConfigError(fmt::format("the key {} stands twice", shorten(parsed.dump(), 80)));
    }
    return true;
  };
  try {
    return Json::parse(text, watch, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const Json::exception& error) {
    const std::string what = error.what();  // "[json.exception.parse_error.101] parse error at..."
    throw ConfigError("not valid JSON: " + shorten(what.substr(what.find(' ') + 1), 300));
  }
}

/// A JSON value, with the path of keys that leads to it.
class Value {
 public:
  Value(const Json& json, std::string path) : json_(json), path_(std::move(path)) {}

  using Readers = std::map<std::string, std::function<void(const Value&)>>;

  /// Hands each member of an object to the reader for its key.
  void read_object(const Readers& readers) const {
    if (!json_.is_object()) refuse("an object");
    for (const auto& item : json_.items()) {
      const std::string path = path_.empty() ? item.key() : path_ + "." + item.key();
      const auto reader = readers.find(item.key());
      if (reader == readers.end()) {
        std::vector<std::string> known;
        for (const auto& entry : readers) known.push_back(entry.first);
        throw ConfigError(fmt::format("unknown key {}; the keys here are {}",
                                      shorten(quote(path), 80), fmt::join(known, ", ")));
      }
      reader->second(Value(item.value(), path));
    }
  }

  std::vector<Value> list() const {
    if (!json_.is_array()) refuse("a list");
    std::vector<Value> items;
    for (const Json& item : json_)
      items.emplace_back(item, fmt::format("{}[{}]", path_, items.size()));
    return items;
  }

  void require_key(const std::string& key) const {
    if (!json_.contains(key)) refuse(fmt::format("an object with the key {}", quote(key)));
  }

  /// The index of this text among `choices`.
  std::size_t choice(std::span<const std::string_view> choices) const {
    const auto found = std::ranges::find(choices, json_.is_string() ? text() : "");
    if (found == choices.end()) refuse(fmt::format("one of {}", fmt::join(choices, ", ")));
    return found - choices.begin();
  }

  double number() const {
    if (!json_.is_number()) refuse("a number");
    return json_.get<double>();
  }

  std::string text() const {
    if (!json_.is_string()) refuse("a text");
    const auto& text = json_.get_ref<const std::string&>();
    if (text.empty() || text.size() > 1024) refuse("a text of 1 to 1024 bytes");
    return text;
  }

  bool boolean() const {
    if (!json_.is_boolean()) refuse("true or false");
    return json_.get<bool>();
  }

  template <class Integer>
  Integer whole_number(Integer least, Integer most) const {
    if (!json_.is_number_unsigned() || std::cmp_less(json_.get<std::uint64_t>(), least) ||
        std::cmp_greater(json_.get<std::uint64_t>(), most)) {
      refuse(fmt::format("a whole number from {} to {}, without quotes or a point", least, most));
    }
    return json_.get<Integer>();
  }

  std::chrono::nanoseconds duration() const {
    const auto seconds = quantity(detail::parse_seconds);
    if (!seconds) refuse(R"(seconds, or a text such as "500ms" (ns, us, ms, s, min or h))");
    if (std::abs(*seconds) > 1e9) refuse("shorter than 30 years");
    return std::chrono::nanoseconds(std::llround(*seconds * 1e9));
  }

  double bandwidth() const {
    const auto bytes = quantity(detail::parse_bandwidth);
    if (!bytes) refuse(R"(bytes a second, or a text such as "400Gb/s" or "50GB/s")");
    return *bytes;
  }

 private:
  std::optional<double> quantity(std::optional<double> (*parse)(std::string_view)) const {
    if (json_.is_number()) return json_.get<double>();
    return json_.is_string() ? parse(json_.get_ref<const std::string&>()) : std::nullopt;
  }

  [[noreturn]] void refuse(std::string_view what_fits) const {
    throw ConfigError(fmt::format("{} is {}, but must be {}",
                                  path_.empty() ? "the config" : quote(path_),
                                  shorten(json_.dump(), 80), what_fits));
  }

  const Json& json_;
  std::string path_;
};

void read(const Value& value, Config::Cluster& cluster) {
  value.read_object({{"latency", [&](const Value& v) { cluster.latency = v.duration(); }},
                     {"bandwidth", [&](const Value& v) { cluster.bandwidth = v.bandwidth(); }}});
}

void read(const Value& value, Fault& fault) {
  constexpr int kLastRank = detail::kMaxWorldSize - 1;
  value.read_object({
      {"kind",
       [&](const Value& v) {
         fault.kind = static_cast<Fault::Kind>(v.choice(detail::kFaultKinds));
       }},
      {"rank", [&](const Value& v) { fault.rank = v.whole_number(0, kLastRank); }},
      {"at_call",
       [&](const Value& v) { fault.at_call = v.whole_number<std::int64_t>(1, INT64_MAX); }},
      {"at_time", [&](const Value& v) { fault.at_time = v.duration(); }},
      {"duration", [&](const Value& v) { fault.duration = v.duration(); }},
      {"peer", [&](const Value& v) { fault.peer = v.whole_number(0, kLastRank); }},
      {"factor", [&](const Value& v) { fault.factor = v.number(); }},
      {"bit", [&](const Value& v) { fault.bit = v.whole_number<std::int64_t>(0, INT64_MAX); }},
  });
  value.require_key("kind");
  value.require_key("rank");
}

void read(const Value& value, std::vector<Fault>& faults) {
  for (const Value& item : value.list()) read(item, faults.emplace_back());
}

void read(const Value& value, Config::Sim& sim) {
  value.read_object({
      {"cluster", [&](const Value& v) { read(v, sim.cluster); }},
      {"jitter", [&](const Value& v) { sim.jitter = v.number(); }},
      {"faults", [&](const Value& v) { read(v, sim.faults); }},
      {"stuck_after", [&](const Value& v) { sim.stuck_after = v.duration(); }},
  });
}

void read(const Value& value, Config::Tcp& tcp) {
  value.read_object({{"address", [&](const Value& v) { tcp.address = v.text(); }},
                     {"interface", [&](const Value& v) { tcp.interface = v.text(); }}});
}

void read(const Value& value, Config::Nccl& nccl) {
  value.read_object(
      {{"exact", [&](const Value& v) { nccl.exact = v.boolean(); }},
       {"check", [&](const Value& v) { nccl.check = v.boolean(); }},
       {"copy_allgather", [&](const Value& v) { nccl.copy_allgather = v.boolean(); }},
       {"copy_transfers", [&](const Value& v) { nccl.copy_transfers = v.boolean(); }}});
}

void read(const Value& value, Config& config) {
  constexpr int kMost = detail::kMaxWorldSize;
  value.read_object({
      {"backend", [&](const Value& v) { config.backend = v.text(); }},
      {"world_size", [&](const Value& v) { config.world_size = v.whole_number(1, kMost); }},
      {"rank", [&](const Value& v) { config.rank = v.whole_number(0, kMost - 1); }},
      {"timeout", [&](const Value& v) { config.timeout = v.duration(); }},
      {"seed", [&](const Value& v) { config.seed = v.whole_number<std::uint64_t>(0, UINT64_MAX); }},
      {"device", [&](const Value& v) { config.device = v.text(); }},
      {"check_finite", [&](const Value& v) { config.check_finite = v.boolean(); }},
      {"sim", [&](const Value& v) { read(v, config.sim); }},
      {"tcp", [&](const Value& v) { read(v, config.tcp); }},
      {"nccl", [&](const Value& v) { read(v, config.nccl); }},
  });
}

/// Reads one byte past the limit at most, so that an endless file is refused quickly too.
std::string read_file(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary);
  std::string text(kMaxBytes + 1, '\0');
  stream.read(text.data(), std::ssize(text));
  if (!stream.is_open() || stream.bad()) {
    throw ConfigError("cannot read it: " + std::generic_category().message(errno));
  }
  text.resize(stream.gcount());
  return text;
}

}  // namespace

Config Config::parse(std::string_view json, Backends backends) {
  Config config;
  config.backends = std::move(backends);
  read(Value(parse_json(json), ""), config);
  detail::validate(config);
  return config;
}

Config Config::load(const std::filesystem::path& file, Backends backends) {
  try {
    return parse(read_file(file), std::move(backends));
  } catch (const ConfigError& error) {
    throw ConfigError(fmt::format("{}: {}", file.string(), error.what()));
  }
}

Config Config::from_environment(Backends backends) {
  const char* file = std::getenv("RANKWISE_CONFIG");
  return file == nullptr || *file == '\0' ? parse("{}", std::move(backends))
                                          : load(file, std::move(backends));
}

}  // namespace rankwise

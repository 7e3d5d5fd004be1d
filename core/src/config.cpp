// Which configs are valid, however they were made.

#include "rankwise/config.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "rankwise/detail/config_support.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/units.hpp"
#include "rankwise/errors.hpp"

namespace rankwise::detail {
namespace {

using namespace std::chrono_literals;

template <class Value>
void require(bool holds, std::string_view key, const Value& value, std::string_view what_fits) {
  if (!holds) {
    throw ConfigError(fmt::format("{} is {}, but must be {}", quote(key), value, what_fits));
  }
}

void require_one_of(std::string_view key, const std::string& value,
                    const std::vector<std::string>& choices) {
  require(std::ranges::find(choices, value) != choices.end(), key, quote(value),
          fmt::format("one of {}", fmt::join(choices, ", ")));
}

void require_duration(std::string_view key, std::chrono::nanoseconds value) {
  require(value >= 0s && value <= 10'000h, key, format_duration(value), "from 0 to 10000h");
}

/// Each kind takes only the keys that it acts on.
void validate_keys(const Fault& fault, const std::string& path) {
  using enum Fault::Kind;
  const auto kind = static_cast<std::size_t>(fault.kind);
  require(kind < kFaultKinds.size(), path + ".kind", kind, "a Fault::Kind");
  const auto allow = [&](std::string_view key, bool given, bool allowed) {
    if (!given || allowed) return;
    throw ConfigError(fmt::format("{} has {}, which a {} does not take", quote(path), quote(key),
                                  kFaultKinds[kind]));
  };
  const bool slows = fault.kind == SlowRank || fault.kind == SlowLink;
  allow("duration", fault.duration.has_value(), fault.kind != Crash && fault.kind != FlipBit);
  allow("peer", fault.peer.has_value(), fault.kind == SlowLink || fault.kind == CutLink);
  allow("factor", fault.factor.has_value(), slows);
  allow("bit", fault.bit.has_value(), fault.kind == FlipBit);
  if (slows && !fault.factor) {
    throw ConfigError(fmt::format("{} needs a \"factor\": how many times as slow", quote(path)));
  }
  if (fault.at_call && fault.at_time) {
    throw ConfigError(
        fmt::format("{} has both \"at_call\" and \"at_time\"; keep one", quote(path)));
  }
}

void validate(const Fault& fault, const std::string& path, int size) {
  validate_keys(fault, path);
  const std::string ranks = fmt::format("from 0 to {}", size - 1);
  require(fault.rank >= 0 && fault.rank < size, path + ".rank", fault.rank, ranks);
  if (const std::optional<int> peer = fault.peer) {
    require(*peer >= 0 && *peer < size && *peer != fault.rank, path + ".peer", *peer,
            *peer == fault.rank ? "another rank" : ranks);
  }
  require(fault.at_call.value_or(1) >= 1, path + ".at_call", fault.at_call.value_or(1),
          "at least 1");
  require(fault.bit.value_or(0) >= 0, path + ".bit", fault.bit.value_or(0), "at least 0");
  require_duration(path + ".at_time", fault.at_time.value_or(0s));
  require_duration(path + ".duration", fault.duration.value_or(0s));
  const double factor = fault.factor.value_or(1);
  require(factor >= 1 && factor <= 1e9, path + ".factor", factor, "from 1 to 1e9");
}

void validate(const Config::Sim& sim, int size) {
  const auto [latency, bandwidth] = sim.cluster;
  require(latency >= 0s && latency <= 1h, "sim.cluster.latency", format_duration(latency),
          "from 0 to 1h");
  require(bandwidth >= 1 && std::isfinite(bandwidth), "sim.cluster.bandwidth",
          fmt::format("{}B/s", bandwidth), "finite and at least 1B/s");
  require(sim.jitter >= 0 && sim.jitter <= 1000, "sim.jitter", sim.jitter, "from 0 to 1000");
  require(sim.stuck_after >= 1ms && sim.stuck_after <= 10'000h, "sim.stuck_after",
          format_duration(sim.stuck_after), "from 1ms to 10000h");
  for (std::size_t i = 0; i < sim.faults.size(); ++i) {
    validate(sim.faults[i], fmt::format("sim.faults[{}]", i), size);
  }
}

}  // namespace

void validate(const Config& config) {
  std::vector<std::string> backends{"sim", "tcp", "nccl"};
  for (const auto& [name, connect] : config.backends) {
    if (!connect) throw ConfigError(fmt::format("the backend {} has no function", quote(name)));
    if (name.empty() || std::ranges::find(backends, name) != backends.end()) {
      throw ConfigError(fmt::format("an outside backend cannot be named {}", quote(name)));
    }
    backends.push_back(name);
  }
  if (!config.backend.empty()) require_one_of("backend", config.backend, backends);
  require_one_of("device", config.device, {"auto", "cpu", "cuda"});

  const int size = config.world_size.value_or(kMaxWorldSize);
  require(size >= 1 && size <= kMaxWorldSize, "world_size", size,
          fmt::format("from 1 to {}", kMaxWorldSize));
  const int rank = config.rank.value_or(0);
  require(rank >= 0 && rank < size, "rank", rank, fmt::format("from 0 to {}", size - 1));
  require(config.timeout > 0s && config.timeout <= 10'000h, "timeout",
          format_duration(config.timeout), "above 0 and at most 10000h");

  // Another backend may run the same file on fewer ranks than its faults name.
  validate(config.sim, config.backend == "sim" ? size : kMaxWorldSize);
  if (!config.tcp.address.empty()) parse_address(config.tcp.address, "\"tcp.address\"");
}

Address parse_address(std::string_view text, std::string_view source) {
  const std::size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  const bool good_host = !host.empty() && std::ranges::all_of(host, [&](char c) {
    return c > ' ' && c < 0x7f && c != '[' && c != ']' && c != '/' && (bracketed || c != ':');
  });
  const std::int64_t port =
      colon == std::string_view::npos ? 0 : parse_integer(text.substr(colon + 1)).value_or(0);
  if (!good_host || port < 1 || port > 65535) {
    throw ConfigError(fmt::format(
        "{} is {}, but must be host:port or [IPv6]:port, with no spaces and a port from 1 to 65535",
        source, quote(text)));
  }
  return {std::string(host), static_cast<std::uint16_t>(port)};
}

std::string format_address(const Address& address) {
  return address.host.find(':') == std::string::npos
             ? fmt::format("{}:{}", address.host, address.port)
             : fmt::format("[{}]:{}", address.host, address.port);
}

}  // namespace rankwise::detail

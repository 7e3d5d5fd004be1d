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

  const auto [latency, bandwidth] = config.sim.cluster;
  require(latency >= 0s && latency <= 1h, "sim.cluster.latency", format_duration(latency),
          "from 0 to 1h");
  require(bandwidth >= 1 && std::isfinite(bandwidth), "sim.cluster.bandwidth",
          fmt::format("{}B/s", bandwidth), "finite and at least 1B/s");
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

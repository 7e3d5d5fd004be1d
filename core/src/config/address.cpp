// Parses and prints network addresses. config_support.hpp declares these functions.

#include <fmt/format.h>

#include <algorithm>

#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/text.hpp"
#include "rankwise/detail/util/units.hpp"

namespace rankwise::detail {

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

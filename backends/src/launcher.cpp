#include "rankwise/detail/launcher.hpp"

#include <fmt/format.h>

#include <cstdlib>

#include "rankwise/detail/config_support.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/units.hpp"

namespace rankwise::detail {
namespace {

std::optional<int> read_number(const Environment& environment, const std::string& name, int least,
                               int most) {
  const std::optional<std::string> text = environment(name);
  if (!text) return std::nullopt;
  const std::optional<std::int64_t> number = parse_integer(*text);
  if (!number || *number < least || *number > most) {
    throw ConfigError(fmt::format("{} is {}, but must be a whole number from {} to {}", name,
                                  quote(*text), least, most));
  }
  return static_cast<int>(*number);
}

/// Takes a variable's value for a field, which must not say otherwise.
void adopt(std::optional<int>& field, std::string_view key, std::optional<int> value,
           std::string_view variable) {
  if (field && value && *field != *value) {
    throw ConfigError(fmt::format("the config's \"{}\" is {}, but the launcher's {} is {}", key,
                                  *field, variable, *value));
  }
  if (value) field = value;
}

std::string master_address(const Environment& environment) {
  std::optional<std::string> host = environment("MASTER_ADDR");
  const std::optional<int> port = read_number(environment, "MASTER_PORT", 1, 65535);
  if (!host || !port) {
    throw ConfigError(
        fmt::format("{} is not set, so the ranks cannot find each other; set MASTER_ADDR and "
                    "MASTER_PORT, or the config's \"tcp.address\"",
                    host ? "MASTER_PORT" : "MASTER_ADDR"));
  }
  if (host->starts_with('[') && host->ends_with(']')) host = host->substr(1, host->size() - 2);
  std::string address = format_address({*host, static_cast<std::uint16_t>(*port)});
  parse_address(address, "MASTER_ADDR:MASTER_PORT");
  return address;
}

}  // namespace

std::optional<std::string> process_environment(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value == nullptr ? std::nullopt : std::optional<std::string>(value);
}

Config resolve(Config config, const Environment& environment) {
  validate(config);
  if (const std::optional<std::string> rank = environment("RANK")) {
    const std::optional<int> size = read_number(environment, "WORLD_SIZE", 1, kMaxWorldSize);
    if (!size)
      throw ConfigError(fmt::format("RANK is {}, but WORLD_SIZE is not set", quote(*rank)));
    adopt(config.world_size, "world_size", size, "WORLD_SIZE");
    adopt(config.rank, "rank", read_number(environment, "RANK", 0, *size - 1), "RANK");
  } else {
    // How `rankwise run -n` reaches the simulator's one process.
    adopt(config.world_size, "world_size",
          read_number(environment, "RANKWISE_WORLD_SIZE", 1, kMaxWorldSize), "RANKWISE_WORLD_SIZE");
  }
  const int size = config.world_size.value_or(1);
  config.world_size = size;
  if (config.backend.empty()) config.backend = config.rank ? "tcp" : "sim";
  validate(config);

  if (config.rank && size > 1) {
    if (config.backend == "sim") {
      throw ConfigError(fmt::format(
          "\"backend\" is \"sim\", which runs all ranks in one process, but this one is "
          "rank {} of {}; start one process, or use \"tcp\"",
          *config.rank, size));
    }
    if (config.backend == "tcp" && config.tcp.address.empty()) {
      config.tcp.address = master_address(environment);
    }
  }
  return config;
}

}  // namespace rankwise::detail

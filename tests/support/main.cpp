#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <span>
#include <string_view>

#include "worlds.hpp"

int main(int argc, char** argv) {
  constexpr std::string_view kFlag = "--backend=";
  for (const std::string_view argument : std::span(argv, argc)) {
    if (argument.starts_with(kFlag)) {
      rankwise::test::choose_backend(std::string(argument.substr(kFlag.size())));
    }
  }
  return doctest::Context(argc, argv).run();
}

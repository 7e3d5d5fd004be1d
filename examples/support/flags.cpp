// Implements Flags on CLI11. The help shows a number's default only if it is at least the lower
// limit, so a smaller value can stand for a flag that was not given.

#include "flags.hpp"

#include <CLI/CLI.hpp>
#include <cerrno>
#include <cstdio>
#include <rankwise/preemption.hpp>

Flags::Flags(const std::string& about) : app_(std::make_unique<CLI::App>(about)) {}

Flags::~Flags() = default;

void Flags::add(const std::string& name, std::string& value, const std::string& help,
                const std::vector<std::string>& choices) {
  CLI::Option* option = app_->add_option(name, value, help)->capture_default_str();
  // An empty value is refused, or an unset shell variable would look like an omitted flag.
  option->check([](const std::string& text) { return text.empty() ? "it is empty" : ""; });
  if (!choices.empty()) option->check(CLI::IsMember(choices));
}

void Flags::add(const std::string& name, std::int64_t& value, const std::string& help,
                std::int64_t least, std::int64_t most) {
  CLI::Option* option = app_->add_option(name, value, help)->check(CLI::Range(least, most));
  option->transform([](std::string text) {  // CLI11 would read 010 as octal.
    while (text.size() > 1 && text[0] == '0') text.erase(0, 1);
    return text;
  });
  if (value >= least) option->capture_default_str();
}

void Flags::add(const std::string& name, double& value, const std::string& help) {
  app_->add_option(name, value, help)->check(CLI::Range(0.0, 1.0));
}

void Flags::needs(const std::string& name, const std::string& other) {
  app_->get_option(name)->needs(app_->get_option(other));
}

int Flags::run(int argc, char** argv, const std::function<void()>& program) noexcept {
  try {
    CLI11_PARSE(*app_, argc, argv);
    program();
    return 0;
  } catch (const rankwise::Preempted&) {
    return rankwise::kPreemptedStatus;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", program_invocation_short_name, error.what());
    return 1;
  }
}

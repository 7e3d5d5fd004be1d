// Parses the command line of an example. It wraps CLI11, which is slow to compile, so that only
// flags.cpp has to include it.

#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace CLI {
class App;
}

/// The flags of one program. Each add() binds a flag to a variable, which must outlive run().
class Flags {
 public:
  explicit Flags(const std::string& about);
  ~Flags();

  void add(const std::string& name, std::string& value, const std::string& help,
           const std::vector<std::string>& choices = {});
  void add(const std::string& name, std::int64_t& value, const std::string& help,
           std::int64_t least, std::int64_t most = 1'000'000'000);
  /// Adds a number from 0 to 1.
  void add(const std::string& name, double& value, const std::string& help);
  void needs(const std::string& name, const std::string& other);

  /// Parses the flags, and then calls `program`. Prints any error, and returns the exit status.
  int run(int argc, char** argv, const std::function<void()>& program) noexcept;

 private:
  std::unique_ptr<CLI::App> app_;
};

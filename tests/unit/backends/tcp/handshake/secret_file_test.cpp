// Tests the user's secret file: how it is made, and which files are refused.

#include "handshake/secret_file.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <future>
#include <latch>

#include "core/config/launcher_variables.hpp"
#include "scratch.hpp"
#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("tcp");

std::string secret_in_home(const std::string& home) {
  return tcp::read_secret_file(environment_of({{"HOME", home}}));
}

TEST_CASE("ranks that start at once agree on a new secret, which only its owner can read") {
  namespace fs = std::filesystem;
  const Scratch home;
  std::latch ready(8);
  std::vector<std::future<std::string>> ranks(8);
  for (auto& rank : ranks) {
    rank = std::async(std::launch::async, [&] {
      ready.arrive_and_wait();
      return secret_in_home(home / "");
    });
  }
  for (const auto& rank : ranks) rank.wait();
  const std::string file = home / ".config/rankwise/secret";
  for (auto& rank : ranks) CHECK(rank.get() + '\n' == contents_of(file));
  CHECK(fs::file_size(file) > 32);
  CHECK(fs::status(file).permissions() == (fs::perms::owner_read | fs::perms::owner_write));
  CHECK(std::distance(fs::directory_iterator(home / ".config/rankwise"), {}) == 1);

  const Scratch other_home;
  CHECK(secret_in_home(other_home / "") != secret_in_home(home / ""));
  std::ofstream(file) << "my own\r\n";
  CHECK(secret_in_home(home / "") == "my own");
}

TEST_CASE("a secret file that would protect nothing is refused") {
  const Scratch home;
  const std::string file = home / ".config/rankwise/secret";
  secret_in_home(home / "");
  for (const mode_t mode : {0640, 0604, 0620}) {
    REQUIRE(chmod(file.c_str(), mode) == 0);
    CHECK_FAILS(ConfigError, file + " is open to other users", secret_in_home(home / ""));
  }
  REQUIRE(chmod(file.c_str(), 0600) == 0);
  std::ofstream(file) << '\n';
  CHECK_FAILS(ConfigError, "is empty", secret_in_home(home / ""));
  if (chown(file.c_str(), geteuid() + 1, getegid()) == 0)  // Only root may give a file away.
    CHECK_FAILS(ConfigError, "belongs to another user", secret_in_home(home / ""));
  std::filesystem::remove(file);
  REQUIRE(mkfifo(file.c_str(), 0600) == 0);
  CHECK_FAILS(ConfigError, "is not a plain file", secret_in_home(home / ""));
}

TEST_CASE("without a usable home folder, the error says to set the variable") {
  const Scratch scratch;
  std::ofstream(scratch / "file") << "not a folder";
  for (const std::string& home :
       {scratch / "missing", scratch / "file", std::string(), std::string("relative")})
    CHECK_FAILS(ConfigError, "; set RANKWISE_SECRET", secret_in_home(home));
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

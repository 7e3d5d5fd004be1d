// This file implements secret_file.hpp. A new secret is written under a temporary name, and then
// linked to its real name. A link fails if the name exists, also over NFS, so the first process
// wins, and no process ever reads a file that is half written.

#include "handshake/secret_file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <boost/algorithm/string/trim.hpp>
#include <cstdio>
#include <filesystem>
#include <system_error>

#include "handshake/handshake.hpp"
#include "rankwise/errors.hpp"
#include "socket/descriptor.hpp"

namespace rankwise::tcp {
namespace {

constexpr std::size_t kMaxSecretBytes = 4096;

[[noreturn]] void refuse_secret_file(const std::string& file, std::string_view problem) {
  throw ConfigError(
      fmt::format("the job has no secret: RANKWISE_SECRET is not set, and {} {}; set "
                  "RANKWISE_SECRET to the same long random text on all ranks",
                  file, problem));
}

std::string with_errno(std::string_view problem) {
  const int reason = errno;
  return fmt::format("{} ({})", problem, std::generic_category().message(reason));
}

Descriptor open_private_file(const std::string& name, int flags) {
  return Descriptor(open(name.c_str(), flags | O_CLOEXEC, S_IRUSR | S_IWUSR));
}

/// Returns HOME, or else the home folder of the user's account, as a shell does for "~".
std::filesystem::path home_folder(const detail::Environment& environment) {
  if (std::optional<std::string> home = environment("HOME")) return *home;
  passwd account{};
  passwd* found = nullptr;
  std::array<char, 16384> texts{};
  getpwuid_r(geteuid(), &account, texts.data(), texts.size(), &found);
  return found == nullptr ? "" : found->pw_dir;
}

/// Gives the file `from` the name `to`, unless that name exists. Returns false on any other
/// failure.
bool name_unless_taken(const std::string& from, const std::string& to) {
  if (link(from.c_str(), to.c_str()) == 0 || errno == EEXIST) return true;
  // Some file systems have no hard links.
  return renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_NOREPLACE) == 0 ||
         errno == EEXIST;
}

void make_secret_file(const std::filesystem::path& file) {
  for (const auto& folder : {file.parent_path().parent_path(), file.parent_path()}) {
    if (mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST)
      refuse_secret_file(file, with_errno("cannot be made"));
  }
  const std::string text = random_token() + '\n';
  const std::string temporary = fmt::format("{}.{}", file.string(), random_token());
  const Descriptor output = open_private_file(temporary, O_WRONLY | O_CREAT | O_EXCL);
  const bool made = output && write(output.get(), text.data(), text.size()) == std::ssize(text) &&
                    fsync(output.get()) == 0 && name_unless_taken(temporary, file);
  const std::string problem = with_errno("cannot be made");
  unlink(temporary.c_str());
  if (!made) refuse_secret_file(file, problem);
}

}  // namespace

std::string read_secret_file(const detail::Environment& environment) {
  const std::filesystem::path home = home_folder(environment);
  const std::filesystem::path file = home / ".config/rankwise/secret";
  if (!home.is_absolute())
    refuse_secret_file("~/.config/rankwise/secret", "cannot be made, as HOME names no folder");
  if (access(file.c_str(), F_OK) != 0) make_secret_file(file);

  // A named pipe must not block the call.
  const Descriptor input = open_private_file(file, O_RDONLY | O_NONBLOCK);
  struct stat status{};
  if (!input || fstat(input.get(), &status) != 0)
    refuse_secret_file(file, with_errno("cannot be read"));
  if (!S_ISREG(status.st_mode)) refuse_secret_file(file, "is not a plain file");
  if (status.st_uid != geteuid()) refuse_secret_file(file, "belongs to another user");
  if ((status.st_mode & (S_IRWXG | S_IRWXO)) != 0)
    refuse_secret_file(file, "is open to other users (remove it, and a new one is made)");

  std::string secret(kMaxSecretBytes, '\0');
  const ssize_t count = read(input.get(), secret.data(), secret.size());
  if (count < 0) refuse_secret_file(file, with_errno("cannot be read"));
  secret.resize(count);
  boost::algorithm::trim(secret);
  if (secret.empty()) refuse_secret_file(file, "is empty (remove it, and a new one is made)");
  return secret;
}

}  // namespace rankwise::tcp

// Decides which processes a job has and which environment variables each gets, and restarts the job
// after a failure. A simulated world is one process, and any other has one for each rank.

#include "run/job.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

// Asio 1.74 uses std::exchange without including it.
#include <utility>

#include <array>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <filesystem>

#include "rankwise/config.hpp"
#include "rankwise/detail/config/config_support.hpp"
#include "rankwise/detail/config/launcher.hpp"
#include "rankwise/detail/config/launcher_files.hpp"
#include "rankwise/errors.hpp"
#include "run/supervisor.hpp"
#include "util/files.hpp"

namespace rankwise::cli {
namespace {

/// A free loopback port, which is bound but not listening. The system then gives it to no other
/// program, but rank 0 can listen on it because it also sets SO_REUSEADDR. Jobs that start at the
/// same time therefore never get the same port.
class ReservedPort {
 public:
  ReservedPort() {
    fcntl(socket_.native_handle(), F_SETFD, FD_CLOEXEC);
    socket_.set_option(boost::asio::socket_base::reuse_address(true));
    socket_.bind({boost::asio::ip::address_v4::loopback(), 0});
  }
  int number() const { return socket_.local_endpoint().port(); }

 private:
  boost::asio::io_context io_;
  boost::asio::ip::tcp::socket socket_{io_, boost::asio::ip::tcp::v4()};
};

/// Returns the variables that torchrun would set for this rank.
Variables rank_variables(int rank, int size, int port) {
  return {{"RANK", std::to_string(rank)},
          {"LOCAL_RANK", std::to_string(rank)},
          {"WORLD_SIZE", std::to_string(size)},
          {"LOCAL_WORLD_SIZE", std::to_string(size)},
          {"GROUP_RANK", "0"},
          {"MASTER_ADDR", "127.0.0.1"},
          {"MASTER_PORT", std::to_string(port)}};
}

std::string random_token() {
  std::array<unsigned char, 32> bytes{};
  if (getentropy(bytes.data(), bytes.size()) != 0)
    throw BackendError("the system has no random bytes");
  return fmt::format("{:02x}", fmt::join(bytes, ""));
}

JobResult run_simulated(const Job& job, int size, Variables variables) {
  variables["RANKWISE_WORLD_SIZE"] = std::to_string(size);
  if (job.prefix_output) {
    print_note("simulated ranks share one process, so their output gets no prefix");
  }
  return supervise(
      {.command = job.command, .variables_of = [&](int) { return variables; }, .simulated = true});
}

JobResult run_ranks(const Job& job, int size, Variables common) {
  const ReservedPort port;
  common["RANKWISE_JOB_ID"] = random_token();
  if (detail::process_environment("RANKWISE_SECRET").value_or("").empty())
    common["RANKWISE_SECRET"] = random_token();
  const auto variables_of = [&](int rank) {
    Variables variables = rank_variables(rank, size, port.number());
    variables.insert(common.begin(), common.end());
    return variables;
  };
  return supervise({job.command, size, variables_of, job.prefix_output, /*simulated=*/false,
                    job.elastic, job.max_restarts});
}

}  // namespace

int run_job(const Job& job) {
  Config config = load_config(job.config_file, job.ranks);
  if (config.backend.empty() && detail::has_virtual_gpus(config)) config.backend = "sim";
  const int size = config.world_size.value_or(1);
  if (config.rank) {
    throw ConfigError(fmt::format("{} sets \"rank\", but `rankwise run` numbers the ranks itself",
                                  job.config_file));
  }
  detail::require_device_on(config.backend, config);
  // Without `rankwise run`, such a config would run on the simulator.
  if (!job.config_file.empty() && config.backend.empty()) {
    print_note(job.config_file + " names no \"backend\", so the ranks run on tcp");
  }
  const bool simulated = config.backend == "sim";
  if (config.elastic && !job.elastic && !simulated) {
    print_note(job.config_file +
               " has \"elastic\", but without --elastic, the loss of one process ends them all");
  }

  // An outer launcher's variables must not reach the program.
  Variables common = rank_variables(0, 0, 0);
  for (auto& [name, value] : common) value.reset();
  common["RANKWISE_JOB_ID"].reset();
  common["RANKWISE_WORLD_SIZE"].reset();
  common["TORCHELASTIC_USE_AGENT_STORE"].reset();
  common[detail::kJoinVariable].reset();
  common[detail::kMembershipFileVariable].reset();
  common[detail::kProcessVariable].reset();
  if (!job.config_file.empty()) {
    common["RANKWISE_CONFIG"] = std::filesystem::absolute(job.config_file).string();
  }
  for (int restarts = 0;; ++restarts) {
    common["TORCHELASTIC_RESTART_COUNT"] = std::to_string(restarts);
    common["TORCHELASTIC_MAX_RESTARTS"] = std::to_string(job.max_restarts);
    const JobResult result =
        simulated ? run_simulated(job, size, common) : run_ranks(job, size, common);
    const bool may_restart = restarts < job.max_restarts && (simulated || !job.elastic);
    if (result.status == 0 || result.told_to_end || !may_restart) return result.status;
    print_note(fmt::format("restart {} of {}", restarts + 1, job.max_restarts));
  }
}

}  // namespace rankwise::cli

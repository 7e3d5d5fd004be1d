// Implements run_and_share_error(). An allreduce finds the lowest rank that failed, and that member
// then sends its error to the others.

#include "util/collective_errors.hpp"

#include "rankwise/train/checkpoints.hpp"

namespace rankwise::train {
namespace {

/// The type of an error, which is sent as one character in front of its message.
enum class ErrorKind : char { Checkpoint = 'C', Mismatch = 'M', Usage = 'U' };

}  // namespace

void run_and_share_error(const detail::HelperCall& call, const std::function<void()>& work) {
  const ProcessGroup& group = call.group;
  std::string report;  // The ErrorKind and then the message, or empty after success.
  std::vector<int> error_ranks;
  const auto record = [&](ErrorKind kind, const Error& error) {
    report = static_cast<char>(kind) + std::string(error.what());
    error_ranks =
        error.ranks().empty() ? std::vector{group.global_rank(group.rank())} : error.ranks();
  };
  try {
    work();
  } catch (const CheckpointError& error) {
    record(ErrorKind::Checkpoint, error);
  } catch (const MismatchError& error) {
    record(ErrorKind::Mismatch, error);
  } catch (const UsageError& error) {
    record(ErrorKind::Usage, error);
  }

  int first = report.empty() ? group.size() : group.rank();
  group.allreduce(call.wrap(std::span(&first, 1)), ReduceOp::Min, call.site);
  if (first == group.size()) return;
  const Error shared = call.share_error(Error(report, error_ranks), first);
  report = shared.what();
  error_ranks = shared.ranks();

  const auto kind = static_cast<ErrorKind>(report.front());
  if (kind == ErrorKind::Checkpoint) throw CheckpointError(report.substr(1), error_ranks);
  if (kind == ErrorKind::Mismatch) throw MismatchError(report.substr(1), error_ranks);
  throw UsageError(report.substr(1), error_ranks);
}

std::string compute_on_root(const detail::HelperCall& call,
                            const std::function<std::string()>& find) {
  std::string found;
  run_and_share_error(call, [&] {
    if (call.group.rank() == 0) found = find();
  });
  return call.broadcast(found, 0);
}

}  // namespace rankwise::train

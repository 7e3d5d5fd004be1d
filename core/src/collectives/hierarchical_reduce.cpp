// Implements the reduction of a large tensor within each host first. algorithms.hpp describes it
// and its cost.

#include "collectives/algorithms.hpp"
#include "rankwise/detail/fold.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::detail {
namespace {

/// The stages need up to twice the buffers of direct_reduce(), and wider ones for 16-bit floats.
/// Smaller chunks keep the scratch memory the same.
std::int64_t chunk_elements(const Rounds& r) {
  const std::size_t element = size_of(accumulator_of(r.call().in.dtype()));
  return static_cast<std::int64_t>(r.topology().chunk_bytes / element / 2);
}

/// One member's part in each stage of a chunk. The members that have this member's place on their
/// hosts are its counterparts, and those on its own host are its neighbours.
class Stages {
 public:
  Stages(Rounds& r, const Partition& partition)
      : r_(r),
        partition_(partition),
        per_host_(r.topology().members_per_host),
        hosts_(r.size() / per_host_),
        host_(r.rank() / per_host_),
        place_(r.rank() % per_host_),
        chunk_(chunk_elements(r)),
        dtype_(r.call().in.dtype()),
        wide_(accumulator_of(dtype_)),
        buffers_(r.scratch(r.size() + 2 * hosts_ + 1,
                           std::min(chunk_, partition.largest()) * size_of(wide_))),
        inputs_(r.size(), r.memory()),
        partials_(hosts_, r.memory()) {}

  /// Receives the neighbours' values for all counterparts' pieces, and sends them its own for
  /// theirs.
  void exchange_within_host(std::int64_t chunk) {
    for (int host = 0; host < hosts_; ++host) {
      const Tensor own = part(host, place_, chunk);
      inputs_[member(host, place_)] = own.data();
      for (int i = 1; i < per_host_; ++i) {
        const int place = (place_ + i) % per_host_;
        const int input = member(host, place);
        r_.send(part(host, place, chunk), member(host_, place));
        r_.recv_zero_copy(buffers_.at(input, own.bytes()), dtype_, member(host_, place),
                          inputs_[input]);
      }
    }
  }

  void fold_within_host(std::int64_t chunk) {
    for (int host = 0; host < hosts_; ++host) {
      fold_arrays(std::span(inputs_).subspan(member(host, 0), per_host_), dtype_,
                  own_partial(host, chunk), r_.call().op, 1);
    }
  }

  /// Sends each counterpart this host's partial result for its piece, and receives theirs.
  void exchange_between_hosts(std::int64_t chunk) {
    const Tensor own = own_partial(host_, chunk);
    partials_[host_] = own.data();
    for (int i = 1; i < hosts_; ++i) {
      const int host = (host_ + i) % hosts_;
      r_.send(own_partial(host, chunk), member(host, place_));
      r_.recv_zero_copy(buffers_.at(r_.size() + hosts_ + host, own.bytes()), wide_,
                        member(host, place_), partials_[host]);
    }
  }

  void fold_between_hosts(std::int64_t chunk, const std::optional<Tensor>& result) {
    const std::int64_t count = part(host_, place_, chunk).numel();
    const std::int64_t begin = std::min(chunk * chunk_, partition_.size(r_.rank()));
    folded_ = result ? result->slice(begin, begin + count)
                     : buffers_.view(r_.size() + 2 * hosts_, count, dtype_);
    fold_arrays(partials_, wide_, folded_, r_.call().op, r_.size());
  }

  void deliver_to_root(std::int64_t chunk, int root) {
    if (r_.rank() != root) return r_.send(folded_, root);
    for (int other = 0; other < r_.size(); ++other) {
      if (other != root) r_.recv(partition_.part(other, chunk * chunk_, chunk_), other);
    }
  }

  void deliver_between_hosts(std::int64_t chunk) {
    for (int i = 1; i < hosts_; ++i) {
      const int host = (host_ + i) % hosts_;
      r_.send(folded_, member(host, place_));
      r_.recv(part(host, place_, chunk), member(host, place_));
    }
  }

  void deliver_within_host(std::int64_t chunk) {
    for (int host = 0; host < hosts_; ++host) {
      for (int i = 1; i < per_host_; ++i) {
        const int place = (place_ + i) % per_host_;
        r_.send(part(host, place_, chunk), member(host_, place));
        r_.recv(part(host, place, chunk), member(host_, place));
      }
    }
  }

 private:
  int member(int host, int place) const { return host * per_host_ + place; }
  /// Returns a chunk of a member's piece, within this member's tensor.
  Tensor part(int host, int place, std::int64_t chunk) const {
    return partition_.part(member(host, place), chunk * chunk_, chunk_);
  }
  /// Returns the buffer for this host's partial result for a counterpart's piece.
  Tensor own_partial(int host, std::int64_t chunk) const {
    return buffers_.view(r_.size() + host, part(host, place_, chunk).numel(), wide_);
  }

  Rounds& r_;
  const Partition& partition_;
  int per_host_;
  int hosts_;
  int host_;
  int place_;
  std::int64_t chunk_;
  DType dtype_;
  DType wide_;
  /// There is one buffer for each of `inputs_`, two for each host, and one for the result.
  Buffers buffers_;
  /// For each counterpart's piece in turn, the values of all members of this host.
  std::pmr::vector<const void*> inputs_;
  /// Each host's partial result for this member's piece.
  std::pmr::vector<const void*> partials_;
  Tensor folded_;
};

}  // namespace

// Each round runs the first stage of one chunk, the second of the chunk before it, and so on. So
// the links within the hosts and between them work at the same time.
Task hierarchical_reduce(Rounds& r, Partition partition, std::optional<Tensor> result,
                         std::optional<int> deliver_to) {
  r.set_algorithm("hierarchical");
  Stages stages(r, partition);
  const std::int64_t chunks = 1 + (partition.largest() - 1) / chunk_elements(r);
  const auto exists = [&](std::int64_t chunk) { return 0 <= chunk && chunk < chunks; };
  add_empty_messages(r, 1);
  for (std::int64_t chunk = 0; chunk < chunks + 3; ++chunk) {
    if (exists(chunk - 1)) stages.exchange_between_hosts(chunk - 1);
    if (deliver_to == kEveryone) {
      if (exists(chunk - 2)) stages.deliver_between_hosts(chunk - 2);
      if (exists(chunk - 3)) stages.deliver_within_host(chunk - 3);
    } else if (deliver_to && exists(chunk - 2)) {
      stages.deliver_to_root(chunk - 2, *deliver_to);
    }
    if (exists(chunk)) stages.exchange_within_host(chunk);
    co_await r.finish_round();
    // The second fold overwrites the partial results that the first one reads.
    if (exists(chunk - 1)) stages.fold_between_hosts(chunk - 1, result);
    if (exists(chunk)) stages.fold_within_host(chunk);
  }
}

}  // namespace rankwise::detail

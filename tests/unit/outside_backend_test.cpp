// A backend from the public headers alone: send and receive through a mailbox, with no wait() or
// thread of its own. Whichever rank comes second completes both ends.

#include <condition_variable>
#include <list>
#include <mutex>
#include <rankwise/primitive.hpp>

#include "testing.hpp"

namespace rankwise::test {
namespace {

struct Letter {
  std::shared_ptr<Request> request;
  const Operation* call;

  std::tuple<std::uint64_t, int, int> route() const {
    const int own = call->group->global_rank(call->group->rank);
    const int peer = call->group->global_rank(call->peer);
    const bool sends = call->kind == CallKind::Send;
    return {call->channel, sends ? own : peer, sends ? peer : own};
  }
};

struct Mailbox {
  int open = 0;
  std::mutex mutex;
  std::condition_variable changed;
  std::list<Letter> letters;
  std::exception_ptr failure;
};

class MailboxRank final : public CommunicationPrimitive {
 public:
  explicit MailboxRank(std::shared_ptr<Mailbox> box) : box_(std::move(box)) {}

  void submit(std::shared_ptr<Request> request) override {
    for (const Operation& call : request->operations()) post({request, &call});
  }

  void abort(std::exception_ptr cause) override {
    std::unique_lock lock(box_->mutex);
    if (!box_->failure) box_->failure = cause;
    const std::list<Letter> letters = std::exchange(box_->letters, {});
    lock.unlock();
    box_->changed.notify_all();
    for (const Letter& letter : letters) letter.request->complete(failure());
  }

  std::exception_ptr failure() const override {
    const std::scoped_lock lock(box_->mutex);
    return box_->failure;
  }

  void close() override {
    std::unique_lock lock(box_->mutex);
    --box_->open;
    box_->changed.notify_all();
    box_->changed.wait(lock, [&] { return box_->open == 0 || box_->failure; });
  }

 private:
  void post(Letter letter) {
    std::unique_lock lock(box_->mutex);
    if (const std::exception_ptr cause = box_->failure) {
      lock.unlock();
      return letter.request->complete(cause);
    }
    const auto found = std::ranges::find_if(box_->letters, [&](const Letter& other) {
      return other.route() == letter.route() && other.call->kind != letter.call->kind;
    });
    if (found == box_->letters.end()) return box_->letters.push_back(std::move(letter));
    const Letter other = std::move(*found);
    box_->letters.erase(found);
    lock.unlock();
    letter.call->kind == CallKind::Send ? deliver(letter, other) : deliver(other, letter);
  }

  void deliver(const Letter& send, const Letter& recv) {
    std::exception_ptr error;
    try {
      check_envelope(envelope(*send.call), *recv.call);
      recv.call->out.copy_from(send.call->in);
    } catch (const MismatchError&) {
      abort(std::current_exception());
      error = failure();
    }
    send.request->complete(error);
    recv.request->complete(error);
  }

  std::shared_ptr<Mailbox> box_;
};

Config mailbox_world(int size) {
  Config config = world_of("mailbox", size);
  config.backends["mailbox"] = [](const Config& resolved) {
    const auto box = std::make_shared<Mailbox>();
    Primitives ranks;
    for (; box->open < resolved.world_size; ++box->open) {
      ranks.push_back(with_collectives(std::make_unique<MailboxRank>(box)));
    }
    return ranks;
  };
  return config;
}

TEST_SUITE_BEGIN("outside");

TEST_CASE("four functions are enough for every collective") {
  for (const int count : {5, 900'000}) {
    const std::vector<Tensor> inputs = samples(5, DType::Float32, {count});
    const Tensor expected = serial_fold(inputs, ReduceOp::Sum);
    run(mailbox_world(5), [&](ProcessGroup& world) {
      const ProcessGroup twin = world.split(0).value();
      const Tensor& mine = inputs[world.rank()];
      for (int round = 0; round < 5; ++round) {
        const Tensor data = mine.clone();
        CommHandle handle = twin.iallreduce(data);
        CHECK(same_bits(world.allgather(world.reduce_scatter(mine)).reshape({count}), expected));
        handle.wait();
        CHECK(same_bits(data, expected));
      }
    });
  }
}

TEST_CASE("and for mismatches and timeouts") {
  CHECK_FAILS(MismatchError, "root", run(mailbox_world(3), [](ProcessGroup& world) {
                world.broadcast(tensor({1}), world.rank());
              }));
  Config impatient = mailbox_world(2);
  impatient.timeout = 10ms;
  CHECK_FAILS(TimeoutError, "rank 1 gave up on barrier #1", run(impatient, [](ProcessGroup& world) {
                if (world.rank() == 1) world.barrier();
              }));
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test

#include "rankwise/nccl.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <map>
#include <numeric>
#include <system_error>

#include "nccl_rank.hpp"
#include "rankwise/detail/cuda.hpp"
#include "rankwise/detail/launcher.hpp"

namespace rankwise::nccl {
namespace {

using detail::cuda;

/// Names all that this machine lacks.
void require_hardware(const Config& config) {
  std::vector<std::string> lacks;
  try {
    const int gpus = cuda().device_count();
    if (const int size = config.world_size.value_or(1); !config.rank && gpus < size) {
      lacks.push_back(
          fmt::format("there are too few GPUs: {} ranks need one each, and this process "
                      "sees {}",
                      size, gpus));
    }
  } catch (const BackendError& error) {
    lacks.emplace_back(error.what());
  }
  try {
    library();
  } catch (const BackendError& error) {
    lacks.emplace_back(error.what());
  }
  if (lacks.empty()) return;
  throw BackendError(
      fmt::format("the config asks for \"nccl\", but {}", fmt::join(lacks, "; and ")));
}

/// What NCCL would refuse later without naming the ranks, or not notice at all.
struct Card {
  std::int32_t version;
  std::int16_t device;
  bool exact;
  bool check;
  std::uint64_t identity;  // Ranks with the same cannot share a communicator.
};

Card own_card(const Config::Nccl& options, int rank, Device gpu) {
  const auto variable = [](const char* name) {
    return detail::process_environment(name).value_or("");
  };
  const std::string identity =
      fmt::format("{} {} {}", cuda().uuid(gpu.index), variable("NCCL_HOSTID"),
                  variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1" ? rank : 0);
  return {library().version(), static_cast<std::int16_t>(gpu.index), options.exact, options.check,
          std::hash<std::string>()(identity)};
}

std::vector<Card> exchange_cards(CommunicationPrimitive& control, const Config& config, Card own) {
  const int rank = config.rank.value_or(0);
  const auto everyone = std::make_shared<std::vector<int>>(config.world_size.value_or(1));
  std::iota(everyone->begin(), everyone->end(), 0);
  std::vector<Card> cards(everyone->size(), own);
  const Tensor all =
      Tensor::wrap(cards.data(), {cards.size(), sizeof(Card)}, DType::UInt8, Device::cpu());
  const auto request = std::make_shared<Request>(
      std::vector{Operation{.kind = CallKind::AllGather,
                            .group = std::make_shared<Group>(Group{0, "world", everyone, rank}),
                            .in = all.slice(rank, rank + 1),
                            .out = all,
                            .site = CallSite("the start of NCCL", 0)}},
      /*blocking=*/true);
  control.submit(request);
  control.wait(*request, control.now() + config.timeout);
  if (request->error()) std::rethrow_exception(request->error());
  return cards;
}

void require_compatible(const std::vector<Card>& cards) {
  std::map<std::uint64_t, int> owners;
  for (int rank = 0; rank < std::ssize(cards); ++rank) {
    const Card& card = cards[rank];
    if (card.version != cards[0].version) {
      throw BackendError(
          fmt::format("rank 0 has NCCL {}, but rank {} has {}; all need the same",
                      version_text(cards[0].version), rank, version_text(card.version)),
          {0, rank});
    }
    if (card.exact != cards[0].exact || card.check != cards[0].check) {
      throw ConfigError(fmt::format("the configs of ranks 0 and {} differ in \"nccl.{}\"", rank,
                                    card.exact != cards[0].exact ? "exact" : "check"),
                        {0, rank});
    }
    if (const auto [owner, fresh] = owners.try_emplace(card.identity, rank); !fresh) {
      throw BackendError(fmt::format("there are too few GPUs: ranks {} and {} are both on {} of "
                                     "their host, and NCCL needs one for each",
                                     owner->second, rank, to_string(Device::cuda(card.device))),
                         {owner->second, rank});
    }
  }
}

Primitives connect_process(const Config& config, int rank) {
  const Device gpu = detail::place(config, rank).gpu.value();
  cuda().set_device(gpu.index);
  const Card card = own_card(config.nccl, rank, gpu);
  tcp::ControlPlane control = std::move(tcp::connect_control(config).front());
  try {
    require_compatible(exchange_cards(*control.calls, config, card));
  } catch (const Error&) {
    control.calls->abort(std::current_exception());  // Or a slower rank would find this one lost.
    throw;
  }
  const auto queue = std::make_shared<LaunchQueue>();
  std::shared_ptr<Order> order =
      process_order(Talks(*control.calls), rank, config.nccl.check, queue);
  Primitives ranks;
  ranks.push_back(make_rank(config, {rank, gpu, std::move(control), queue, std::move(order)}));
  return ranks;
}

Primitives connect_threads(const Config& config, int size) {
  std::vector<std::shared_ptr<LaunchQueue>> queues;
  for (int rank = 0; rank < size; ++rank) {
    queues.push_back(std::make_shared<LaunchQueue>());
    for (int peer = 0; peer < size && (config.nccl.copy_allgather || config.nccl.copy_transfers);
         ++peer) {
      if (peer != rank) cuda().enable_peer_access(rank, peer);
    }
  }
  const std::shared_ptr<Order> order = thread_order(queues);
  std::vector<tcp::ControlPlane> controls = tcp::connect_control(config);
  Primitives ranks;
  for (int rank = 0; rank < size; ++rank) {
    ranks.push_back(make_rank(
        config, {rank, Device::cuda(rank), std::move(controls[rank]), queues[rank], order}));
  }
  return ranks;
}

}  // namespace

Primitives connect(const Config& config) {
  require_hardware(config);
  try {
    return config.rank ? connect_process(config, *config.rank)
                       : connect_threads(config, config.world_size.value_or(1));
  } catch (const std::system_error& error) {
    throw BackendError(fmt::format("cannot start a rank's background thread: {}", error.what()));
  }
}

}  // namespace rankwise::nccl

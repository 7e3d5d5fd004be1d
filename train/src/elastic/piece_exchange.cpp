// Implements exchange_pieces(). In turn d, a member sends to the member d places after it, and
// receives from the one d places before it. Turn 0 is its own copy. The moves of a pair are joined
// and cut into messages, in the same way at both ends. All members make their transfers in the
// order of the turns and the messages, so none can deadlock.

#include "elastic/piece_exchange.hpp"

#include <algorithm>
#include <cstring>
#include <map>

#include "rankwise/batch.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise::train {
namespace {

/// The elements of a move that lie in one slice of the wanted piece.
struct MoveSlice {
  const Move* move;
  Tensor elements;     // All of this member's end of the move, flat.
  std::int64_t first;  // The index of the slice's first element in the wanted piece.
  Piece piece;
};

struct RestoreMessage {
  bool has_values;
  std::int64_t bytes = 0;
  std::vector<MoveSlice> slices;

  Tensor allocate() const {
    return Tensor::zeros({bytes}, DType::UInt8, has_values ? Device::cpu() : Device::meta())
        .named("ElasticState");
  }
};

struct RestoreTurn {
  std::vector<RestoreMessage> sent;
  std::vector<RestoreMessage> received;
};

void append_move(std::vector<RestoreMessage>& messages, const Move& move, const Tensor& elements) {
  const auto size = static_cast<std::int64_t>(size_of(elements.dtype()));
  const bool has_values = detail::has_values(elements.device());
  // Elements without values take no memory, so they need no slices.
  const std::int64_t most = has_values ? kRestoreMessageBytes / size : move.wanted.count;
  for (std::int64_t first = 0; first < move.wanted.count; first += most) {
    Piece slice{move.wanted.part, std::min(most, move.wanted.count - first)};
    slice.part.first += first;
    std::int64_t bytes = 0;
    for_each_common_run(move.kept, slice, [&](const Run& run) { bytes += run.length * size; });
    if (bytes == 0) continue;
    if (messages.empty() || messages.back().has_values != has_values ||
        messages.back().bytes + bytes > kRestoreMessageBytes) {
      messages.push_back({has_values});
    }
    messages.back().bytes += bytes;
    messages.back().slices.push_back({&move, elements, first, std::move(slice)});
  }
}

Tensor filled_message(const RestoreMessage& message) {
  Tensor buffer = message.allocate();
  if (!message.has_values) return buffer;
  auto* out = static_cast<char*>(buffer.data());
  for (const MoveSlice& slice : message.slices) {
    const auto size = static_cast<std::int64_t>(size_of(slice.elements.dtype()));
    const auto* kept = static_cast<const char*>(slice.elements.data());
    for_each_common_run(slice.move->kept, slice.piece, [&](const Run& run) {
      out = std::copy_n(kept + run.in_a * size, run.length * size, out);
    });
  }
  return buffer;
}

// A slice on a GPU is patched on the host, because a copy for each run would be slow.
void store_message(const RestoreMessage& message, const Tensor& buffer, const CallSite& site) {
  if (!message.has_values) return;
  const auto* in = static_cast<const char*>(buffer.data());
  for (const MoveSlice& slice : message.slices) {
    const auto size = static_cast<std::int64_t>(size_of(slice.elements.dtype()));
    const Tensor target = slice.elements.slice(slice.first, slice.first + slice.piece.count);
    const Tensor host = detail::on_host(target, site);
    for_each_common_run(slice.move->kept, slice.piece, [&](const Run& run) {
      std::memcpy(static_cast<char*>(host.data()) + run.in_b * size, in, run.length * size);
      in += run.length * size;
    });
    if (detail::is_gpu(target.device())) target.copy_from(host, site);
  }
}

void take_turn(const ProcessGroup& world, int distance, const RestoreTurn& turn,
               const CallSite& site) {
  const int to = (world.rank() + distance) % world.size();
  const int from = (world.rank() + world.size() - distance) % world.size();
  for (std::size_t i = 0; i < std::max(turn.sent.size(), turn.received.size()); ++i) {
    const bool sends = i < turn.sent.size();
    const bool receives = i < turn.received.size();
    const Tensor out = sends ? filled_message(turn.sent[i]) : Tensor();
    const Tensor in = distance == 0 ? out : receives ? turn.received[i].allocate() : Tensor();
    if (distance > 0) {
      Batch batch(world);
      if (sends) batch.send(out, to, site);
      if (receives) batch.recv(in, from, site);
      batch.submit().wait(site);
    }
    if (receives) store_message(turn.received[i], in, site);
  }
}

}  // namespace

void exchange_pieces(const ProcessGroup& world, const std::vector<Move>& moves,
                     const KeptState& kept, const State& state, const CallSite& site) {
  std::map<int, RestoreTurn> turns;
  for (const Move& move : moves) {
    RestoreTurn& turn = turns[(move.target - move.source + world.size()) % world.size()];
    if (move.source == world.rank())
      append_move(turn.sent, move, kept.pieces.at(move.name).elements);
    if (move.target == world.rank())
      append_move(turn.received, move,
                  detail::flat(detail::entries_of(state).at(move.name).tensor));
  }
  for (const auto& [distance, turn] : turns) take_turn(world, distance, turn, site);
}

}  // namespace rankwise::train

#include "rounds.hpp"

#include <memory>

namespace rankwise::detail {

Rounds::Rounds(const Operation& call, Tensor& scratch) : call_(call), scratch_(scratch) {
  // In an uneven alltoall, each pair compares its own count.
  if (call.kind != CallKind::AllToAll || call.send_rows.empty()) envelope_ = envelope(call);
}

void Rounds::add(CallKind kind, const Tensor& data, int peer) {
  if (transfers_.empty()) transfers_.reserve(2);
  Operation& transfer = transfers_.emplace_back();
  transfer.kind = kind;
  transfer.group = call_.group;
  transfer.in = transfer.out = data;
  transfer.peer = peer;
  transfer.site = call_.site;
  transfer.channel = collective_channel(*call_.group);
  transfer.part_of = &call_;
  transfer.shared_envelope = envelope_;
}

std::vector<Tensor> Rounds::scratch(int count, std::int64_t elements, DType dtype) {
  // The kernel copies from a socket much faster into page-aligned memory.
  constexpr std::size_t kPage = 4096;
  const std::size_t stride = (elements * size_of(dtype) + kPage - 1) / kPage * kPage;
  std::size_t space = count * stride + kPage;
  if (scratch_.bytes() < space) scratch_ = Tensor::zeros({space}, DType::UInt8);
  void* start = scratch_.data();
  std::align(kPage, count * stride, start, space);

  std::vector<Tensor> buffers;
  buffers.reserve(count);
  for (int i = 0; i < count; ++i) {
    buffers.push_back(Tensor::wrap(static_cast<std::byte*>(start) + i * stride, {elements}, dtype,
                                   Device::cpu()));
  }
  return buffers;
}

}  // namespace rankwise::detail

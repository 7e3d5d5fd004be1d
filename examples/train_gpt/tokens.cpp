// Implements tokens.hpp.

#include "tokens.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <fstream>

namespace gpt {
namespace {

/// Returns why the bytes are not 16-bit ids, or null.
const char* why_no_ids(const std::vector<unsigned char>& bytes) {
  if (bytes.empty()) return "it is empty";
  if (std::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size())
          .starts_with("\x93NUMPY"))
    return "it is a .npy file; write the ids with tofile()";
  if (std::ranges::all_of(bytes,
                          [](unsigned char byte) { return byte >= ' ' || std::isspace(byte); }))
    return "it is a text, and not ids; give a text to --data";
  if (bytes.size() % 2 != 0) return "its size is odd, so it has no 16-bit ids";
  for (std::size_t i = 2; i < bytes.size(); i += 4) {
    if (bytes[i] != 0 || bytes[i + 1] != 0) return nullptr;
  }
  return "every second id is 0, so its ids have 32 or 64 bits; write them as uint16";
}

}  // namespace

Tokens read_tokens(const std::string& file, int bytes_each, std::int64_t vocabulary) {
  const auto refuse = [&](const std::string& why) {
    return std::runtime_error(fmt::format("{}: {}", file, why));
  };
  std::ifstream stream(file, std::ios::binary);
  if (!stream || std::filesystem::is_directory(file))
    throw refuse("it is no file that can be read");
  const std::vector<unsigned char> bytes(std::istreambuf_iterator<char>(stream), {});
  if (const char* why = bytes_each == 2 ? why_no_ids(bytes) : nullptr) throw refuse(why);
  Tokens tokens(bytes.size() / bytes_each);
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    tokens[i] = bytes_each == 1 ? bytes[i]
                                : static_cast<std::uint16_t>(bytes[2 * i] | bytes[2 * i + 1] << 8);
    if (tokens[i] >= vocabulary)
      throw refuse(
          fmt::format("token {} is {}, past the model's {} ids", i, tokens[i], vocabulary));
  }
  return tokens;
}

Batch batch_of(const Tokens& tokens, std::span<const std::int64_t> starts, std::int64_t length,
               const rankwise::ProcessGroup& context, const std::optional<Tensor>& loss) {
  std::vector<std::int32_t> ids;
  std::vector<std::int32_t> positions;
  std::vector<std::int32_t> targets;
  for (const std::int64_t start : starts) {
    for (int position = context.rank(); position < length; position += context.size()) {
      ids.push_back(tokens[start + position]);
      positions.push_back(position);
      if (loss) targets.push_back(tokens[start + position + 1]);
    }
  }
  const rankwise::Device device = loss ? loss->device() : rankwise::Device::cpu();
  Batch batch{.ids = Tensor::from(ids).to(device),
              .positions = Tensor::from(positions).to(device),
              .length = length / context.size(),
              .loss = loss.value_or(Tensor())};
  if (loss) batch.targets = Tensor::from(targets).to(device);
  return batch;
}

}  // namespace gpt

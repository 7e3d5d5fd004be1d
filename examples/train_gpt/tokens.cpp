// Implements tokens.hpp.

#include "tokens.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <fstream>

namespace gpt {

Tokens read_tokens(const std::string& file, int bytes_each, std::int64_t vocabulary) {
  const auto refuse = [&](const std::string& why) {
    return std::runtime_error(fmt::format("{}: {}", file, why));
  };
  std::ifstream stream(file, std::ios::binary);
  if (!stream || std::filesystem::is_directory(file))
    throw refuse("it is no file that can be read");
  const std::vector<unsigned char> bytes(std::istreambuf_iterator<char>(stream), {});
  if (bytes.size() % bytes_each != 0) throw refuse("its size is odd, so it has no 16-bit tokens");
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

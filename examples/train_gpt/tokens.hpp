// Reads the tokens to train on, and cuts them into batches.

#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "modules.hpp"

namespace gpt {

using Tokens = std::vector<std::uint16_t>;

/// Reads a file whose tokens have one byte, as in a text, or two, with the lower first.
Tokens read_tokens(const std::string& file, int bytes_each, std::int64_t vocabulary);

/// Returns this member's tokens of the sequences that begin at `starts`. The members of `context`
/// take a sequence's tokens in turn. The batch has targets if it is given a `loss`.
Batch batch_of(const Tokens& tokens, std::span<const std::int64_t> starts, std::int64_t length,
               const rankwise::ProcessGroup& context, const std::optional<Tensor>& loss = {});

}  // namespace gpt

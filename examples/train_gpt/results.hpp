// What the example does with its trained weights, on one rank and after the job has ended.

#pragma once

#include <map>
#include <string>

#include "sizes.hpp"
#include "tokens.hpp"

namespace gpt {

struct Trained {
  Sizes sizes;
  std::map<std::string, Tensor> weights;
};

/// Returns text that a byte-level model writes after `prompt`, as a JSON string.
std::string sample(const Trained& trained, Tokens prompt);
/// Writes the logits of the first `length` tokens to a file, as rows of float32.
void write_logits(const Trained& trained, const Tokens& tokens, std::int64_t length,
                  const std::string& file);
/// Returns the SHA-256 of the weights, in the order of their names.
std::string hash_of(const Trained& trained);

}  // namespace gpt

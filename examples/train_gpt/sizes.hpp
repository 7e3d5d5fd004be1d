// The sizes of a GPT-2, and their form in Hugging Face's config.json.

#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace gpt {

/// The vocabulary of a model whose tokens are bytes.
constexpr std::int64_t kBytes = 256;

struct Sizes {
  /// `model` is a preset's name, a config.json or its folder.
  static Sizes of(const std::string& model);
  void write_config(const std::filesystem::path& file) const;

  std::int64_t layers;
  std::int64_t width;
  std::int64_t heads;
  std::int64_t positions = 1024;
  std::int64_t vocabulary = 50257;
  std::int64_t inner = 4 * width;  // The width within an MLP.
  std::int64_t experts = 0;        // With 0, the MLPs are dense.
};

}  // namespace gpt

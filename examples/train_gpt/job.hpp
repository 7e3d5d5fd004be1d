// The example's flags, and what they name: the config, the model's sizes and the data.

#pragma once

#include <filesystem>
#include <rankwise/config.hpp>
#include <string>

#include "flags.hpp"
#include "sizes.hpp"
#include "tokens.hpp"

namespace gpt {

struct Options {
  std::string config;
  std::string model = "tiny";
  std::string text = "/usr/share/common-licenses/GPL-3";
  std::string tokens;
  std::int64_t steps = -1;  // A negative number stands for a flag that was not given.
  std::int64_t seq = -1;
  double learning_rate = -1;
  std::int64_t batch = 16;
  std::int64_t micro_batches = 8;
  std::int64_t chunks = 1;
  std::int64_t zero = 3;
  std::int64_t experts = -1;
  std::string dtype = "float32";
  std::string tree_order = "on";
  std::string shuffle = "on";
  std::int64_t log_every = 50;
  std::string checkpoint;
  std::int64_t checkpoint_every = 100;
  std::string export_folder;
  std::string logits;
};

/// What all ranks share.
struct Job {
  Options options;
  rankwise::Config config;
  Sizes sizes;
  bool has_values = config.device != "meta";
  bool is_pretrained = has_values && std::filesystem::is_directory(options.model);
  Tokens tokens;
};

void add_flags(Flags& flags, Options& options);

/// Reads what the options name, and fills in their defaults. It throws before any training is lost.
Job prepare(const Options& given);

}  // namespace gpt

// A model family is a description of the one decoder.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "kernels/types.h"

namespace graft::model {

// Module paths, as transformers has them. Those inside a block follow "<blocks>.<index>.".
struct ModuleNames {
  std::string body;  // The prefix that a checkpoint saved without its head lacks.
  std::string tokens, positions, blocks, final_norm, head;
  std::string attention_norm, attention_out, mlp_norm, mlp_out;
  std::vector<std::string> qkv;     // Q, K and V, or one module that has all three.
  std::vector<std::string> mlp_in;  // Gate and up, or one module.
};

struct Rope {
  // Llama 3 slows the waves that are long against the original context, and blends in between.
  struct Llama3 {
    double factor, low_frequency_factor, high_frequency_factor, original_positions;
  };

  double base = 10000;
  std::optional<Llama3> llama3;
};

struct DropoutRates {
  float embedding = 0;
  float hidden = 0;  // On each stage's output, before it joins the residual stream.
  float attention = 0;
};

struct Config {
  std::string family;
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t blocks = 0;
  int64_t max_positions = 0;
  kernels::Heads heads;

  kernels::NormKind norm = kernels::NormKind::kRms;  // LayerNorm has a bias.
  double norm_epsilon = 0;
  kernels::Nonlinearity nonlinearity = kernels::Nonlinearity::kSilu;
  bool gated = false;
  std::optional<Rope> rope;  // Without it, positions are a learned table of max_positions rows.
  double attention_scale = 1;
  bool attention_scale_falls_with_depth = false;  // Divided by the block's index + 1.
  bool attention_bias = false;
  bool mlp_bias = false;
  bool tied_head = false;
  bool transposed_weights = false;  // The blocks' weights are stored [in, out].
  DropoutRates dropout;
  ModuleNames names;
};

// Reads a model folder's config.json. A setting that changes the mathematics and isn't implemented is refused by name.
Config read_config(const fs::path& folder);

}  // namespace graft::model

// LoRA adapters as PEFT saves them.
#pragma once

#include <cmath>

#include "formats/safetensors.h"

namespace graft::formats {

struct LoraConfig {
  int64_t rank = 16;
  double alpha = 32;
  float dropout = 0;
  bool rslora = false;
  bool dora = false;
  // Whole module paths or their dot-delimited endings. "all-linear" is every projection in the blocks.
  std::vector<std::string> targets = {"all-linear"};

  double scale() const { return alpha / (rslora ? std::sqrt(static_cast<double>(rank)) : static_cast<double>(rank)); }
};

struct PeftAdapter {
  LoraConfig config;
  std::string base_model;     // May be empty.
  std::string base_revision;  // May be empty.
  bool base_is_transposed = false;
  NamedTensors tensors;
  std::string place;  // For messages.
};

// The names of a module's tensors.
struct PeftNames {
  explicit PeftNames(const std::string& module);

  std::string a, b, magnitude;
};

bool holds_adapter(const fs::path& folder);
// Refuses, by name, every setting that would change the result and isn't implemented.
PeftAdapter read_peft_adapter(const fs::path& folder);
void write_peft_adapter(const fs::path& folder, const PeftAdapter& adapter);

}  // namespace graft::formats

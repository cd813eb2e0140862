// The README.md of a fine-tuning run.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace graft::workflows {

struct ModelCard {
  std::string base_name;
  std::string base_repository;            // Empty if the base is not on the hub.
  std::vector<std::string> data_sources;  // Only those on the hub are named.
  bool base_is_gguf = false;
  std::string method;
  std::string objective;  // Empty for supervised training.
  size_t rows = 0;
  bool is_adapter = false;
  bool on_nf4 = false;
  std::optional<int64_t> grown_vocabulary;  // Set if the adapter has more tokens than its base.
  bool has_tokenizer = false;
  bool has_chat_template = false;
  bool is_multimodal = false;

  std::string markdown() const;
};

}  // namespace graft::workflows

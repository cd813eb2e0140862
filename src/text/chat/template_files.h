// Reads a model's chat templates from its folder, wherever transformers would find them.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/files.h"

namespace graft::text {

struct TemplateSource {
  std::string text;
  std::string place;
};

// The key of TemplateFiles::system in tokenizer_config.json.
inline constexpr const char* kSystemPromptKey = "default_system_prompt";

// The chat templates in a model's folder, and the values that go with them.
struct TemplateFiles {
  std::optional<TemplateSource> standard;  // The one named "default".
  std::optional<TemplateSource> tool_use;
  std::vector<std::pair<std::string, std::string>> tokens;  // Named special tokens: sep_token, image_token ...
  // The default system prompt, for a model that has no template to hold it.
  std::string system;
  std::string date;  // If it is set, as YYYY-MM-DD, the templates take it for today.

  bool empty() const { return !standard && !tool_use; }
};

TemplateFiles read_template_files(const fs::path& model_folder);

}  // namespace graft::text

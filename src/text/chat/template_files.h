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

// What a model's folder holds for chats.
struct TemplateFiles {
  std::optional<TemplateSource> standard;  // The one named "default".
  std::optional<TemplateSource> tool_use;
  std::vector<std::pair<std::string, std::string>> tokens;  // Named special tokens: sep_token, image_token ...
  // Of a model that has no template to hold it, the system prompt of chats that have none.
  std::string system;

  bool empty() const { return !standard && !tool_use; }
};

TemplateFiles read_template_files(const fs::path& model_folder);

}  // namespace graft::text

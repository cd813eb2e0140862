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

// What a model's folder holds for chats.
struct TemplateFiles {
  std::optional<TemplateSource> standard;  // The one named "default".
  std::optional<TemplateSource> tool_use;
  std::vector<std::pair<std::string, std::string>> tokens;  // Named special tokens: sep_token, image_token ...
};

TemplateFiles read_template_files(const fs::path& model_folder);

}  // namespace graft::text

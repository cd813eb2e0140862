// How the commands read text: a model's tokenizer and template, and the data options.
#pragma once

#include "cli/options.h"
#include "data/dataset.h"
#include "model/config.h"

namespace graft::cli {

// Empty if the folder has no tokenizer.
std::optional<data::TextFormat> load_text_format(const fs::path& folder);

// Every token that the folder's files say ends a reply, and the one that its template closes a turn with.
std::vector<int32_t> stop_tokens(const fs::path& folder, const data::TextFormat& format);

struct DataOptions {
  std::vector<std::string> data;
  std::string columns;
  std::string train_on = "answers";
  std::optional<int64_t> max_length;

  void declare(Options& options);
  // Also resolves max_length.
  data::Dataset load(const std::vector<std::string>& sources, data::Split split, const model::Config& config,
                     const std::optional<data::TextFormat>& format, int threads);
};

}  // namespace graft::cli

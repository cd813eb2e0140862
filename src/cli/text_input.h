// How the commands read text: a model's tokenizer and template, and the data options.
#pragma once

#include "cli/options.h"
#include "data/dataset.h"
#include "model/config.h"

namespace graft::cli {

struct ModelText {
  std::optional<data::TextFormat> format;  // Empty without a tokenizer.
  fs::path folder;                         // Where it came from.
  std::vector<int32_t> stops;              // Every token that either folder says ends a reply or a turn.
};

// An adapter's own tokenizer and template win, unless that would lose the base's template. `adapter` may be empty.
ModelText load_model_text(const fs::path& base, const fs::path& adapter = {});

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

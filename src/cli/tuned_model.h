// The model that `eval` and `generate` run: a base, perhaps with an adapter.
#pragma once

#include "cli/compute.h"
#include "cli/text_input.h"
#include "model/schedule.h"

namespace graft::cli {

struct ModelOptions {
  std::string model;
  std::string adapter;
  std::string quantization;

  void declare(Options& options);
};

// A run remembers its base and whether that was quantised; the options, where given, overrule it.
struct TunedModel {
  TunedModel(const ModelOptions& options, const ops::Backend& backend);

  model::Decoder decoder;
  std::optional<data::TextFormat> format;
  std::vector<int32_t> stops;

  const data::TextFormat& text() const;  // Throws if there is no tokenizer.
};

}  // namespace graft::cli

// The model that `eval`, `generate` and `export` take: a base, perhaps with an adapter.
#pragma once

#include "cli/compute.h"
#include "cli/model_text.h"
#include "formats/peft.h"
#include "model/schedule.h"

namespace graft::cli {

struct ModelOptions {
  std::string model;
  std::string adapter;
  std::string quantization;
  bool allow_different_base = false;
  TextOptions text;

  void declare(Options& options);
};

// An adapter names its base and records whether that was quantised. The options, where given, overrule both.
struct ModelFolders {
  ModelFolders(const std::string& model, const std::string& named_adapter);

  // `config` is the base's, and `quantization` the option.
  bool is_nf4(const model::Config& config, const std::string& quantization) const;

  fs::path base_folder, adapter_folder;
  std::optional<formats::PeftAdapter> adapter;
};

struct TunedModel : ModelFolders {
  TunedModel(const ModelOptions& options, const ops::Backend& backend);

  fs::path text_folder;
  bool nf4 = false;
  model::Decoder decoder;
  std::optional<data::TextFormat> format;
  std::vector<int32_t> stops;

  const data::TextFormat& text() const;  // Throws if there is no tokenizer.

 private:
  std::shared_ptr<const TemporaryFolder> edited_text_;
};

}  // namespace graft::cli

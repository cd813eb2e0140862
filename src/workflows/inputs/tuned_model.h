// The model that `eval`, `generate` and `export` take: a base, perhaps with an adapter.
#pragma once

#include "formats/peft.h"
#include "model/schedule/schedule.h"
#include "model/weights/placing.h"
#include "workflows/inputs/compute.h"
#include "workflows/inputs/model_text.h"

namespace graft::workflows {

struct ModelSpec {
  std::string model;
  std::string adapter;
  std::string quantization;
  bool allow_different_base = false;
  TextSpec text;

  void declare(Options& options);
};

// An adapter names its base and records whether that was quantised. The options, where given, overrule both.
struct ModelFolders {
  ModelFolders(const std::string& model, const std::string& named_adapter);

  // Whether the base is to be in NF4. `config` is the base's, and `quantization` is the option of that name.
  bool is_nf4(const model::Config& config, const std::string& quantization) const;

  // Checks that the adapter is for this base, and loads it. The result is empty if there is no adapter.
  model::Adapter load_adapter(const ModelSpec& spec, const model::Decoder& base) const;

  // The folder that has a run.yaml, if the model is a run's result.
  const fs::path& run_folder() const { return peft ? adapter_folder : base_folder; }

  fs::path base_folder, adapter_folder;
  std::optional<formats::PeftAdapter> peft;
};

// The model with its adapter applied, quantised and placed on the backend's device.
struct TunedModel : ModelFolders {
  // `use.quantized` is ignored, since the spec and the adapter decide that.
  TunedModel(const ModelSpec& spec, const ops::Backend& backend, model::WeightUse use = {.read_once = true});

  fs::path text_folder;
  bool nf4 = false;
  model::Decoder decoder;
  model::Adapter adapter;  // It is empty for a whole model.
  std::optional<data::TextFormat> format;
  std::vector<int32_t> stops;

  int64_t vocabulary() const { return decoder.vocabulary_size(adapter); }
  const data::TextFormat& text() const;  // Throws if there is no tokenizer.

 private:
  std::shared_ptr<const TemporaryFolder> edited_text_;
};

}  // namespace graft::workflows

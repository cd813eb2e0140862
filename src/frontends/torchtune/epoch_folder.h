// torchtune's epoch_N folder.
#pragma once

#include "formats/peft.h"
#include "frontends/torchtune/config/recipe.h"
#include "workflows/run/plan.h"

namespace graft::torchtune {

class EpochWriter {
 public:
  // Reads what the epochs need from the base's folder, which may change or vanish during the run.
  explicit EpochWriter(const Recipe& recipe);

  // Every rank calls it. The first writes into `folder`, which must exist, and the others pass an empty path.
  // `adapter` lacks its tensors, and is null if the whole model trains.
  void write(const fs::path& folder, const workflows::ModelToTrain& model, const train::Trainer& trainer) const;

  // The size of a folder, for a model of this many parameters and an adapter of that many.
  int64_t bytes(int64_t model_parameters, int64_t adapter_parameters) const;

 private:
  void write_shards(const std::vector<formats::PlannedTensor>& tensors, const fs::path& folder) const;
  void write_adapter(formats::PeftAdapter adapter, const workflows::ModelToTrain& model, const fs::path& folder) const;

  const Recipe& recipe_;
  at::ScalarType type_;
  Json base_config_;
  std::map<std::string, std::string> file_of_tensor_;  // The base's index. Empty for a model in one file.
  std::map<std::string, std::string> base_files_;      // The contents of the files to copy, by name.
};

// Logs the sizes of a saved epoch's weights, as torchtune does.
void report_epoch(const fs::path& folder);

}  // namespace graft::torchtune

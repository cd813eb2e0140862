// Reads and tokenises data as a fine-tuning run would, without the model's weights.
#pragma once

#include "workflows/fine_tune/objective_spec.h"
#include "workflows/inputs/data_spec.h"
#include "workflows/inputs/model_text.h"

namespace graft::workflows {

struct PreviewSpec {
  std::string model;
  DataSpec data{.most_bad_rows_listed = SIZE_MAX};
  TextSpec text;
  ObjectiveSpec objective;
  std::vector<std::string> eval_data;
  std::optional<int64_t> threads;

  Options options();
};

struct DataPreview {
  data::Dataset training;
  ModelText text;       // Its tokenizer decodes the rows.
  std::string summary;  // The totals, the sources' shares, and any overlap with the validation data.
};

DataPreview preview_data(PreviewSpec spec);

}  // namespace graft::workflows

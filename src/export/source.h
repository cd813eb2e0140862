#pragma once

#include "formats/peft.h"
#include "model/decoder.h"
#include "model/rounding.h"

namespace graft::exporting {

// What is exported. Each target has a check, which needs only the names and shapes here and so can run before
// training, and a function that writes into an empty folder.
struct Source {
  const model::Decoder& decoder;        // With the adapter, on the base as it was trained against.
  const formats::PeftAdapter* adapter;  // Null for a whole model. It has been loaded, so it fits the base.
  fs::path base_folder;
  fs::path text_folder;  // Holds the tokenizer and the chat template used in training, if there are any.
  std::vector<int32_t> stops;
  bool trained_on_nf4 = false;
  model::Rounding rounding = model::Rounding::kStochastic;  // How a whole model's weights are rounded.
};

}  // namespace graft::exporting

#pragma once

#include "formats/peft.h"
#include "model/layers/decoder.h"
#include "model/weights/rounding.h"

namespace graft::exporting {

// What is exported. Each target has a check, which needs only the names and shapes here and so can run before
// training, and a function that writes into an empty folder.
struct Source {
  const model::Decoder& decoder;     // The base, as the adapter was trained against it.
  const model::Adapter& adapter;     // It is empty for a whole model.
  const formats::PeftAdapter* peft;  // What `adapter` was loaded from. Null for a whole model.
  fs::path base_folder;
  fs::path text_folder;  // Holds the tokenizer and the chat template used in training, if there are any.
  std::vector<int32_t> stops;
  bool trained_on_nf4 = false;
  model::Rounding rounding = model::Rounding::kStochastic;  // How a whole model's weights are rounded.
};

}  // namespace graft::exporting

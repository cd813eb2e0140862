// The files that go with a run's weights, in its folder and in every checkpoint.
#pragma once

#include <map>
#include <vector>

#include "base/files.h"

namespace graft::cli {

// Contents, by name within a folder.
using Files = std::map<fs::path, std::string>;

// Every file under the folder.
Files read_files(const fs::path& folder);

// They are held in memory from the start, so that a save doesn't depend on the model's folder or on $TMPDIR.
struct Companions {
  fs::path model_folder;  // Where the base model was when the run started.
  int64_t base_vocabulary = 0;
  Files of_model;  // The tokenizer, the chat template, generation_config.json, and a whole model's config.json.
  std::string run_yaml;
  std::string model_card;

  Files all(int64_t vocabulary) const;
};

}  // namespace graft::cli

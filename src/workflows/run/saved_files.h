// The files that go with a run's weights, in its folder and in every checkpoint.
#pragma once

#include <map>
#include <vector>

#include "base/files.h"

namespace graft::workflows {

// Files' contents, by their names within a folder.
using Files = std::map<fs::path, std::string>;

// Reads every file under the folder.
Files read_files(const fs::path& folder);

// The files are held in memory from the start, so that a save doesn't depend on the model's folder or on $TMPDIR.
struct SavedFiles {
  // The tokenizer, the chat template, generation_config.json, and a whole model's config.json.
  Files tokenizer_and_config;
  int64_t base_vocabulary = 0;  // The number of tokens before the run added any.
  int64_t vocabulary = 0;
  std::string run_yaml;
  std::string model_card;

  Files all() const;
};

// Writes the model's generation_config.json to `folder`, with these stop tokens.
void write_generation_config(const fs::path& model_folder, const std::vector<int32_t>& stops, const fs::path& folder);

}  // namespace graft::workflows

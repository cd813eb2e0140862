#include "cli/companions.h"

#include "base/json.h"

namespace graft::cli {

Files read_files(const fs::path& folder) {
  Files files;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) files[entry.path().lexically_relative(folder)] = read_file(entry.path());
  }
  return files;
}

Files Companions::all(int64_t vocabulary) const {
  const Json new_tokens = {{"num_new_tokens", vocabulary - base_vocabulary}, {"new_embedding_size", vocabulary}};
  Files files = of_model;
  files["added_tokens_info.json"] = new_tokens.dump(2) + "\n";
  files["README.md"] = model_card;
  files["run.yaml"] = run_yaml;
  return files;
}

}  // namespace graft::cli

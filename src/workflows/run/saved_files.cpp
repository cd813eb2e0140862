#include "workflows/run/saved_files.h"

#include "base/json.h"

namespace graft::workflows {

Files read_files(const fs::path& folder) {
  Files files;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) files[entry.path().lexically_relative(folder)] = read_file(entry.path());
  }
  return files;
}

Files SavedFiles::all() const {
  const Json new_tokens = {{"num_new_tokens", vocabulary - base_vocabulary}, {"new_embedding_size", vocabulary}};
  Files files = tokenizer_and_config;
  files["added_tokens_info.json"] = new_tokens.dump(2) + "\n";
  files["README.md"] = model_card;
  files["run.yaml"] = run_yaml;
  return files;
}

void write_generation_config(const fs::path& model_folder, const std::vector<int32_t>& stops, const fs::path& folder) {
  const fs::path generation_path = model_folder / "generation_config.json";
  Json generation = fs::exists(generation_path) ? read_json(generation_path) : Json::object();
  generation.erase("_from_model_config");  // With it, transformers may rebuild the file from config.json.
  if (!stops.empty()) generation["eos_token_id"] = stops.size() == 1 ? Json(stops[0]) : Json(stops);
  write_json(folder / "generation_config.json", generation);
}

}  // namespace graft::workflows

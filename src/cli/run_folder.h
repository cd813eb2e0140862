// A run's folder, apart from its weights and checkpoints: the lock, run.yaml, the metrics and what serving needs.
#pragma once

#include <optional>

#include "base/json.h"
#include "report/event_file.h"

namespace graft::cli {

// Throws an InputError if a run here would overwrite something. Touches nothing.
void check_output(const fs::path& folder, bool resume, bool has_checkpoints, bool continues_one);

// Throws an InputError if another run holds the folder. Any number of ranks may ask at once.
void check_not_in_use(const fs::path& folder);

// Holds the folder for one run, and creates it if need be. Removes the files that a killed run left half written.
class RunFolder {
 public:
  explicit RunFolder(const fs::path& folder);

  // Drops the lines after `step`, which a run that was cut off wrote after its last checkpoint.
  void start_metrics_after(int64_t step);
  void record(const Json& line);
  void sync_metrics();

 private:
  fs::path folder_;
  File lock_;
  std::optional<File> metrics_;
  std::optional<report::EventFile> events_;
};

// The model's generation_config.json, with these stop tokens.
void write_generation_config(const fs::path& model_folder, const std::vector<int32_t>& stops, const fs::path& folder);

// The files that go with the weights, in the run's folder and in every checkpoint.
struct Companions {
  fs::path text_folder;  // Where the tokenizer and the template came from.
  fs::path model_folder;
  std::vector<int32_t> stop_tokens;
  int64_t base_vocabulary = 0;
  std::string run_yaml;
  std::string model_card;

  void write(const fs::path& folder, int64_t vocabulary) const;
};

}  // namespace graft::cli

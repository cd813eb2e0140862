// A run's folder, apart from its weights and checkpoints: the lock, the metrics, and the checks that keep a run from
// overwriting anyone else's files.
#pragma once

#include <optional>

#include "base/json.h"
#include "report/event_file.h"
#include "workflows/run/saved_files.h"

namespace graft::workflows {

// Throws an InputError if the folder holds checkpoints or metrics that another program wrote.
void check_no_foreign_run(const fs::path& folder);

// Throws an InputError if the folder holds a run or a model that this one doesn't continue. Touches nothing.
void check_output(const fs::path& folder, bool resume, bool has_checkpoints, bool continues_one);

// Checks the folder of a run that starts from step 1. Throws an InputError if it has a file that one of `files` would
// replace, or that would be read as part of the result's tokenizer. `resume` allows what an earlier start left.
void check_files_are_free(const fs::path& folder, const Files& files, bool resume);

// Throws an InputError if another run holds the folder. Any number of ranks may ask at once.
void check_not_in_use(const fs::path& folder);

// Holds the folder for one run, and creates it if need be. Removes the files that a killed run left half written.
class RunFolder {
 public:
  // `written_before` has the checksums of the files of the checkpoint that the run continues, by name. A file in the
  // folder that doesn't match its checksum there is the user's.
  RunFolder(const fs::path& folder, Json written_before);

  // Writes the file, unless the user has edited the one that is there.
  void write_unless_edited(const fs::path& name, const std::string& bytes) const;
  // Writes a file that must describe this run. If the user has edited the one there, it is kept as NAME.edited.
  void replace(const fs::path& name, const std::string& bytes) const;

  // Opens metrics.jsonl for appending. It first drops the lines after `step`, which a killed run wrote after its last
  // checkpoint. With `validates_again`, it also drops that step's validation.
  void start_metrics_after(int64_t step, bool validates_again);
  void record(const Json& line);
  // Adds a line to completions.jsonl, which loses its later steps as metrics.jsonl does.
  void record_completions(const Json& line) const;
  void sync_metrics();

 private:
  bool would_lose_an_edit(const fs::path& name, const std::string& bytes) const;

  fs::path folder_;
  Json written_before_;
  File lock_;
  std::optional<File> metrics_;
  std::optional<report::EventFile> events_;
};

}  // namespace graft::workflows

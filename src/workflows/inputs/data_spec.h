// The options that say what data to read, and how.
#pragma once

#include "data/load.h"
#include "model/config.h"
#include "options/option.h"

namespace graft::workflows {

struct DataSpec {
  std::vector<std::string> sources;
  std::vector<std::string> weights;
  std::string columns;
  std::string prompt_template;
  std::string completion_template;
  std::string ignore_columns;
  std::string encoding;
  std::string train_on = "answers";
  std::optional<int64_t> max_length;
  bool skip_bad_rows = false;
  bool columns_are_remembered = false;  // See data::DatasetOptions::columns_are_optional.
  data::RowKind kind = data::RowKind::kAnswers;
  size_t most_bad_rows_listed = 20;

  // The sources are required, unless `help_if_optional` is given to describe them.
  void declare(Options& options, const std::string& help_if_optional = "");
  // Adds the sources' weights, for a workflow that samples rows at random.
  void declare_weights(Options& options);
  // Returns each source's share of the rows. The shares sum to 1; there are none if no weights were given.
  std::vector<double> shares() const;
  // Fills in the unset options for columns, templates and the encoding from the run.yaml in a run's folder.
  void remember(const fs::path& run);
  data::DatasetOptions dataset_options(data::Split split, const model::Config& config, int64_t vocabulary,
                                       int threads) const;
  // Reads and tokenises `paths`, and warns of the rows that were skipped as bad.
  data::Dataset load(const std::vector<std::string>& paths, data::Split split, const model::Config& config,
                     int64_t vocabulary, const std::optional<data::TextFormat>& format, int threads) const;
};

// Whether a source is a pipe. Training has read it to its end, and reading it again might block for ever.
bool is_stream(const std::string& source);

}  // namespace graft::workflows

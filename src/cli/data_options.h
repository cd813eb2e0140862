// The options that say what data to read, and how.
#pragma once

#include "cli/options.h"
#include "data/load.h"
#include "model/config.h"

namespace graft::cli {

struct DataOptions {
  std::vector<std::string> data;
  std::vector<std::string> data_weights;
  std::string columns;
  std::string prompt_template;
  std::string completion_template;
  std::string ignore_columns;
  std::string encoding;
  std::string train_on = "answers";
  std::optional<int64_t> max_length;
  bool skip_bad_rows = false;
  bool columns_are_remembered = false;  // See data::DatasetOptions::columns_are_optional.
  size_t most_bad_rows_listed = 20;

  void declare(Options& options);
  // For a command that draws rows at random.
  void declare_weights(Options& options);
  // Each source's share of the rows. They sum to 1, or are empty if none were given.
  std::vector<double> shares() const;
  // Gives the options that say how rows are read, where they are unset, the values in a run's folder.
  void remember(const fs::path& run);
  // Also lists the rows that were skipped as bad.
  data::Dataset load(const std::vector<std::string>& sources, data::Split split, const model::Config& config,
                     const std::optional<data::TextFormat>& format, int threads) const;
};

}  // namespace graft::cli

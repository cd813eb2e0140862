// Loads data files as token ids and labels, from the token cache if it has them.
#pragma once

#include "data/dataset.h"
#include "data/sources/sources.h"
#include "data/text_format.h"

namespace graft::data {

enum class TrainOn { kAnswers, kAll };

// What an objective needs of each row.
enum class RowKind {
  kAnswers,
  kPairs,             // A chosen and a rejected answer, in one example.
  kPairsWithPrompts,  // The same, with the prompt's tokens trained too.
  kJudgedAnswers,     // One answer that is good or bad. A pair makes two examples.
  kAnswersOrPrompts,  // A row that has no answer is a prompt.
  kPrompts,           // Any other columns are kept for the rewards.
};

constexpr bool is_pair(RowKind kind) { return kind == RowKind::kPairs || kind == RowKind::kPairsWithPrompts; }
constexpr bool is_preference(RowKind kind) { return is_pair(kind) || kind == RowKind::kJudgedAnswers; }

// An option that changes the result must be part of cache_key() in load.cpp.
struct DatasetOptions {
  std::string columns;  // "prompt=question,completion=answer"
  std::string prompt_template;
  std::string completion_template;
  // Whether those three apply only to files that have the columns that they name, as when a run remembered them.
  bool columns_are_optional = false;
  std::string ignore_columns;
  std::string encoding;
  TrainOn train_on = TrainOn::kAnswers;
  std::optional<int64_t> max_length;  // Longer rows are truncated.
  int64_t model_length = INT32_MAX;   // Without max_length, longer text is split and any other longer row is bad.
  int64_t vocabulary_size = 0;        // An id beyond the model's vocabulary is an error.
  bool skip_bad_rows = false;
  int threads = 1;
  Split split = Split::kTrain;  // The files to take from a folder whose files are named by split.
  fs::path cache;               // A folder, or empty for none.
  RowKind kind = RowKind::kAnswers;

  int64_t length_limit() const { return max_length.value_or(model_length); }
};

// `sources` are files, folders, globs and hf:// addresses. Throws an InputError for the first bad row that isn't
// skipped, and if no example is left. `format` may be null for a model without a tokenizer; only `input_ids` rows can
// then be read.
Dataset load_dataset(const std::vector<std::string>& sources, const TextFormat* format, const DatasetOptions& options);

}  // namespace graft::data

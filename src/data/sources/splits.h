// Data sets name their files by split. The same rule serves hub repositories and local folders.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace graft::data {

// What the data is wanted for.
enum class Split { kTrain, kValidation };

// What the words of a path say of its file, as `datasets` reads them. Whole words count, so "latest" is no test. The
// innermost name that tells decides, so "code_eval/train.jsonl" is for training; a name with both kinds is held out.
enum class Label { kNone, kTrain, kValidation, kTest };
Label label_of(std::string_view path);

inline bool is_held_out(Label label) { return label == Label::kValidation || label == Label::kTest; }

// The label of each of a data set's paths. Unlike label_of, a word counts only where it plainly marks a split, so
// "staff-training.jsonl" beside "billing.jsonl" is an ordinary file.
std::vector<Label> plain_labels(const std::vector<std::string>& paths);

// The paths that suit a split best: the train files, else the unlabelled; the validation files, else the test files.
// Empty if there are none of either. Shards of several such splits are an InputError that opens with `place`.
std::vector<std::string> paths_for(Split split, const std::vector<std::string>& paths, std::string_view place);

// Likewise among the names of a data set's splits, where "train" is not joined by "train_extra". It gives several only
// if they are unlabelled, as languages are, or if none has the usual name; the latter is for the user to settle.
std::vector<std::string> splits_for(Split split, const std::vector<std::string>& names);

// "train_sft" for "train_sft-00000-of-00003.parquet", the hub's name for a shard. Empty for any other name.
std::string split_of_shard(std::string_view file_name);

}  // namespace graft::data

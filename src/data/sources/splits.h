// Data sets name their files by split. The same rule serves hub repositories and local folders.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace graft::data {

// What the data is wanted for.
enum class Split { kTrain, kValidation };

// The split that the words of a path name, as `datasets` reads them. Only whole words count, so "latest" is not a test
// file. The innermost name with such a word decides, so "code_eval/train.jsonl" is for training. A name that has both a
// training word and a held-out word is held out.
enum class Label { kNone, kTrain, kValidation, kTest };
Label label_of(std::string_view path);

inline bool is_held_out(Label label) { return label == Label::kValidation || label == Label::kTest; }

// The label of each of a data set's paths. Unlike label_of, a word counts only where it plainly marks a split, so
// "staff-training.jsonl" beside "billing.jsonl" is an ordinary file.
std::vector<Label> plain_labels(const std::vector<std::string>& paths);

// Returns the paths that suit a split best, if any. For training those are the train files, or else the unlabelled
// ones. For validation they are the validation files, or else the test files. Shards of several such splits are an
// InputError that opens with `place`.
std::vector<std::string> paths_for(Split split, const std::vector<std::string>& paths, std::string_view place);

// Chooses in the same way among the names of a data set's splits. If there is a "train", "train_extra" is left out. It
// returns several names only if they are unlabelled, as languages are, or if none is the usual name. In the latter case
// the user must choose.
std::vector<std::string> splits_for(Split split, const std::vector<std::string>& names);

// Returns "train_sft" for "train_sft-00000-of-00003.parquet", the hub's name for a shard. Empty for any other name.
std::string split_of_shard(std::string_view file_name);

}  // namespace graft::data

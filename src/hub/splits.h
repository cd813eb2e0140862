// Data sets name their files by split. The same rule serves hub repositories and local folders.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace graft::hub {

// What data is wanted for.
enum class Split { kTrain, kValidation };

// What a path says of its file. Whole words count, so "latest" is no test. The innermost name that tells decides, so
// "code_eval/train.jsonl" is for training; a name with both kinds of word is held out.
enum class Label { kNone, kTrain, kValidation, kTest };
Label label_of(std::string_view path);

inline bool is_held_out(Label label) { return label == Label::kValidation || label == Label::kTest; }

// The paths that suit a split best: the train files, else the unlabelled; the validation files, else the test files.
// Empty if there are none of either.
std::vector<std::string> paths_for(Split split, const std::vector<std::string>& paths);

// "a, b, c, d and 3 more"
std::string a_few(const std::vector<std::string>& names);

}  // namespace graft::hub

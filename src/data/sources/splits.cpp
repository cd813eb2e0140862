#include "data/sources/splits.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <set>
#include <span>

#include "base/error.h"
#include "hub/address.h"
#include "hub/hub.h"

namespace graft::data {

namespace {

// What the name of one file or folder says about its split.
struct NameWords {
  Label label = Label::kNone;
  bool is_everyday_word = false;  // "training", "testing" and "evaluation" are also subjects that files are about.
  std::string rest;               // The words that name neither a split nor data in general.
};

NameWords words_of(std::string_view name) {
  static const std::map<std::string, Label> kSplitWords = {
      {"train", Label::kTrain},      {"training", Label::kTrain},        {"validation", Label::kValidation},
      {"valid", Label::kValidation}, {"val", Label::kValidation},        {"dev", Label::kValidation},
      {"eval", Label::kValidation},  {"evaluation", Label::kValidation}, {"test", Label::kTest},
      {"testing", Label::kTest}};
  static const std::set<std::string> kGeneralWords = {
      "",     "data",  "dataset", "set",     "split", "part",    "shard", "of",  "v",    "txt", "gz",
      "json", "jsonl", "ndjson",  "parquet", "arrow", "feather", "csv",   "tsv", "xlsx", "zst", "zstd"};
  NameWords words;
  std::string word;
  for (const unsigned char letter : std::string(name) + "/") {
    if (std::isalpha(letter) != 0) {
      word += static_cast<char>(std::tolower(letter));
      continue;
    }
    if (const auto found = kSplitWords.find(word); found == kSplitWords.end()) {
      if (!kGeneralWords.contains(word)) words.rest += word + " ";
    } else if (found->second >= words.label) {
      words.label = found->second;
      words.is_everyday_word = word == "training" || word == "testing" || word == "evaluation";
    }
    if (letter >= 0x80) words.rest += static_cast<char>(letter);
    word.clear();
  }
  return words;
}

// Returns the items that have the split's preferred label, or else those with its second choice.
std::vector<std::string> best_labelled(Split split, const std::vector<std::string>& items,
                                       const std::vector<Label>& labels) {
  const bool train = split == Split::kTrain;
  std::vector<std::string> chosen;
  for (const Label label : {train ? Label::kTrain : Label::kValidation, train ? Label::kNone : Label::kTest}) {
    for (size_t at = 0; at < items.size(); ++at) {
      if (labels[at] == label) chosen.push_back(items[at]);
    }
    if (!chosen.empty()) break;
  }
  return chosen;
}

}  // namespace

Label label_of(std::string_view path) {
  Label label = Label::kNone;
  for (const std::string_view name : hub::components(path)) {
    if (const Label of_name = words_of(name).label; of_name != Label::kNone) label = of_name;
  }
  return label;
}

std::vector<Label> plain_labels(const std::vector<std::string>& paths) {
  std::map<std::string, std::set<Label>> labels_by_rest;
  bool all_have_split_word = true;
  for (const std::string& path : paths) {
    const std::vector<std::string_view> names = hub::components(path);
    bool has_split_word = false;
    for (const std::string_view& name : names) {
      const NameWords words = words_of(name);
      if (words.label != Label::kNone || &name == &names.back()) labels_by_rest[words.rest].insert(words.label);
      has_split_word |= words.label != Label::kNone && !words.is_everyday_word;
    }
    all_have_split_word &= has_split_word;
  }

  // A name plainly marks a split if it says nothing else ("train-2.csv"), is a shard's, or has a counterpart that
  // differs only in that word, one of them being held out ("faq_train.csv" or "faq.csv", and "faq_test.csv").
  std::vector<Label> labels(paths.size(), Label::kNone);
  for (size_t at = 0; at < paths.size(); ++at) {
    for (const std::string_view name : hub::components(paths[at])) {
      const NameWords words = words_of(name);
      if (words.label == Label::kNone) continue;
      const std::set<Label>& alike = labels_by_rest.at(words.rest);
      const bool has_counterpart = alike.size() > 1 && std::ranges::any_of(alike, is_held_out);
      const bool says_nothing_else = words.rest.empty() && !words.is_everyday_word;
      if (says_nothing_else || has_counterpart || !split_of_shard(name).empty()) labels[at] = words.label;
    }
  }

  // Once it is plain that the files are named by split, the word counts in the other names too: "test_hard.csv".
  if (all_have_split_word || std::ranges::count(labels, Label::kTrain) > 0) {
    for (size_t at = 0; at < paths.size(); ++at) {
      if (labels[at] == Label::kNone) labels[at] = label_of(paths[at]);
    }
  }
  return labels;
}

std::vector<std::string> paths_for(Split split, const std::vector<std::string>& paths, std::string_view place) {
  std::vector<std::string> chosen = best_labelled(split, paths, plain_labels(paths));
  const auto labelled_split_of = [](const std::string& path) {
    const std::string name = split_of_shard(hub::components(path).back());
    return label_of(name) == Label::kNone ? "" : name;
  };
  std::set<std::string> names;
  for (const std::string& path : chosen) names.insert(labelled_split_of(path));
  names.erase("");
  if (names.size() < 2) return chosen;

  const std::vector<std::string> best = splits_for(split, {names.begin(), names.end()});
  const auto is_of_best = [&](const std::string& path) { return labelled_split_of(path) == best.front(); };
  if (best.size() > 1) {
    const std::string& path = *std::ranges::find_if(chosen, is_of_best);
    throw InputError("{0}: has several splits that could be meant ({1}); name the files of one, as in '{0}/{2}{3}-*'",
                     place, fmt::join(best, ", "), path.substr(0, path.rfind('/') + 1), best.front());
  }
  std::erase_if(chosen, [&](const std::string& path) {
    return !best.empty() && !labelled_split_of(path).empty() && !is_of_best(path);
  });
  return chosen;
}

std::vector<std::string> splits_for(Split split, const std::vector<std::string>& names) {
  std::vector<Label> labels(names.size());
  std::ranges::transform(names, labels.begin(), label_of);
  const std::vector<std::string> chosen = best_labelled(split, names, labels);
  for (const char* usual : {"train", "validation", "test"}) {
    if (std::ranges::find(chosen, usual) != chosen.end()) return {usual};
  }
  std::set<std::string> distinct(chosen.begin(), chosen.end());
  return {distinct.begin(), distinct.end()};
}

std::string split_of_shard(std::string_view file_name) {
  constexpr std::string_view kNumbering = "-00000-of-00000";
  const auto fits = [](char letter, char form) {
    return form == '0' ? letter >= '0' && letter <= '9' : letter == form;
  };
  const auto numbering = std::ranges::search(file_name, kNumbering, fits);
  return numbering.empty() ? "" : std::string(file_name.begin(), numbering.begin());
}

}  // namespace graft::data

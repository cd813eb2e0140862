#pragma once

#include <algorithm>
#include <cstdint>
#include <ranges>
#include <span>
#include <vector>

namespace graft::data {

inline constexpr int32_t kIgnored = -100;

// One row as it is trained. Most rows are one sequence. A chat whose template rewrites earlier turns is several, which
// start alike: the last is the trunk, and each of the others is a branch that holds only what it doesn't share with it.
// A row with several answers to one prompt, such as a preference pair, is held in the same way.
struct Example {
  struct Branch {
    int32_t begin = 0;   // In `ids`. It ends where the next begins. Its first token is never trained.
    int32_t shared = 0;  // How many of the trunk's tokens come before it.
    int32_t answer = 0;  // Which of the row's answers its trained tokens belong to.

    bool operator==(const Branch&) const = default;
  };

  std::vector<int32_t> ids;     // The trunk, and then each branch.
  std::vector<int32_t> labels;  // Unshifted: labels[i] is predicted from ids[0..i). labels[0] is always kIgnored.
  std::vector<Branch> branches;
  int32_t answer = 0;  // Which of the row's answers the trunk's trained tokens belong to.

  int64_t size() const { return static_cast<int64_t>(ids.size()); }
  int64_t trained_tokens() const { return size() - std::ranges::count(labels, kIgnored); }

  int64_t trunk_size() const { return branches.empty() ? size() : branches.front().begin; }
  int64_t end_of_branch(size_t index) const { return index + 1 < branches.size() ? branches[index + 1].begin : size(); }
  int64_t longest_sequence() const {
    int64_t longest = trunk_size();
    for (size_t index = 0; index < branches.size(); ++index)
      longest = std::max(longest, branches[index].shared + end_of_branch(index) - branches[index].begin);
    return longest;
  }

  int64_t trained_tokens_of(int32_t wanted) const {
    const auto count = [&](int64_t begin, int64_t end) {
      return end - begin - std::count(labels.begin() + begin, labels.begin() + end, kIgnored);
    };
    int64_t total = answer == wanted ? count(0, trunk_size()) : 0;
    for (size_t index = 0; index < branches.size(); ++index)
      total += branches[index].answer == wanted ? count(branches[index].begin, end_of_branch(index)) : 0;
    return total;
  }

  // Adds tokens [begin, end) of `other` at the end.
  void append(const Example& other, int64_t begin, int64_t end) {
    ids.insert(ids.end(), other.ids.begin() + begin, other.ids.begin() + end);
    labels.insert(labels.end(), other.labels.begin() + begin, other.labels.begin() + end);
  }
  // The first tokens of the trunk, with none of them trained.
  Example context(int64_t length) const {
    return {{ids.begin(), ids.begin() + length}, std::vector<int32_t>(length, kIgnored)};
  }
  // Each sequence that has a trained token, whole, with the trunk last. Every trained token is in exactly one.
  std::vector<Example> sequences() const {
    std::vector<Example> all;
    for (size_t index = 0; index < branches.size(); ++index) {
      all.emplace_back(context(branches[index].shared)).append(*this, branches[index].begin, end_of_branch(index));
      all.back().answer = branches[index].answer;
    }
    all.emplace_back(Example{.answer = answer}).append(*this, 0, trunk_size());
    std::erase_if(all, [](const Example& sequence) { return sequence.trained_tokens() == 0; });
    return all;
  }

  int64_t first_trained() const {
    return std::ranges::find_if(labels, [](int32_t label) { return label != kIgnored; }) - labels.begin();
  }
  // Adds a sequence that has a trained token. The first becomes the trunk, and each later one a branch.
  void add_sequence(const Example& sequence) {
    if (ids.empty()) {
      *this = sequence;
      return;
    }
    const int64_t same =
        std::ranges::mismatch(sequence.ids, std::span(ids).first(trunk_size())).in1 - sequence.ids.begin();
    // A branch holds the token from which its first trained token is predicted, even if the trunk has that too.
    const int64_t shared = std::min(same, sequence.first_trained() - 1);
    branches.push_back({static_cast<int32_t>(size()), static_cast<int32_t>(shared), sequence.answer});
    append(sequence, shared, sequence.size());
  }
  // Adds all the sequences of `other`, as the row's answer with this number.
  void add_answer(const Example& other, int32_t number) {
    for (Example& sequence : other.sequences() | std::views::reverse) {
      sequence.answer = number;
      add_sequence(sequence);
    }
  }
};

// The numbers of a preference row's answers. ORPO also learns the prompt, which then counts as one more.
enum PreferenceAnswer : int32_t { kChosen, kRejected, kLearnedPrompt, kPreferenceAnswers };

// The most tokens of one example that a micro-batch holds. An example with more is computed in several, each of which
// repeats the part of the trunk that its branches need. Twice the longest sequence keeps that repetition below half.
constexpr int64_t most_tokens_together(int64_t longest_sequence) {
  return std::max<int64_t>(2 * longest_sequence, 2048);
}

}  // namespace graft::data

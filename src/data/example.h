#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace graft::data {

inline constexpr int32_t kIgnored = -100;

// One row as it is trained. Most rows are one sequence. A chat whose template rewrites earlier turns is several, which
// start alike: the last is the trunk, and each of the others is a branch that holds only what it doesn't share with it.
struct Example {
  struct Branch {
    int32_t begin = 0;   // In `ids`. It ends where the next begins. Its first token is never trained.
    int32_t shared = 0;  // How many of the trunk's tokens come before it.

    bool operator==(const Branch&) const = default;
  };

  std::vector<int32_t> ids;     // The trunk, and then each branch.
  std::vector<int32_t> labels;  // Unshifted: labels[i] is predicted from ids[0..i). labels[0] is always kIgnored.
  std::vector<Branch> branches;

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
    for (size_t index = 0; index < branches.size(); ++index)
      all.emplace_back(context(branches[index].shared)).append(*this, branches[index].begin, end_of_branch(index));
    all.emplace_back().append(*this, 0, trunk_size());
    std::erase_if(all, [](const Example& sequence) { return sequence.trained_tokens() == 0; });
    return all;
  }
};

// The most tokens of one example that a micro-batch holds. An example with more is computed in several, each of which
// repeats the part of the trunk that its branches need. Twice the longest sequence keeps that repetition below half.
constexpr int64_t most_tokens_together(int64_t longest_sequence) {
  return std::max<int64_t>(2 * longest_sequence, 2048);
}

}  // namespace graft::data

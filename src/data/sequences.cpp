#include "data/sequences.h"

#include <ranges>

#include "base/checksum.h"
#include "data/dataset.h"

namespace graft::data {
namespace {

int64_t shared_length(const Example& left, const Example& right) {
  return std::ranges::mismatch(left.ids, right.ids).in1 - left.ids.begin();
}

// Gives `longer` the labels of `sequence`, if it starts with its tokens and doesn't train them already.
bool absorb(Example& longer, const Example& sequence) {
  if (shared_length(sequence, longer) < sequence.size() || longer.first_trained() < sequence.size()) return false;
  std::ranges::copy(sequence.labels, longer.labels.begin());
  return true;
}

// A prompt that ORPO learns is no answer.
std::vector<Example> answered_sequences(const Example& example) {
  std::vector<Example> sequences = example.sequences();
  std::erase_if(sequences, [](const Example& sequence) { return sequence.answer == kLearnedPrompt; });
  return sequences;
}

uint64_t prompt_checksum(const Example& sequence, int64_t answer_begin) {
  if (answer_begin <= 1) return checksum_of(sequence);
  return checksum({reinterpret_cast<const char*>(sequence.ids.data()), answer_begin * sizeof(int32_t)});
}

}  // namespace

Example join_sequences(std::vector<Example> sequences) {
  if (sequences.size() == 1) return std::move(sequences.front());
  std::vector<Example> distinct;  // The trunk, and then the others from last to first.
  for (Example& sequence : sequences | std::views::reverse) {
    if (std::ranges::none_of(distinct, [&](Example& longer) { return absorb(longer, sequence); }))
      distinct.push_back(std::move(sequence));
  }
  Example joined = distinct.front();
  for (const Example& sequence : distinct | std::views::drop(1) | std::views::reverse) joined.add_sequence(sequence);
  return joined;
}

Example answer_of(const Example& example, int32_t answer) {
  Example own;
  for (Example& sequence : example.sequences() | std::views::reverse) {
    if (std::exchange(sequence.answer, 0) == answer) own.add_sequence(sequence);
  }
  return own;
}

Example cut_to(const Example& example, int64_t length) {
  Example cut{.answer = example.answer};
  cut.append(example, 0, std::min(length, example.trunk_size()));
  for (size_t index = 0; index < example.branches.size(); ++index) {
    const auto [begin, shared, answer] = example.branches[index];
    const int64_t end = std::min(example.end_of_branch(index), begin + length - shared);
    const auto is_trained = [](int32_t label) { return label != kIgnored; };
    if (end <= begin || std::none_of(example.labels.begin() + begin, example.labels.begin() + end, is_trained))
      continue;
    cut.branches.push_back({static_cast<int32_t>(cut.size()), shared, answer});
    cut.append(example, begin, end);
  }
  return cut;
}

std::vector<Example> split_text(const Example& text, int64_t length, std::optional<int32_t> bos) {
  std::vector<Example> pieces;
  for (int64_t begin = 1; begin < text.size(); begin += length - 1) {
    Example piece{{bos.value_or(text.ids[begin - 1])}, {kIgnored}};
    piece.append(text, begin, std::min(text.size(), begin + length - 1));
    pieces.push_back(std::move(piece));
  }
  return pieces;
}

uint64_t first_prompt_checksum(const Example& example) {
  if (example.branches.empty()) return prompt_checksum(example, example.first_trained());
  return first_prompt_checksum(std::ranges::min(answered_sequences(example), {}, &Example::first_trained));
}

uint64_t last_prompt_checksum(const Example& example) {
  if (!example.branches.empty()) return last_prompt_checksum(answered_sequences(example).back());
  int64_t begin = example.size();
  if (example.trained_tokens() == 0) return prompt_checksum(example, begin);
  while (example.labels[begin - 1] == kIgnored) --begin;
  while (example.labels[begin - 1] != kIgnored) --begin;
  return prompt_checksum(example, begin);
}

}  // namespace graft::data

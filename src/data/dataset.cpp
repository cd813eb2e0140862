#include "data/dataset.h"

#include <numeric>

#include "base/checksum.h"
#include "base/error.h"
#include "data/sequences.h"

namespace graft::data {

std::optional<Dataset> Dataset::open(const std::shared_ptr<const TokenFile>& file, int64_t max_length) {
  std::optional<TokenFile::Index> index = file->check();
  if (!index) return std::nullopt;
  const auto take = [&](Entry entry) { return std::move((*index)[entry]); };
  Dataset dataset{.examples = {file, take(Entry::kExample)},
                  .reward_inputs = {file, take(Entry::kRewardInputs)},
                  .totals = index->totals,
                  .source_ends = index->examples_of_files,
                  .cut = {file, take(Entry::kCut)},
                  .dropped = {file, take(Entry::kDropped)},
                  .blank = {file, take(Entry::kBlank)},
                  .bad = {file, take(Entry::kBad)},
                  .max_length = max_length};
  std::partial_sum(dataset.source_ends.begin(), dataset.source_ends.end(), dataset.source_ends.begin());
  for (const uint64_t offset : take(Entry::kNotice))
    dataset.notices.push_back({file->entry_at(offset) == Entry::kWarning, file->text_at(offset)});
  return dataset;
}

Dataset Dataset::written_by(TokenWriter writer, int64_t max_length) {
  std::optional<Dataset> dataset = open(std::move(writer).finish(), max_length);
  if (!dataset) throw Error("the data's tokens were damaged as they were written; check the disk");
  return *std::move(dataset);
}

std::vector<int64_t> Dataset::source_sizes() const {
  std::vector<int64_t> sizes(source_ends.size());
  std::adjacent_difference(source_ends.begin(), source_ends.end(), sizes.begin());
  return sizes;
}

Dataset Dataset::side(PreferenceAnswer answer) const {
  TokenWriter writer;
  for (size_t row = 0; row < examples.size(); ++row) {
    if (const Example own = answer_of(examples[row], answer); own.size() > 0) writer.add_row(own, false, places()[row]);
  }
  Dataset one_side = written_by(std::move(writer), max_length);
  one_side.cut = cut;
  one_side.files = files;
  return one_side;
}

Dataset Dataset::take(const std::vector<bool>& marks) {
  Dataset taken{.examples = examples.where(marks, true), .max_length = max_length, .files = files};
  examples = examples.where(marks, false);
  taken.reward_inputs = reward_inputs.where(marks, true);
  reward_inputs = reward_inputs.where(marks, false);
  for (size_t& end : source_ends) end = std::count(marks.begin(), marks.begin() + static_cast<ptrdiff_t>(end), false);
  for (Dataset* part : {this, &taken}) {
    part->totals = {};
    for (const Example& example : part->examples)
      part->totals.add(example.size(), example.trained_tokens(), example.longest_sequence());
  }
  return taken;
}

uint64_t checksum_of(const Example& example, uint64_t seed) {
  for (const auto* values : {&example.ids, &example.labels})
    seed = checksum({reinterpret_cast<const char*>(values->data()), values->size() * sizeof(int32_t)}, seed);
  const auto add_answer = [&](int32_t answer) { seed = answer == 0 ? seed : checksum(std::to_string(answer), seed); };
  add_answer(example.answer);
  for (const auto [begin, shared, answer] : example.branches) {
    seed = checksum(fmt::format("{} {}", begin, shared), seed);
    add_answer(answer);
  }
  return seed;
}

}  // namespace graft::data

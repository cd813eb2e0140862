#include "workflows/fine_tune/training_data.h"

#include <array>
#include <cmath>

#include "base/checksum.h"
#include "base/error.h"
#include "base/plural.h"
#include "base/spelling.h"
#include "data/sequences.h"
#include "model/batch.h"
#include "train/sampler.h"

namespace graft::workflows {

namespace {

// Chooses up to `count` rows. Rows with the same checksum form a group, which is chosen whole or not at all. Groups are
// tried in the shuffled order of their first rows: `ranks` has each row's place in it. If none fits, the smallest is
// chosen. Returns a mark for each row.
std::vector<bool> choose_groups(const data::Dataset& dataset, uint64_t (*checksum_of)(const data::Example&),
                                const std::vector<int64_t>& ranks, int64_t count) {
  using Member = std::pair<uint64_t, int64_t>;  // A checksum and a row.
  std::vector<Member> members;
  members.reserve(ranks.size());
  for (const data::Example& example : dataset.examples) members.emplace_back(checksum_of(example), members.size());
  std::ranges::sort(members);
  const auto group_at = [&](int64_t first) {
    return std::ranges::equal_range(members, members[first].first, {}, &Member::first);
  };
  std::vector<int64_t> groups;  // The index in `members` of each group's first row.
  for (int64_t first = 0; first < std::ssize(members); first += std::ssize(group_at(first))) groups.push_back(first);
  std::ranges::sort(groups, {}, [&](int64_t first) { return ranks[members[first].second]; });

  std::vector<bool> marks(ranks.size());
  int64_t room = count;
  const auto mark = [&](int64_t first) {
    for (const Member& member : group_at(first)) marks[member.second] = true;
    room -= std::ssize(group_at(first));
  };
  for (auto group = groups.begin(); group != groups.end() && room > 0; ++group) {
    if (std::ssize(group_at(*group)) <= room) mark(*group);
  }
  if (room == count) mark(std::ranges::min(groups, {}, [&](int64_t first) { return group_at(first).size(); }));
  return marks;
}

uint64_t whole_row_checksum(const data::Example& example) { return data::checksum_of(example); }

}  // namespace

data::Dataset hold_out(data::Dataset& training, double share, uint64_t key) {
  const int64_t rows = std::ssize(training.examples);
  const int64_t count = std::max<int64_t>(1, std::llround(share * static_cast<double>(rows)));
  if (count >= rows)
    throw InputError("{} leaves none of the {} to train on", spell("eval-split", share), counted(rows, "row"));
  const std::vector<int64_t> ranks = train::permutation(rows, key);
  // Chats that start with the same prompt may repeat an answer, so rows are grouped by their first prompt. If that
  // can't split the data, as when every chat opens with "Hello", they are grouped by their last prompt, and then by the
  // whole row.
  for (const auto checksum_of : {data::first_prompt_checksum, data::last_prompt_checksum, whole_row_checksum}) {
    const std::vector<bool> marks = choose_groups(training, checksum_of, ranks, count);
    const int64_t marked = std::ranges::count(marks, true);
    const bool is_last_grouping = checksum_of == whole_row_checksum;
    const bool has_enough_rows = 4 * marked >= count;
    if (marked < rows && (is_last_grouping || has_enough_rows)) return training.take(marks);
  }
  throw InputError("{}: all {} rows are copies of one, so none is left to validate on", spell("eval-split", share),
                   rows);
}

DataSurvey survey(const data::Dataset& dataset, int64_t vocabulary) {
  const data::Example first = dataset.examples.empty() ? data::Example() : dataset.examples[0];
  DataSurvey found{.is_trained = std::vector<bool>(vocabulary), .shared_prefix = first.size()};
  std::vector<bool> used(vocabulary);
  uint64_t hash = 0;
  for (const data::Example& example : dataset.examples) {
    hash = data::checksum_of(example, hash);
    for (const int32_t id : example.ids) {
      if (used.at(id)) continue;
      used[id] = true;
      found.ids.push_back(id);
    }
    for (const int32_t label : example.labels) {
      if (label != data::kIgnored) found.is_trained.at(label) = true;
    }
    const std::array<model::Row, 2> pair = {{{&first}, {&example}}};
    found.shared_prefix = std::min(found.shared_prefix, model::common_prefix(pair));
    int64_t unshared = example.size();
    for (const data::Example::Branch& branch : example.branches) unshared += branch.shared;
    found.longest_unshared = std::max(found.longest_unshared, unshared);
    found.rejected_rows += example.answer == data::kRejected ? 1 : 0;
    if (example.trained_tokens() > 0) continue;
    ++found.prompts;
    found.prompt_tokens += example.size();
    found.longest_prompt = std::max(found.longest_prompt, example.size());
  }
  for (const std::string& inputs : dataset.reward_inputs) hash = checksum(inputs, hash);
  found.fingerprint = fmt::format("{:016x}", hash);
  return found;
}

}  // namespace graft::workflows

#include "model/batch.h"

#include <algorithm>

#include "base/random.h"

namespace graft::model {
namespace {

// How many of `row`'s tokens `first` already covers. One is always left, so that no segment is empty.
int64_t shared_tokens(const Row& first, const Row& row) {
  const int64_t most = std::min(needed_tokens(*first.example), needed_tokens(*row.example) - 1);
  const auto& ids = row.example->ids;
  return std::mismatch(ids.begin(), ids.begin() + most, first.example->ids.begin()).first - ids.begin();
}

}  // namespace

int64_t needed_tokens(const data::Example& example) {
  int64_t last = example.size() - 1;
  while (last > 1 && example.labels[last] == data::kIgnored) --last;
  return last;
}

Batch make_batch(std::span<const Row> rows, bool dropout) {
  std::vector<int64_t> ids, positions, noise, outputs, labels;
  Batch batch;
  for (const Row& row : rows) {
    const data::Example& example = *row.example;
    const int64_t begin = std::ssize(ids);
    const int64_t length = needed_tokens(example);
    const int64_t shared = dropout || begin == 0 ? 0 : shared_tokens(rows.front(), row);
    batch.segments.push_back({begin, length - shared, begin, 0, shared});
    for (int64_t position = 0; position < length; ++position) {
      if (example.labels[position + 1] != data::kIgnored) {
        outputs.push_back(position < shared ? position : begin + position - shared);
        labels.push_back(example.labels[position + 1]);
      }
      if (position < shared) continue;
      ids.push_back(example.ids[position]);
      positions.push_back(position);
      if (dropout) noise.push_back(static_cast<int64_t>(derive(row.noise_key, position) >> 32));
    }
  }
  batch.ids = at::tensor(ids);
  batch.positions = at::tensor(positions);
  if (dropout) batch.noise = at::tensor(noise);
  batch.outputs = at::tensor(outputs);
  batch.labels = at::tensor(labels);
  return batch;
}

// First fit, longest first.
std::vector<std::vector<Row>> cut_into_batches(std::vector<Row> rows, int64_t most_tokens, bool dropout) {
  std::ranges::stable_sort(rows, std::greater(), [](const Row& row) { return needed_tokens(*row.example); });
  std::vector<std::vector<Row>> batches;
  std::vector<int64_t> room;
  for (const Row& row : rows) {
    const int64_t length = needed_tokens(*row.example);
    const auto cost = [&](size_t batch) { return length - (dropout ? 0 : shared_tokens(batches[batch].front(), row)); };
    size_t batch = 0;
    while (batch < batches.size() && cost(batch) > room[batch]) ++batch;
    if (batch == batches.size()) {
      batches.push_back({row});
      room.push_back(most_tokens - length);
    } else {
      room[batch] -= cost(batch);
      batches[batch].push_back(row);
    }
  }
  return batches;
}

}  // namespace graft::model

#include "model/batch.h"

#include <algorithm>
#include <deque>

#include "base/random.h"

namespace graft::model {
namespace {

using Role = SharedPrefix::Role;

int64_t inputs(const Row& row, const Packing& packing) {
  return row.example->size() - (packing.ends_in_target ? 1 : 0);
}

// The index of the last trained token in [begin, end), or `begin` if there is none. Only those before it are inputs.
int64_t before_last_target(const data::Example& example, int64_t begin, int64_t end) {
  int64_t last = end - 1;
  while (last > begin && example.labels[last] == data::kIgnored) --last;
  return std::max(last, begin);
}

int64_t held_tokens(const Row& row, const Packing& packing) {
  return packing.whole_rows ? inputs(row, packing) : needed_tokens(*row.example);
}

// Consecutive rows that must be in one batch: those of one Row::group, or else a single row.
struct Unit {
  std::span<const Row> rows;
  int64_t tokens = 0;
};

template <class Count>
std::vector<Unit> longest_first(std::span<const Row> rows, const Count& tokens_of) {
  std::vector<Unit> units;
  for (size_t i = 0; i < rows.size(); ++i) {
    const bool continues = i > 0 && rows[i].group && rows[i].group == rows[i - 1].group;
    if (!continues) units.push_back({rows.subspan(i, 0)});
    Unit& unit = units.back();
    unit = {{unit.rows.data(), unit.rows.size() + 1}, unit.tokens + tokens_of(rows[i])};
  }
  std::ranges::stable_sort(units, std::greater(), &Unit::tokens);
  return units;
}

// First-fit decreasing bin packing. The first two bins leave room to hold the shared prefix.
std::vector<std::vector<Row>> pack(const std::vector<Row>& rows, const Packing& packing, int64_t prefix) {
  std::vector<std::vector<Row>> bins;
  std::vector<int64_t> room;
  for (const Unit& unit : longest_first(rows, [&](const Row& row) { return held_tokens(row, packing) - prefix; })) {
    const size_t bin = std::ranges::find_if(room, [&](int64_t left) { return left >= unit.tokens; }) - room.begin();
    if (bin == bins.size()) {
      bins.emplace_back();
      room.push_back(packing.most_tokens - (bin < 2 ? prefix : 0));
    }
    std::ranges::copy(unit.rows, std::back_inserter(bins[bin]));
    room[bin] -= unit.tokens;
  }
  return bins;
}

// Uses the smallest even number of bins in which the rows fit, or one for each unit if there are fewer units.
std::vector<std::vector<Row>> pack_in_pairs(const std::vector<Row>& rows, const Packing& packing) {
  const auto units_of = [&](const std::vector<Row>& some) {
    return longest_first(some, [&](const Row& row) { return held_tokens(row, packing); });
  };
  const auto fits = [&](const std::vector<Row>& bin) {
    const std::vector<Unit> units = units_of(bin);
    int64_t tokens = 0;
    for (const Unit& unit : units) tokens += unit.tokens;
    return units.size() == 1 || tokens <= packing.most_tokens;
  };
  const int64_t unit_count = std::ssize(units_of(rows));
  for (int64_t count = 2;; count += 2) {
    std::vector<std::vector<Row>> bins = divide_evenly(rows, std::min(count, unit_count));
    if (std::ranges::all_of(bins, fits)) return bins;
  }
}

// A batch's tensors, while they are being filled.
struct BatchColumns {
  // Adds tokens [begin, end) of the row. The first of them has this position.
  void add(const Row& row, int64_t begin, int64_t end, int64_t first_position, int32_t answer, const Packing& packing) {
    const data::Example& example = *row.example;
    int64_t origin = 0;
    for (int64_t at = begin; at < end; ++at) {
      const int64_t position = first_position + at - begin;
      if (at > 0 && example.ids[at - 1] == packing.documents.end_token) {
        if (packing.documents.reset_positions) origin = position;
        if (packing.documents.reset_attention) {
          segments.back().length -= end - at;
          segments.push_back({std::ssize(ids), end - at});
        }
      }
      if (at + 1 < example.size() && example.labels[at + 1] != data::kIgnored) {
        outputs.push_back(std::ssize(ids));
        labels.push_back(example.labels[at + 1]);
        output_rows.push_back(row.index);
        output_answers.push_back(answer);
      }
      ids.push_back(example.ids[at]);
      positions.push_back(position - origin);
      if (packing.dropout) dropout_seeds.push_back(static_cast<int64_t>(derive(row.dropout_seed, position) >> 32));
    }
  }

  void add_with_branches(const Row& row, const Packing& packing) {
    const data::Example& example = *row.example;
    const int64_t trunk_begin = std::ssize(ids);
    int64_t trunk_length = before_last_target(example, 0, example.trunk_size());
    for (const data::Example::Branch& branch : example.branches)
      trunk_length = std::max<int64_t>(trunk_length, branch.shared);
    if (trunk_length > 0) segments.push_back({trunk_begin, trunk_length});
    add(row, 0, trunk_length, 0, example.answer, packing);
    for (size_t index = 0; index < example.branches.size(); ++index) {
      const auto [begin, shared, answer] = example.branches[index];
      const int64_t end = before_last_target(example, begin, example.end_of_branch(index));
      segments.push_back({std::ssize(ids), end - begin, trunk_begin, shared});
      add(row, begin, end, shared, answer, packing);
    }
  }

  std::vector<int64_t> ids, positions, row_lengths, dropout_seeds, outputs, labels, output_rows, output_answers;
  std::vector<ops::Segment> segments;
};

// A batch that holds the prefix holds it as the start of its first row.
Batch make_batch(std::span<const Row> rows, const SharedPrefix& prefix, const Packing& packing) {
  BatchColumns columns;
  for (const Row& row : rows) {
    if (row.example->branches.empty()) {
      const int64_t length = held_tokens(row, packing);
      const int64_t shared = columns.ids.empty() && prefix.role != Role::kMiddle ? 0 : prefix.length;
      columns.segments.push_back({std::ssize(columns.ids), length - shared, 0, shared});
      columns.add(row, shared, length, shared, row.example->answer, packing);
    } else {
      columns.add_with_branches(row, packing);
    }
    const auto own = std::span(columns.positions).subspan(columns.row_lengths.size());
    columns.row_lengths.resize(columns.ids.size(),
                               packing.documents.reset_positions ? std::ranges::max(own) + 1 : inputs(row, packing));
  }
  Batch batch{.ids = at::tensor(columns.ids),
              .positions = at::tensor(columns.positions),
              .row_lengths = at::tensor(columns.row_lengths),
              .dropout_seeds = packing.dropout ? at::tensor(columns.dropout_seeds) : Tensor(),
              .segments = std::move(columns.segments),
              .outputs = at::tensor(columns.outputs),
              .labels = at::tensor(columns.labels),
              .output_rows = std::move(columns.output_rows),
              .output_answers = std::move(columns.output_answers),
              .temperature = packing.temperature,
              .prefix = prefix};
  batch.use(*packing.adapter);
  return batch;
}

// Returns examples of at most `most_tokens` that train the same tokens after the same context. The first has the
// trunk's labels, and the others as much of the trunk as their branches need.
std::vector<data::Example> split_by_branches(const data::Example& example, int64_t most_tokens) {
  std::vector<data::Example> pieces;
  for (size_t first = 0; first < example.branches.size();) {
    int64_t trunk_length = pieces.empty() ? example.trunk_size() : 0;
    size_t last = first;
    for (; last < example.branches.size(); ++last) {
      const int64_t needed = std::max<int64_t>(trunk_length, example.branches[last].shared);
      if (last > first && needed + example.end_of_branch(last) - example.branches[first].begin > most_tokens) break;
      trunk_length = needed;
    }
    data::Example piece = example.context(trunk_length);
    piece.answer = example.answer;
    if (pieces.empty()) std::copy_n(example.labels.begin(), trunk_length, piece.labels.begin());
    for (; first < last; ++first) {
      piece.branches.emplace_back(example.branches[first]).begin = static_cast<int32_t>(piece.size());
      piece.append(example, example.branches[first].begin, example.end_of_branch(first));
    }
    pieces.push_back(std::move(piece));
  }
  return pieces;
}

// Replaces each row whose branches can't be computed together by several, whose examples go in `storage`.
std::vector<Row> with_branches_fitted(const std::vector<Row>& rows, const Packing& packing,
                                      std::deque<data::Example>& storage) {
  std::vector<Row> fitted;
  for (const Row& row : rows) {
    const data::Example& example = *row.example;
    const int64_t most_tokens = std::max(packing.most_tokens, data::most_tokens_together(example.longest_sequence()));
    if (example.branches.empty() || (packing.shares_trunks && example.size() <= most_tokens)) {
      fitted.push_back(row);
      continue;
    }
    for (data::Example& piece : packing.shares_trunks ? split_by_branches(example, most_tokens) : example.sequences())
      fitted.emplace_back(row).example = &storage.emplace_back(std::move(piece));
  }
  return fitted;
}

}  // namespace

void Batch::use(const Adapter& adapter) { adapters = {{&adapter, {0, ids.numel()}, {0, outputs.numel()}}}; }

void Batch::upload(const ops::Backend& backend) {
  if (ids.device() == backend.device()) return;
  std::vector<int32_t> begins(segments.size() + 1, static_cast<int32_t>(ids.numel()));
  for (size_t i = 0; i < segments.size(); ++i) begins[i] = static_cast<int32_t>(segments[i].begin);
  bounds = at::tensor(begins);
  for (Tensor* tensor :
       {&ids, &positions, &row_lengths, &dropout_seeds, &bounds, &outputs, &labels, &pages.rows, &pages.table})
    *tensor = backend.upload(*tensor);
}

int64_t needed_tokens(const data::Example& example) {
  int64_t last = example.size() - 1;
  while (last > 1 && example.labels[last] == data::kIgnored) --last;
  return last;
}

int64_t common_prefix(std::span<const Row> rows) {
  const std::vector<int32_t>& first = rows.front().example->ids;
  int64_t length = std::ssize(first);
  for (const Row& row : rows) {
    const data::Example& example = *row.example;
    if (!example.branches.empty()) return 0;
    int64_t same = 0;
    length = std::min(length, example.size() - 1);
    while (same < length && example.ids[same] == first[same] && example.labels[same + 1] == data::kIgnored) ++same;
    length = same;
  }
  return length;
}

// The longest unit goes first, and each goes to the part that has the fewest tokens so far.
std::vector<std::vector<Row>> divide_evenly(const std::vector<Row>& rows, int64_t count) {
  std::vector<std::vector<Row>> parts(count);
  std::vector<int64_t> tokens(count);
  for (const Unit& unit : longest_first(rows, [](const Row& row) { return needed_tokens(*row.example); })) {
    const auto fewest = std::ranges::min_element(tokens);
    *fewest += unit.tokens;
    std::ranges::copy(unit.rows, std::back_inserter(parts[fewest - tokens.begin()]));
  }
  return parts;
}

std::vector<Batch> make_batches(std::vector<Row> rows, const Packing& packing) {
  if (rows.empty()) return {};
  std::deque<data::Example> pieces;
  rows = with_branches_fitted(rows, packing, pieces);
  SharedPrefix prefix{.length = packing.shares_prefix && packing.documents.end_token < 0 ? common_prefix(rows) : 0,
                      .keys_values = std::make_shared<SharedPrefix::KeysValues>()};
  std::vector<std::vector<Row>> bins =
      packing.in_pairs ? pack_in_pairs(rows, packing) : pack(rows, packing, prefix.length);
  const bool spans_batches = !packing.in_pairs && prefix.length > 0 && bins.size() > 2;
  // The second bin has room for the prefix, so it goes last.
  if (spans_batches) std::swap(bins[1], bins.back());
  std::vector<Batch> batches;
  for (size_t i = 0; i < bins.size(); ++i) {
    if (spans_batches) prefix.role = i == 0 ? Role::kFirst : i + 1 < bins.size() ? Role::kMiddle : Role::kLast;
    batches.push_back(make_batch(bins[i], prefix, packing));
  }
  return batches;
}

}  // namespace graft::model

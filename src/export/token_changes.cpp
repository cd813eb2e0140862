#include "export/token_changes.h"

#include <ATen/ops/constant_pad_nd.h>

#include "text/tokenizer/files/load.h"
#include "text/tokenizer/tokenizer.h"

namespace graft::exporting {
namespace {

constexpr int64_t kRowsAtOnce = 1024;

void insert_all(const Tensor& ids, std::set<int64_t>& into) {
  const Tensor plain = ids.contiguous();
  into.insert(plain.data_ptr<int64_t>(), plain.data_ptr<int64_t>() + plain.numel());
}

// A trainer may have loaded the base in any of these types, and saved a frozen table as it held it.
Tensor differing_rows(const Tensor& rows, const Tensor& base_rows) {
  Tensor differ = at::ones({rows.size(0)}, at::kBool);
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf})
    differ.logical_and_(rows.to(at::kFloat).ne(base_rows.to(type).to(at::kFloat)).any(1));
  return differ.nonzero().flatten();
}

// A table as the decoder uses it, and the base's.
struct Table {
  Tensor values;
  const model::TokenRows& rows;
  Tensor base;

  Tensor new_rows(int64_t vocabulary) const {
    const int64_t first = base.size(0);
    Tensor stored = values.slice(0, first);
    if (!rows.defined()) return stored;
    const Tensor is_new = rows.ids.ge(first);
    return at::constant_pad_nd(stored.to(at::kFloat), {0, 0, 0, vocabulary - values.size(0)})
        .index_copy(0, rows.ids.masked_select(is_new) - first, rows.values.index_select(0, is_new.nonzero().flatten()));
  }

  void find_differing(std::set<int64_t>& ids) const {
    const int64_t size = base.size(0);
    for (int64_t first = 0; first < size; first += kRowsAtOnce) {
      const int64_t end = std::min(first + kRowsAtOnce, size);
      insert_all(differing_rows(values.slice(0, first, end), base.slice(0, first, end)) + first, ids);
    }
    for (const Tensor& compared : {values, base}) formats::release_pages(compared);
  }
};

}  // namespace

TokenChanges token_changes(const Source& source, Training training) {
  const model::Decoder& base = source.decoder;
  const model::Adapter& adapter = source.adapter;
  const model::Vocabulary& vocabulary = base.vocabulary;
  const std::string embedding = vocabulary.embedding.name + ".weight";
  const std::string head = vocabulary.head.name + ".weight";
  const bool replaces = adapter.saves(embedding) || adapter.saves(head);
  const bool trains = training == Training::kAhead && (adapter.trains(embedding) || adapter.trains(head));
  // A packed table is expanded only if its values will be read.
  const auto values_of = [&](const ops::Weight& table) {
    return replaces || adapter.new_tokens > 0 ? table.dense() : table.values;
  };
  const Table input{values_of(vocabulary.embedding.under(adapter).weight), adapter.embedding_rows,
                    values_of(vocabulary.embedding.weight)};
  const Table output{values_of(vocabulary.head_under(adapter).weight), vocabulary.head_rows(adapter),
                     values_of(vocabulary.head_under(model::no_adapter()).weight)};
  TokenChanges changes{.replaces_table = replaces};
  if (trains) insert_all(at::arange(base.config.vocabulary), changes.older_ids);
  for (const Table& table : {input, output}) {
    const model::TokenRows& rows = table.rows;
    if (rows.defined()) insert_all(rows.ids.masked_select(rows.ids.lt(base.config.vocabulary)), changes.older_ids);
    if (replaces && !trains) table.find_differing(changes.older_ids);
  }
  if (adapter.new_tokens == 0) return changes;
  const auto rows_of = [&](const Table& table, const Tensor& converted) {
    return converted.defined() ? converted : table.new_rows(base.vocabulary_size(adapter));
  };
  changes.new_input_rows = rows_of(input, source.peft->new_input_rows);
  changes.new_output_rows = rows_of(output, source.peft->new_output_rows);
  return changes;
}

std::optional<std::string> added_token_among(const Source& source, const std::set<int64_t>& ids) {
  if (ids.empty() || !text::has_tokenizer(source.text_folder) || !text::has_tokenizer(source.base_folder)) return {};
  const auto tokenizer = text::Tokenizer::load(source.text_folder);
  const auto id = ids.lower_bound(text::Tokenizer::load(source.base_folder).size());
  if (id == ids.end() || *id >= tokenizer.size()) return {};
  return tokenizer.decode({static_cast<int32_t>(*id)});
}

}  // namespace graft::exporting

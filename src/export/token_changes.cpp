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

TokenChanges token_changes(const Source& source, const model::Decoder& base, Training training) {
  const model::Config& config = source.decoder.config;
  const model::Vocabulary& vocabulary = source.decoder.vocabulary;
  const auto has_table = [&](const std::set<std::string>& names) {
    return names.contains(config.names.tokens + ".weight") || names.contains(config.names.head + ".weight");
  };
  const bool overlaid = has_table(source.decoder.overlaid);
  const bool trains = training == Training::kAhead && has_table(source.decoder.overlaid_and_trained);
  const Table input{vocabulary.embedding.weight.values, vocabulary.embedding_rows,
                    base.vocabulary.embedding.weight.values};
  const Table output{vocabulary.head_in_use(config).weight.values, vocabulary.head_rows_in_use(config),
                     base.vocabulary.head_in_use(base.config).weight.values};
  TokenChanges changes{.replaces_table = overlaid};
  if (trains) insert_all(at::arange(base.config.vocabulary), changes.older_ids);
  for (const Table& table : {input, output}) {
    const model::TokenRows& rows = table.rows;
    if (rows.defined()) insert_all(rows.ids.masked_select(rows.ids.lt(base.config.vocabulary)), changes.older_ids);
    if (overlaid && !trains) table.find_differing(changes.older_ids);
  }
  if (config.vocabulary == base.config.vocabulary) return changes;
  const auto rows_of = [&](const Table& table, const Tensor& converted) {
    return converted.defined() ? converted : table.new_rows(config.vocabulary);
  };
  changes.new_input_rows = rows_of(input, source.adapter->new_input_rows);
  changes.new_output_rows = rows_of(output, source.adapter->new_output_rows);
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

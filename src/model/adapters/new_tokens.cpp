#include "model/adapters/new_tokens.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/isin.h>

#include <set>

#include "base/spelling.h"
#include "formats/weights_file.h"

namespace graft::model {
namespace {

constexpr int64_t kRowsAtOnce = 1024;

// This is a fraction of the median distance of a row from the mean. The ChatML markers of SmolLM2-135M lie within 0.03
// of a neighbour in the base model, and beyond 0.16 once instruction tuning has trained them.
constexpr double kCopyDistance = 0.1;
constexpr int64_t kComparedNeighbours = 2;  // This many on either side.

Tensor float_rows(const ops::Weight& table, const Tensor& ids) {
  return table.rows_at(ids.clamp(0, table.stored_rows() - 1));
}

Tensor mean_of_first_rows(const ops::Weight& table, int64_t count) {
  Tensor sum = at::zeros({table.stored_columns()}, at::kDouble);
  for (const Tensor& ids : at::arange(count).split(kRowsAtOnce)) sum += table.rows_at(ids).sum(0);
  return (sum / count).to(at::kFloat);
}

Tensor lengths(const Tensor& rows) { return rows.square().sum(1).sqrt(); }

// The rows that a table gains or starts to train, except for those in `existing`, with their starting values.
TokenRows starting_rows(const ops::Weight& table, const NewTokens& tokens, const TokenRows& existing = {}) {
  const int64_t first_new = std::min(tokens.first_new, table.stored_rows());
  std::set<int64_t> wanted(tokens.ids.begin(), tokens.ids.end());
  for (int64_t id = table.stored_rows(); id < tokens.vocabulary; ++id) wanted.insert(id);
  Tensor ids = at::tensor(std::vector(wanted.begin(), wanted.end()));
  if (existing.defined()) ids = ids.masked_select(at::isin(ids, existing.ids).logical_not());
  if (ids.numel() == 0) return {};
  const Tensor values =
      float_rows(table, ids).where(ids.lt(first_new).unsqueeze(1), mean_of_first_rows(table, first_new));
  formats::release_pages(table.values);
  return {ids, values};
}

Tensor grown(const Tensor& table, const NewTokens& tokens, const TokenRows& existing = {}) {
  const TokenRows rows = starting_rows(ops::Weight::of(table), tokens, existing);
  if (!rows.defined()) return table;
  const Tensor padded = at::constant_pad_nd(table.to(at::kFloat), {0, 0, 0, tokens.vocabulary - table.size(0)});
  formats::release_pages(table);
  return padded.index_copy_(0, rows.ids, rows.values);
}

void add_rows(TokenRows& rows, const ops::Weight& table, const NewTokens& tokens) {
  const TokenRows more = starting_rows(table, tokens, rows);
  if (!more.defined()) return;
  rows = rows.defined() ? TokenRows{at::cat({rows.ids, more.ids}), at::cat({rows.values, more.values})} : more;
}

std::vector<int64_t> as_list(const Tensor& ids) {
  return {ids.data_ptr<int64_t>(), ids.data_ptr<int64_t>() + ids.numel()};
}

}  // namespace

void add_tokens(Decoder& decoder, const NewTokens& tokens) {
  decoder.config.check_vocabulary(tokens.vocabulary);
  auto& [embedding, head] = decoder.vocabulary;
  embedding.weight = ops::Weight::of(grown(embedding.weight.values, tokens), /*transposed=*/true);
  if (!decoder.config.tied_head) head.weight.values = grown(head.weight.values, tokens);
  head.weight.out = decoder.config.vocabulary = tokens.vocabulary;
}

void add_tokens(Adapter& adapter, const Decoder& decoder, const NewTokens& tokens, formats::LoraConfig& config) {
  decoder.config.check_vocabulary(tokens.vocabulary);
  const auto& [embedding, head] = decoder.vocabulary;
  const auto path_of = [&](const Projection& table) { return decoder.config.names.loaded_name(table.name); };
  const auto weight_of = [&](const Projection& table) { return decoder.table_under(table, adapter).weight; };
  const auto trains_whole = [&](const Projection& table) { return config.saves(path_of(table)); };
  for (const Projection* table : {&embedding, &head}) {
    if (adapter.low_rank(table->name) == nullptr) continue;
    throw InputError("PEFT can't train new tokens' rows together with LoRA on {}; leave it out of the targets",
                     table->name);
  }
  if (trains_whole(embedding) != trains_whole(head) && weight_of(head).values.is_same(weight_of(embedding).values)) {
    throw InputError("{}: with new tokens, name both {} and {} or neither, since they are tied",
                     spell("modules-to-save"), embedding.name, head.name);
  }
  if (decoder.config.normalizes_embedding && !trains_whole(embedding)) {
    throw InputError(
        "PEFT drops this model's norm on its embeddings if only some of their rows train, as those of new "
        "or unlearned tokens would; add {}",
        spell("modules-to-save", "embed_tokens,lm_head"));
  }
  const auto grow = [&](const Projection& table, TokenRows& rows) {
    const auto own = adapter.replacements.find(table.name + ".weight");
    if (!trains_whole(table) || own == adapter.replacements.end()) return add_rows(rows, weight_of(table), tokens);
    own->second.value = grown(own->second.value, tokens, rows);
  };
  grow(embedding, adapter.embedding_rows);
  if (!decoder.vocabulary.is_tied(adapter) || adapter.head_rows.defined()) grow(head, adapter.head_rows);
  adapter.new_tokens = tokens.vocabulary - decoder.config.vocabulary;
  config.token_ids.clear();
  if (adapter.head_rows.defined()) config.token_ids[path_of(head)] = as_list(adapter.head_rows.ids);
  if (adapter.embedding_rows.defined())
    config.token_ids[adapter.head_rows.defined() ? path_of(embedding) : ""] = as_list(adapter.embedding_rows.ids);
}

std::vector<int64_t> untrained_tokens(const Decoder& decoder, const Adapter& adapter, std::span<const int64_t> ids) {
  const Projection& embedding = decoder.vocabulary.embedding;
  if (adapter.low_rank(embedding.name) != nullptr || adapter.trains(embedding.name + ".weight")) return {};
  const ops::Weight table = embedding.under(adapter).weight;
  const int64_t size = table.stored_rows();
  // A sample's mean is off by about 1 / sqrt(1024) of the usual distance from it.
  const Tensor sample = float_rows(table, at::arange(0, size, std::max<int64_t>(size / kRowsAtOnce, 1)));
  const Tensor mean = sample.mean(0);
  const Tensor usual = lengths(sample - mean).median();
  std::vector<int64_t> found;
  for (const Tensor& some : at::tensor(at::IntArrayRef(ids.data(), ids.size())).split(kRowsAtOnce)) {
    const Tensor rows = float_rows(table, some);
    Tensor suspect = lengths(rows).lt(0.05 * usual).logical_or(lengths(rows - mean).lt(0.1 * usual));
    for (int64_t offset = -kComparedNeighbours; offset <= kComparedNeighbours; ++offset) {
      const Tensor others = some + offset;
      const Tensor is_copy = lengths(rows - float_rows(table, others)).lt(kCopyDistance * usual);
      if (offset != 0) suspect = suspect.logical_or(is_copy.logical_and(others.ge(0)).logical_and(others.lt(size)));
    }
    if (adapter.embedding_rows.defined())
      suspect = suspect.logical_and(at::isin(some, adapter.embedding_rows.ids).logical_not());
    std::ranges::copy(as_list(some.masked_select(suspect)), std::back_inserter(found));
  }
  formats::release_pages(table.values);
  return found;
}

}  // namespace graft::model

#include "model/new_tokens.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/isin.h>

#include "formats/safetensors.h"

namespace graft::model {
namespace {

constexpr int64_t kRowsAtOnce = 1024;

// As a share of the median distance of a row from the mean. The ChatML markers of SmolLM2-135M lie within 0.03 of a
// neighbour in the base model, and beyond 0.16 once instruction tuning has trained them.
constexpr double kCopyDistance = 0.1;
constexpr int64_t kComparedNeighbours = 2;  // On either side.

Tensor rows_of(const Tensor& table, const Tensor& ids) {
  return table.index_select(0, ids.clamp(0, table.size(0) - 1)).to(at::kFloat);
}

Tensor mean_row(const Tensor& table) {
  Tensor sum = at::zeros({table.size(1)}, at::kDouble);
  for (const Tensor& rows : table.split(kRowsAtOnce)) sum += rows.to(at::kFloat).sum(0);
  return (sum / table.size(0)).to(at::kFloat);
}

Tensor lengths(const Tensor& rows) { return rows.square().sum(1).sqrt(); }

void grow(Projection& table, TokenRows& rows, bool whole, const NewTokens& tokens) {
  const Tensor values = table.weight.values;
  const int64_t first_new = std::min(tokens.first_new, values.size(0));
  std::set<int64_t> wanted(tokens.ids.begin(), tokens.ids.end());
  for (int64_t id = values.size(0); id < tokens.vocabulary; ++id) wanted.insert(id);
  Tensor ids = at::tensor(std::vector(wanted.begin(), wanted.end()));
  if (rows.defined()) ids = ids.masked_select(at::isin(ids, rows.ids).logical_not());
  if (ids.numel() == 0) return;
  const Tensor start =
      rows_of(values, ids).where(ids.lt(first_new).unsqueeze(1), mean_row(values.slice(0, 0, first_new)));
  if (whole) {
    const Tensor grown = at::constant_pad_nd(values.to(at::kFloat), {0, 0, 0, tokens.vocabulary - values.size(0)});
    table.weight = ops::Weight::of(grown.index_copy_(0, ids, start), table.weight.transposed);
  } else {
    rows = rows.defined() ? TokenRows{at::cat({rows.ids, ids}), at::cat({rows.values, start})} : TokenRows{ids, start};
  }
  formats::release_pages(values);
}

std::vector<int64_t> as_list(const Tensor& ids) {
  return {ids.data_ptr<int64_t>(), ids.data_ptr<int64_t>() + ids.numel()};
}

}  // namespace

void add_tokens(Decoder& decoder, const NewTokens& tokens, formats::LoraConfig* config) {
  auto& [embedding, head, embedding_rows, head_rows] = decoder.vocabulary;
  const auto whole = [&](const Projection& table) { return config == nullptr || config->saves(table.name); };
  if (embedding.adapter || head.adapter) {
    throw InputError("PEFT can't train new tokens' rows together with LoRA on {}; leave it out of the targets",
                     (embedding.adapter ? embedding : head).name);
  }
  if (whole(embedding) != whole(head) && head.weight.values.is_same(embedding.weight.values)) {
    throw InputError("--modules-to-save: with new tokens, name both {} and {} or neither, since they are tied",
                     embedding.name, head.name);
  }
  grow(embedding, embedding_rows, whole(embedding), tokens);
  if (!decoder.config.tied_head || head_rows.defined()) grow(head, head_rows, whole(head), tokens);
  decoder.config.vocabulary = tokens.vocabulary;
  if (config == nullptr) return;
  config->token_ids.clear();
  if (head_rows.defined()) config->token_ids[head.name] = as_list(head_rows.ids);
  if (embedding_rows.defined())
    config->token_ids[head_rows.defined() ? embedding.name : ""] = as_list(embedding_rows.ids);
}

std::vector<int64_t> untrained_tokens(const Decoder& decoder, std::span<const int64_t> ids) {
  const Vocabulary& vocabulary = decoder.vocabulary;
  if (vocabulary.embedding.adapter || decoder.overlaid_and_trained.contains(vocabulary.embedding.name + ".weight"))
    return {};
  const Tensor& table = vocabulary.embedding.weight.values;
  const int64_t size = table.size(0);
  // A sample's mean is off by about 1 / sqrt(1024) of the usual distance from it.
  const Tensor sample = rows_of(table, at::arange(0, size, std::max<int64_t>(size / kRowsAtOnce, 1)));
  const Tensor mean = sample.mean(0);
  const Tensor usual = lengths(sample - mean).median();
  std::vector<int64_t> found;
  for (const Tensor& some : at::tensor(at::IntArrayRef(ids.data(), ids.size())).split(kRowsAtOnce)) {
    const Tensor rows = rows_of(table, some);
    Tensor suspect = lengths(rows).lt(0.05 * usual).logical_or(lengths(rows - mean).lt(0.1 * usual));
    for (int64_t offset = -kComparedNeighbours; offset <= kComparedNeighbours; ++offset) {
      const Tensor others = some + offset;
      const Tensor is_copy = lengths(rows - rows_of(table, others)).lt(kCopyDistance * usual);
      if (offset != 0) suspect = suspect.logical_or(is_copy.logical_and(others.ge(0)).logical_and(others.lt(size)));
    }
    if (vocabulary.embedding_rows.defined())
      suspect = suspect.logical_and(at::isin(some, vocabulary.embedding_rows.ids).logical_not());
    std::ranges::copy(as_list(some.masked_select(suspect)), std::back_inserter(found));
  }
  formats::release_pages(table);
  return found;
}

}  // namespace graft::model

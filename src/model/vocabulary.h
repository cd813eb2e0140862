// The tables that have a row for each token: the input embedding and the head.
#pragma once

#include "model/config.h"
#include "model/linear.h"

namespace graft::model {

// Rows that replace a table's own or follow its last, so that a few can train while the table stays a frozen file.
struct TokenRows {
  Tensor ids;     // int64 [count]; undefined if there are none.
  Tensor values;  // f32 [count, hidden]

  bool defined() const { return ids.defined(); }
};

struct Vocabulary {
  // An embedding is a projection of one-hot vectors, stored transposed. That gives LoRA and DoRA on it PEFT's meaning.
  Projection embedding;
  Projection head;  // While config.tied_head, the embedding's weight is used in place of its own.
  TokenRows embedding_rows, head_rows;

  Projection head_in_use(const Config& config) const;
  const TokenRows& head_rows_in_use(const Config& config) const {
    return config.tied_head && !head_rows.defined() ? embedding_rows : head_rows;
  }
  // Whether the logits are one product with one matrix, which the fused loss needs.
  bool has_plain_head(const Config& config) const { return !head.adapter && !head_rows_in_use(config).defined(); }

  bool is_plain(const Config& config) const {
    return has_plain_head(config) && !embedding.adapter && !embedding_rows.defined();
  }
  bool is_sharded() const { return embedding.cut.side != Cut::Side::kNone; }

  Tensor embed(const Config& config, const parallel::Group& group, const Tensor& ids) const;
  // Before any scale or cap.
  Tensor logits(const Config& config, const ops::Backend& backend, const ops::Activation& x, const Tensor& noise) const;
};

// An embedding's rows, in f32 and with its adapter. The row `padding` takes no gradient.
Tensor look_up(const Projection& table, const Tensor& ids, int64_t padding = -1);

}  // namespace graft::model

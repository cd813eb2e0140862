// The tables that have a row for each token: the input embedding and the head.
#pragma once

#include "model/layers/linear.h"

namespace graft::model {

struct Vocabulary {
  // An embedding is a projection of one-hot vectors, stored transposed. That gives LoRA and DoRA on it PEFT's meaning.
  Projection embedding;
  Projection head;  // A tied head's weight has a shape but no values: use head_under.

  // An adapter unties the head by replacing its weight.
  bool is_tied(const Adapter& adapter) const {
    return !head.weight.values.defined() && adapter.replacement(head.name, ".weight") == nullptr;
  }
  AdaptedProjection head_under(const Adapter& adapter) const;
  const TokenRows& head_rows(const Adapter& adapter) const {
    return is_tied(adapter) && !adapter.head_rows.defined() ? adapter.embedding_rows : adapter.head_rows;
  }
  // Whether the logits are one product with one matrix, which the fused loss needs.
  bool has_plain_head(const Adapter& adapter) const {
    return adapter.low_rank(head.name) == nullptr && !head_rows(adapter).defined();
  }
  // Tables that have a low-rank update or token rows stay whole on every rank.
  bool can_be_sharded(const Adapter& adapter) const {
    return has_plain_head(adapter) && adapter.low_rank(embedding.name) == nullptr && !adapter.embedding_rows.defined();
  }
  bool is_sharded(const Adapter& adapter) const {
    return embedding.partition.is_sharded() && !adapter.has_whole_tables;
  }
  bool changes_embedding(const Adapter& adapter) const {
    return embedding.is_changed_by(adapter) || adapter.embedding_rows.defined();
  }
  bool replaces_head_weight(const Adapter& adapter) const {
    return adapter.replacement((is_tied(adapter) ? embedding : head).name, ".weight") != nullptr;
  }
  // Whether the adapter changes table_logits. Token rows don't.
  bool changes_head(const Adapter& adapter) const {
    return head.is_changed_by(adapter) || replaces_head_weight(adapter);
  }

  Tensor embed(const Pass& pass, const Adapter& adapter, const Tensor& ids) const;
  // The product with the head, for all of the vocabulary, before any scale or cap. The pass has one adapter.
  Tensor table_logits(const Pass& pass, const ops::Activation& x) const;
  // Puts the logits of the adapter's token rows in with those.
  Tensor with_token_rows(const Pass& pass, const Adapter& adapter, const Tensor& x, const Tensor& logits) const;
};

// Returns an embedding's rows in f32, with its low-rank update. The row `padding` takes no gradient.
Tensor look_up(const AdaptedProjection& table, const Tensor& ids, int64_t padding = -1);

}  // namespace graft::model

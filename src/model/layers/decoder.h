// A base model: embeddings, stages, a norm and a head. A schedule runs it, under the adapters that a batch names.
#pragma once

#include "formats/weights_file.h"
#include "model/layers/stage.h"
#include "model/layers/vocabulary.h"

namespace graft::model {

class FullySharded;

template <class Value>
struct BasicParameter {
  std::string name;  // The name under which it is saved.
  Value* tensor;
  bool decays;  // Whether weight decay applies. It doesn't to biases and norms.
  Split split;
  int64_t block = -1;      // -1 is outside the blocks.
  bool is_mapped = false;  // See BareParameter.
};
using Parameter = BasicParameter<Tensor>;
using ConstParameter = BasicParameter<const Tensor>;

// Where whole rows of logits are formed, this many rows keep them small, and still repay reading the head.
inline constexpr int64_t kLogitRows = 128;

struct Decoder {
  Config config;
  Vocabulary vocabulary;
  std::optional<Projection> positions;  // A learned embedding, in a model without RoPE.
  std::vector<Stage> stages;
  NormLayer final_norm;
  // What a saved model needs besides its parameters: its constants, and the tensors of ModuleNames::carried,
  // which are views of their files.
  formats::NamedTensors carried;
  at::ScalarType stored_type = at::kFloat;  // The type of the checkpoint's embedding, or bf16 if that is packed.
  // If it is set, the matrices are divided among the data-parallel ranks: see sharded/fully_sharded.h.
  std::shared_ptr<FullySharded> fully_sharded;

  int64_t vocabulary_size(const Adapter& adapter) const { return config.vocabulary + adapter.new_tokens; }
  Packing packing(const Adapter& adapter, int64_t most_tokens, bool training) const;

  Tensor embed(const Pass& pass) const;
  // The next two take the last stage's result, whose rows are the batch's outputs.
  // `x` is at most loss_chunk() of those rows, from the row `first` on. The batch must have one adapter.
  ops::TokenLosses losses(const Pass& outputs, const Tensor& x, int64_t first, const Tensor& weights = {}) const;
  // For each of the batch's adapter runs, returns [its outputs, its vocabulary], or nothing if it has no outputs.
  std::vector<Tensor> logits(const Pass& outputs, const Tensor& x) const;
  // The logits of such rows, [rows, vocabulary], which are differentiable.
  Tensor logits_of_rows(const Pass& outputs, const Tensor& x, int64_t first) const;
  // Whether the loss is fused, and nothing after the last stage trains.
  bool has_frozen_head(const Adapter& adapter) const;
  int64_t loss_chunk(const Adapter& adapter) const;

  // The projections in the blocks.
  std::vector<Projection*> projections();
  std::vector<const Projection*> projections() const;
  // The embedding, the head and any table of positions.
  std::vector<Projection*> tables();
  std::vector<const Projection*> tables() const;
  // A table's tensors under an adapter. Unlike Projection::under, it also works for a tied head.
  AdaptedProjection table_under(const Projection& table, const Adapter& adapter) const {
    return &table == &vocabulary.head ? vocabulary.head_under(adapter) : table.under(adapter);
  }

  std::vector<BareParameter*> bare_parameters();
  bool is_bare(const std::string& parameter) const;

  // The base's own parameters. Only loading them and full fine-tuning change them.
  std::vector<Parameter> parameters();
  // The parameters that are in use under an adapter: its replacements, and otherwise the base's.
  std::vector<ConstParameter> parameters(const Adapter& adapter) const;
};

}  // namespace graft::model

// The one linear layer: base weights in any encoding, frozen or trained, under any mix of adapters.
#pragma once

#include <string>

#include "model/layers/pass.h"
#include "model/partition.h"

namespace graft::model {

// A projection's tensors as one adapter has them.
struct AdaptedProjection {
  ops::Weight weight;
  Tensor bias;  // It may be undefined.
  std::optional<LowRank> low_rank;

  bool has_dora() const { return low_rank && low_rank->dora; }
  ops::LinearPart as_part() const;
  Tensor total_bias() const;  // The bias plus the scaled lora_bias. It may be undefined.
};

// One of the checkpoint's linear modules.
struct Projection {
  std::string name;
  ops::Weight weight;
  Tensor bias;  // It may be undefined.
  Partition partition;

  bool is_changed_by(const Adapter& adapter) const;
  AdaptedProjection under(const Adapter& adapter) const;
};

// PEFT adapts one linear layer of all the experts at once. Its A is [experts, rank, in] and its B is
// [out, rank, experts], each flattened to a matrix. Gate and up share their A.
struct ExpertStack {
  std::string name;  // Such as "model.layers.0.block_sparse_moe.experts.gate_up_proj".
  int64_t index = 0;
  int64_t experts = 0;
};

// Projections of one input (Q, K and V; gate and up), run as one product with their outputs side by side.
// It has two halves, `partial` and `finish`, so that the all-reduce of a row-parallel layer can come between them.
struct Linear {
  std::vector<Projection> parts;
  std::string bias_setting;          // The key of config.json that gives it biases, if the family has one.
  bool is_router = false;            // A router is never quantised, and PEFT adapts it as a bare parameter.
  std::optional<ExpertStack> stack;  // This is set if it belongs to an expert.
  bool is_saved_transposed = false;  // A checkpoint holds its weights as [in, out].
  // When decoding, its mixer multiplies by slices of its matrix, and never calls it. So a server holds it dense, and
  // doesn't pack its updates.
  bool is_absorbed = false;

  // The part that is linear in x and in the weights.
  Tensor partial(const Pass& pass, const ops::Activation& x, const ops::LinearOverlap* overlap = nullptr) const;
  // Applies DoRA's scale and the bias. It may change `sum` in place.
  ops::Activation finish(const Pass& pass, const Tensor& sum) const;
  ops::Activation operator()(const Pass& pass, const ops::Activation& x,
                             const ops::LinearOverlap* overlap = nullptr) const {
    return finish(pass, partial(pass, x, overlap));
  }

  // Multiplies each section of this layer's output by its factor. It does nothing if no factor differs from 1.
  ops::Activation with_scaled_sections(const Pass& pass, const ops::Activation& y,
                                       const std::vector<double>& factors) const;

  // These four leave out what the adapter has packed for serving.
  bool is_changed_by(const Adapter& adapter) const;
  std::vector<AdaptedProjection> under(const Adapter& adapter) const;
  Tensor bias_under(const Adapter& adapter) const;  // It is undefined if no part has a bias.
  Tensor gain_under(const Adapter& adapter) const;  // DoRA's. It is undefined if no part has one.

  int64_t width() const;
  // The partition of all the parts as one matrix.
  Partition partition() const;
  // The values a token that an adapter makes this layer store for the backward pass, on each of `ranks` ranks. DoRA
  // stores the output before its scale too, unless an activation follows that can apply the scale again.
  int64_t adapter_values(const Adapter& adapter, int64_t ranks, bool feeds_activation = false) const;
};

}  // namespace graft::model

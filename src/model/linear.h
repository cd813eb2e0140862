// The one linear layer: base weights in any format, frozen or trained, with their adapters.
#pragma once

#include <string>

#include "model/split.h"
#include "ops/backend.h"

namespace graft::model {

// A dropout in the module at `path`. It is off if there are no keys.
ops::Dropout dropout_at(std::string_view path, float probability, const Tensor& noise);

// LoRA adds scale * B A to a weight. DoRA then gives each row of the sum the length `magnitude`.
struct LowRank {
  Tensor a;  // [rank, in]
  Tensor b;  // [out, rank]
  double scale = 1;
  float dropout = 0;
  bool dora = false;
  Tensor magnitude;     // [out]. If undefined, Projection::refresh starts it at `row_lengths`.
  Tensor row_lengths;   // Of W + scale * B A, as of the last refresh. A constant to autograd, as in PEFT.
  Tensor base_squares;  // Of W's rows.
  Tensor bias;          // [out]: PEFT's lora_bias, which is scaled too. May be undefined.

  Tensor gain() const { return magnitude / row_lengths; }
};

// One of the checkpoint's linear modules.
struct Projection {
  std::string name;
  ops::Weight weight;
  Tensor bias;  // May be undefined.
  std::optional<LowRank> adapter;
  Cut cut;

  bool has_dora() const { return adapter && adapter->dora; }
  Tensor total_bias() const;  // With the adapter's. May be undefined.
  // Brings DoRA's row lengths up to date with A and B.
  void refresh(const ops::Backend& backend, const parallel::Group& group);
};

// Projections of one input (Q, K and V; gate and up), run as one product with their outputs side by side.
// It has two halves, so that a sum over ranks can come between them; it never communicates itself.
struct Linear {
  std::vector<Projection> parts;

  // Linear in x and in the weights.
  Tensor partial(const ops::Backend& backend, const ops::Activation& x, const Tensor& noise,
                 const ops::LinearOverlap* overlap = nullptr) const;
  // DoRA's scale, and the bias.
  ops::Activation finish(const ops::Backend& backend, const Tensor& sum) const;

  ops::Activation operator()(const ops::Backend& backend, const ops::Activation& x, const Tensor& noise) const {
    return finish(backend, partial(backend, x, noise));
  }
  int64_t width() const;
};

}  // namespace graft::model

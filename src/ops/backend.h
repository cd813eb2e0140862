// The operations that a decoder is made of. Activations are matrices [tokens, width] of the backend's type.
#pragma once

#include <string>

#include "kernels/recurrent.h"
#include "kernels/serving.h"
#include "kernels/types.h"
#include "ops/weight.h"
#include "parallel/group.h"

namespace graft::ops {

using kernels::Heads;
using kernels::Range;
using kernels::RecurrentHeads;
using kernels::Segment;

// A value that may be cheaper to work out again than to store until the backward pass.
struct Activation {
  using Recipe = std::function<Tensor()>;

  Activation(Tensor tensor, Recipe recipe = {}) : value(std::move(tensor)), recompute(std::move(recipe)) {}

  // Returns what a backward pass should hold on to in place of the value.
  Recipe keep() const {
    return recompute ? recompute : [stored = data_of(value)] { return stored; };
  }

  Tensor value;
  Recipe recompute;
};

// Lets a schedule start its all-reduces sooner. A backend may ignore any of it.
struct LinearOverlap {
  // If there is only one part, its result is computed in this many pieces, by output. Each is handed over as soon as it
  // is done, and the receiver must copy it to its `columns` of the result.
  int64_t pieces = 1;
  std::function<void(const Tensor& piece, const Tensor& columns)> on_piece;
  // Takes the work of adding to the weight's gradient, which nothing else in the backward pass waits for.
  std::function<void(std::function<void()>)> postpone;
};

// The factors of all the parts of a linear layer, in the activations' type, so that each direction takes one product.
struct JoinedFactors {
  Tensor a;  // [the sum of the ranks, in]: the parts' A, one below the other.
  Tensor b;  // [the sum of the outputs, the sum of the ranks]: their scale * B along the diagonal.
};

// x Wᵀ + scale * (x' Aᵀ) Bᵀ
struct LinearPart {
  Weight weight;
  Tensor a;  // [rank, in]; undefined without an adapter.
  Tensor b;  // [out, rank]
  double scale = 1;
  std::optional<Activation> adapter_input;  // This is x', if it differs from x.
  const LinearOverlap* overlap = nullptr;
  const JoinedFactors* joined = nullptr;  // What Backend::join_factors made of this part's layer, if it was called.
};

// One linear layer of all the experts. Its input's rows are sorted by expert.
struct GroupedLinear {
  Tensor ends;                               // int32 [experts], on the device: where each expert's rows end.
  std::vector<std::vector<Weight>> weights;  // Each expert's, whose outputs go side by side.
  // One LoRA for all the experts, as PEFT stacks it: A is [experts × rank, in] and B is [out, rank × experts]. They may
  // be undefined.
  Tensor a, b;
  double scale = 1;

  std::vector<int64_t> rows() const;  // Returns how many rows each expert has. It waits for the device.
};

// Where a mixture of experts sends its tokens. Each of a token's choices is one row of the experts' input.
struct Dispatch {
  Tensor tokens;  // int64 [rows]: each row's token.
  Tensor rows;    // int64 [tokens, choices]: each token's rows.
};

struct Norm {
  kernels::NormKind kind = kernels::NormKind::kRms;
  Tensor gain;
  Tensor bias;  // May be undefined.
  double epsilon = 0;
};

// The residual stream, and the norm of it that comes next, if that was worked out in the same pass.
struct Stream {
  Tensor x;
  Tensor normed;  // Outside any graph. May be undefined.
};

// Lets a norm share its passes over memory with the residual sums around it. A backend may ignore any of it.
struct Residual {
  Tensor normed;  // The norm's result, if add_norm has computed it already. It may be undefined.
  // Takes the gradient that the norm's input has had so far, which its own must then include. May be empty, and may
  // give an undefined tensor.
  std::function<Tensor()> take_gradient;
};

// Inverted dropout, by the counter-based rule of base/random.h.
struct Dropout {
  float probability = 0;
  uint32_t site = 0;         // Tells this dropout from the model's others.
  Tensor keys;               // int64 [tokens], each below 2^32.
  int64_t first_column = 0;  // The index of a shard's first column in the whole width.
};

struct Attention {
  Heads heads;
  std::vector<Segment> segments;
  double scale = 1;
  Dropout dropout;
  int64_t window = 0;  // The number of keys that a query sees, its own included. 0 means all of them.
  double cap = 0;      // The scores' soft cap: see soft_capped.
  Tensor bounds;       // int32 [segments + 1], on the device: where each begins, then the end. May be undefined.
  Tensor sinks;  // f32 [query heads]: a logit that joins each of a head's softmaxes but has no value. May be undefined.
  bool values_are_keys = false;  // Only for paged_attention: `qkv` and the cache then hold no separate values.
};

// What happens to the heads of queries and keys before attention: see Backend::head_norm and Backend::rope.
struct Rotation {
  Tensor rope_table;
  std::optional<Norm> query_norm, key_norm;  // It has both or neither.
};

// Where a batch's keys and values live in the cache. A segment's pages, in order, start at table[earlier_begin], and
// hold its earlier_length earlier tokens and then its own. Two segments may share a page that one of them fills.
struct Pages {
  Tensor rows;   // int64 [tokens]: each token's row of the cache.
  Tensor table;  // int64
};

// The rows along which an operation carries a state. In training, each segment starts from zeros. In decoding, segment
// i starts from states[slots[i]], which is then updated, and there is no gradient.
struct Recurrence {
  std::vector<Segment> segments;
  Tensor states;  // f32 [slots, the state's values]. It is undefined in training.
  std::vector<int64_t> slots;
};

// Rows of a batch that have the same adapter, and what it does to a linear layer's projections.
struct PatchedRows {
  Range rows;
  const Tensor* values = nullptr;
  std::span<const kernels::Patch> patches;
};

struct HeadLoss {
  double cap = 0;  // The logits' soft cap: see soft_capped.
  // The ranks that each have a shard of the head, or null. Labels then count from this rank's first row, and the
  // gradient of x is only this rank's term.
  const parallel::Group* shards = nullptr;
  Tensor weights;  // f32 [tokens]: each token's weight in the sum. If it is undefined, they are all 1.
};

struct TokenLosses {
  Tensor each;  // f32 [tokens]: the cross-entropies, unweighted and outside any graph.
  Tensor sum;   // Their weighted sum, which is differentiable.

  static TokenLosses of(const Tensor& losses, const HeadLoss& loss) {
    return {data_of(losses), (loss.weights.defined() ? losses * loss.weights : losses).sum()};
  }
};

// cap * tanh(x / cap), or x if the cap is 0.
inline Tensor soft_capped(const Tensor& x, double cap) { return cap == 0 ? x : (x / cap).tanh() * cap; }

// Flat f32 buffers of one size.
struct AdamWState {
  Tensor weights, gradients, mean, variance;
  // f32 [1], on the device: multiplies AdamWStep::gradient_scale, so that the host needn't wait for the gradient's
  // norm. NaN skips the step, and only zeroes the gradients. May be undefined.
  Tensor gradient_scale;
};

// Each method here is the operation's reference implementation: a few lines of ATen that run on any device and get
// their gradient from autograd. It is the specification, the tests' oracle, and what runs when the user asks for the
// reference kernels. A device's backend overrides the operations that it has kernels for.
class Backend {
 public:
  // Activations have this type and device. Vectors, adapters and trained weights are f32 whatever it is.
  explicit Backend(at::TensorOptions activations = at::kFloat) : activations_(activations) {}
  virtual ~Backend() = default;

  virtual std::string description() const;
  const at::TensorOptions& activations() const { return activations_; }
  at::Device device() const { return activations_.device(); }
  // Starts a small tensor on its way to the device, without waiting for the work that is queued there.
  Tensor upload(const Tensor& tensor) const;

  // Returns the parts' outputs side by side.
  virtual Tensor linear(const Activation& x, const std::vector<LinearPart>& parts) const;
  // x * scale + shift, column by column. One of the two may be undefined.
  virtual Activation scale_shift(const Tensor& x, const Tensor& scale, const Tensor& shift) const;
  // The same, with a result that the backward pass computes again from x's recipe.
  Activation recomputed_scale_shift(const Activation& x, const Tensor& scale, const Tensor& shift) const;
  virtual Activation norm(const Tensor& x, const Norm& norm) const;
  // f(x), or when gated f(left half) * right half. kClampedSwiglu has its own layout.
  virtual Activation activate(const Activation& x, kernels::Nonlinearity function, bool gated) const;
  virtual Activation dropout(const Activation& x, const Dropout& dropout) const;
  virtual Tensor add(const Tensor& a, const Tensor& b) const;
  // These two do what `add` and `norm` do, in a form that lets a backend fuse them.
  virtual Stream add_norm(const Tensor& a, const Tensor& b, const Norm& next) const;
  virtual Activation residual_norm(const Tensor& x, const Norm& norm, const Residual& residual) const;
  // Normalises each head of the queries and keys in packed Q, K, V.
  virtual Tensor head_norm(const Tensor& qkv, const Heads& heads, const Norm& query, const Norm& key) const;
  // Rotates the first n values of those heads. `rope_table` is [tokens, n]: cosines, then sines.
  virtual Tensor rope(const Tensor& qkv, const Heads& heads, const Tensor& rope_table) const;
  // The segments' earlier keys are rows of `earlier` (K and V side by side) if it is defined, or else of `qkv`.
  virtual Tensor attention(const Tensor& qkv, const Attention& attention, const Tensor& earlier) const;
  // Does what `head_norm`, `rope` and `attention` do in turn, in a form that lets a backend fuse them.
  virtual Tensor rotary_attention(Tensor qkv, const Rotation& rotation, const Attention& attention) const;
  // Joins matrices by their columns.
  virtual Activation side_by_side(const std::vector<Activation>& parts) const;
  // y[t] = Σ_j weight[:, 0, j] * x[t - (taps - 1) + j], channel by channel. The state is the last taps - 1 inputs.
  virtual Activation causal_convolution(const Tensor& x, const Tensor& weight, const Recurrence& recurrence) const;
  // The gated delta rule. Each head of Q and K is scaled to length 1, and Q is divided by sqrt(key size) too. Each
  // value head has a state S [key size, value size], and with that head's g and β, a token does
  //   S ← e^g S        S ← S + k (β (v - Sᵀk))ᵀ        o = Sᵀq
  // `log_decay` is g. It and `beta` are f32 [tokens, value heads].
  virtual Tensor delta_rule(const Activation& qkv, const Tensor& log_decay, const Tensor& beta,
                            const RecurrentHeads& heads, const Recurrence& recurrence) const;
  // Mamba-2's scan. Each value head has a state S [key size, value size], and with that head's g and Δ, a token does
  //   S ← e^g S + B (Δx)ᵀ        y = SᵀC + skip * x
  // `log_decay` is g and `step` is Δ. They are f32 [tokens, value heads], and `skip` is f32 [value heads].
  virtual Tensor state_space(const Activation& x_b_c, const Tensor& log_decay, const Tensor& step, const Tensor& skip,
                             const RecurrentHeads& heads, const Recurrence& recurrence) const;
  // Copies each token to its rows.
  virtual Activation dispatch(const Activation& x, const Dispatch& dispatch) const;
  virtual Tensor grouped_linear(const Activation& x, const GroupedLinear& layer) const;
  // `factors` is f32 [rows, 1].
  virtual Activation scale_rows(const Activation& x, const Tensor& factors) const;
  // Adds up each token's rows.
  virtual Tensor combine(const Tensor& x, const Dispatch& dispatch) const;
  // The cross-entropy of soft_capped(x Wᵀ) against the labels.
  virtual TokenLosses head_loss(const Tensor& x, const Weight& head, const Tensor& labels, const HeadLoss& loss) const;

  // The remaining operations have no gradient.

  // `linear` without adapters, for a batch that may have very few rows.
  virtual Tensor project(const Tensor& x, std::span<const Weight* const> weights) const;
  // The three steps of kernels::Patch. u is f32 [tokens, width], and zero where no patch writes; y changes in place.
  virtual Tensor shrink(const Tensor& x, std::span<const PatchedRows> runs, int64_t width) const;
  virtual void expand(const Tensor& u, std::span<const PatchedRows> runs, const Tensor& y) const;
  virtual void rescale(std::span<const PatchedRows> runs, const Tensor& y) const;
  // Stores the batch's keys and values in `cache`, [rows, 2 * key width], and attends to each segment's pages.
  virtual Tensor paged_attention(const Tensor& qkv, const Attention& attention, const Tensor& cache,
                                 const Pages& pages) const;

  // Uninitialised bytes on the device, for a buffer that is needed anew in every pass.
  virtual Tensor scratch(int64_t bytes) const;
  // Whether `linear` is faster with LinearPart::joined. If it is, join_factors makes that for each of some layers.
  virtual bool joins_factors() const { return false; }
  virtual std::vector<JoinedFactors> join_factors(std::span<const std::vector<LinearPart>> /*layers*/) const {
    return {};
  }

  // The bytes that each value of a frozen weight takes once it is prepared. Zeros if the backend prepares none.
  struct PreparedBytes {
    int64_t forward = 0;
    int64_t backward = 0;
  };
  virtual PreparedBytes prepared_bytes() const { return {}; }
  // A frozen weight that gives the same results faster. With `replaces_values` it serves `linear` alone, and otherwise
  // only its backward pass is prepared.
  virtual Weight prepare(Weight weight, bool /*replaces_values*/) const { return weight; }
  virtual Tensor row_squares(const Weight& weight) const;
  // bitsandbytes' NF4 with exact scales; see double_quantized.
  virtual Weight quantize_nf4(const Weight& weight) const;
  virtual Tensor sum_of_squares(const Tensor& values) const;  // The result is a double.
  // Takes one step, and zeroes the gradients.
  virtual void adamw(const kernels::AdamWStep& step, const AdamWState& state) const;

 private:
  at::TensorOptions activations_;
};

}  // namespace graft::ops

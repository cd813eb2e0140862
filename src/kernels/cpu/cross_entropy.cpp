#include "kernels/cpu/cross_entropy.h"

#include <cmath>
#include <limits>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/cross_entropy.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/matmul.h"
#include "kernels/cpu/vectors/widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {
namespace {

// d_x is Σ_v softmax_v W_v - W_label, which is attention over the vocabulary. So it is accumulated slice by slice with
// an online softmax, whose running maximum is `peak`. The label's own term is left out until the end and then added in
// single precision, because p - 1 suffers cancellation when the model is right.
struct RunningSoftmax {
  float peak = -std::numeric_limits<float>::infinity();
  float others = 0;  // Σ e^(logit - peak) over all logits but the label's.
  float label_logit = 0;
  // Converts what this rank accumulated under its own peak to the peak over all ranks.
  float rescale = 1;
};

// Adds a slice of logits to the online softmax, and replaces each with e^(logit - peak) times the soft cap's
// derivative. `label` is relative to the slice. Returns the factor by which earlier sums must be rescaled.
float absorb(RunningSoftmax& softmax, float* logits, int64_t count, int64_t label, float cap) {
  soft_cap(logits, count, cap);
  const float peak = std::max(softmax.peak, largest(logits, count));
  if (label >= 0 && label < count) {
    softmax.label_logit = logits[label];
    logits[label] = -std::numeric_limits<float>::infinity();
  }
  const float sum = sum_over(count, [&](auto lanes) HWY_ATTR {
    const V logit = lanes.load(logits);
    const V weight = exp_negative(hn::Sub(logit, splat(peak)));
    lanes.store(cap == 0 ? weight : hn::Mul(weight, soft_cap_slope(logit, cap)), logits);
    return weight;
  });
  const float correction = std::exp(softmax.peak - peak);
  softmax.peak = peak;
  softmax.others = softmax.others * correction + sum;
  return correction;
}

// Merges the softmaxes of the vocabulary's shards, with one all-reduce of the peaks and one of the sums.
void combine_ranks(const HeadLoss& head, std::span<RunningSoftmax> softmaxes) {
  const size_t tokens = softmaxes.size();
  std::vector<float> peaks(tokens), sums(2 * tokens);
  for (size_t t = 0; t < tokens; ++t) peaks[t] = softmaxes[t].peak;
  head.combine(peaks, true);
  for (size_t t = 0; t < tokens; ++t) {
    softmaxes[t].rescale = std::exp(softmaxes[t].peak - peaks[t]);
    sums[2 * t] = softmaxes[t].others * softmaxes[t].rescale;
    sums[2 * t + 1] = softmaxes[t].label_logit;
  }
  head.combine(sums, false);
  for (size_t t = 0; t < tokens; ++t) softmaxes[t] = {peaks[t], sums[2 * t], sums[2 * t + 1], softmaxes[t].rescale};
}

// Computes the loss of one chunk of tokens. With `d_logits`, which the weight's gradient needs, `logits` must be as
// wide as the vocabulary, and is left holding the logits' gradient.
void chunk_loss(const Context& context, const HeadLoss& head, Matrix logits, float* losses, Matrix d_x, bool d_logits) {
  const int64_t tokens = head.x.rows;
  const int64_t hidden = head.x.columns;
  std::vector<RunningSoftmax> softmaxes(tokens);
  for (int64_t first = 0; first < head.weight.rows; first += logits.columns) {
    const Stored weight = head.weight.slice_rows(first, std::min(logits.columns, head.weight.rows - first));
    const Matrix slice = logits.slice_columns(0, weight.rows);
    multiply(context, Product{slice, {{.a = head.x, .b = weight, .transpose_b = true, .arithmetic = head.forward}}});
    context.for_ranges(tokens, weight.rows, [&](int64_t begin, int64_t end) HWY_ATTR {
      for (int64_t t = begin; t < end; ++t) {
        const float correction = absorb(softmaxes[t], slice.row(t), weight.rows, head.labels[t] - first, head.cap);
        if (d_x.data != nullptr && first > 0 && correction != 1) scale_into(d_x.row(t), correction, hidden, d_x.row(t));
      }
    });
    if (d_x.data == nullptr) continue;
    for (int64_t at = 0; at < weight.rows; at += kSliceOfVocabulary) {
      const int64_t count = std::min(kSliceOfVocabulary, weight.rows - at);
      const Term term{.a = slice.slice_columns(at, count),
                      .b = weight.slice_rows(at, count),
                      .arithmetic = head.backward,
                      .prepared = head.prepared_backward.from_depth(first + at)};
      multiply(context, Product{d_x, {term}, first + at > 0});
    }
  }
  if (head.combine) combine_ranks(head, softmaxes);
  context.for_ranges(tokens, d_logits ? logits.columns : hidden, [&](int64_t begin, int64_t end) HWY_ATTR {
    const auto label_row = context.arena->make<float>(hidden);
    for (int64_t t = begin; t < end; ++t) {
      const auto [peak, others, label_logit, rescale] = softmaxes[t];
      const bool has_label = head.labels[t] >= 0 && head.labels[t] < head.weight.rows;
      const double total = others + std::exp(static_cast<double>(label_logit) - peak);
      losses[t] = static_cast<float>(std::log(total) + (static_cast<double>(peak) - label_logit));
      const auto inverse = static_cast<float>(1 / total);
      const float d_label = -others * (head.cap == 0 ? 1 : hn::GetLane(soft_cap_slope(splat(label_logit), head.cap)));
      if (d_x.data != nullptr) scale_into(d_x.row(t), rescale * inverse, hidden, d_x.row(t));
      if (d_logits) scale_into(logits.row(t), rescale * inverse, logits.columns, logits.row(t));
      if (!has_label) continue;
      if (d_x.data != nullptr) {
        with_reader(head.weight, [&](auto reader) HWY_ATTR {
          widen_into(reader, head.weight.offset + head.labels[t] * head.weight.stride, hidden, label_row.get());
        });
        add_into(label_row.get(), d_label * inverse, hidden, d_x.row(t));
      }
      if (d_logits) logits.row(t)[head.labels[t]] = d_label * inverse;
    }
  });
}

}  // namespace
}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::kernels::cpu {

HWY_EXPORT(chunk_loss);

namespace {

struct Chunk {
  int64_t tokens;
  int64_t logits;
};

// A frozen head takes many tokens at a time and a slice of the vocabulary, so that the logits stay in L3. The weight's
// gradient needs finished softmaxes, so a trained head takes the whole vocabulary and fewer tokens.
Chunk chunk_for(int64_t tokens, int64_t vocabulary, bool weight_gradient) {
  const int64_t most_tokens = weight_gradient ? 256 : 512;
  return {ceil_div(tokens, ceil_div(tokens, most_tokens)),
          weight_gradient ? vocabulary : std::min(vocabulary, kSliceOfVocabulary)};
}

}  // namespace

void head_loss(const Context& context, const HeadLoss& head, float* losses, Matrix d_x, Matrix d_weight) {
  const bool weight_gradient = d_weight.data != nullptr;
  const Chunk chunk = chunk_for(head.x.rows, head.weight.rows, weight_gradient);
  const int64_t stride = chunk.logits + 16;  // The padding keeps the rows of a tile in different cache sets.
  const auto buffer = context.arena->make<float>(chunk.tokens * stride);
  const ConstMatrix inputs = head.weighted_x.data != nullptr ? head.weighted_x : head.x;
  for (int64_t first = 0; first < head.x.rows; first += chunk.tokens) {
    const int64_t tokens = std::min(chunk.tokens, head.x.rows - first);
    HeadLoss part = head;
    part.x = head.x.slice_rows(first, tokens);
    part.labels += first;
    const Matrix logits{buffer.get(), tokens, chunk.logits, stride};
    HWY_DYNAMIC_DISPATCH(chunk_loss)(context, part, logits, losses + first,
                                     d_x.data != nullptr ? d_x.slice_rows(first, tokens) : d_x, weight_gradient);
    for (int64_t row = 0; weight_gradient && row < d_weight.rows; row += kSliceOfVocabulary) {
      const int64_t rows = std::min(kSliceOfVocabulary, d_weight.rows - row);
      const Term term{.a = logits.slice_columns(row, rows),
                      .transpose_a = true,
                      .b = Stored::of(inputs.slice_rows(first, tokens)),
                      .arithmetic = head.of_weight_gradient};
      multiply(context, Product{d_weight.slice_rows(row, rows), {term}, first > 0});
    }
  }
}

}  // namespace graft::kernels::cpu
#endif

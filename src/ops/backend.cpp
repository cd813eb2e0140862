// The reference implementations. A product with a weight is in the type of its input; all else is worked out in f32 and
// rounded once.
#include "ops/backend.h"

#include <ATen/ops/bucketize.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>

#include <cmath>
#include <limits>

#include "base/random.h"
#include "ops/collectives.h"
#include "ops/upload.h"

namespace graft::ops {
namespace {

Tensor low_word(const Tensor& x) { return x.bitwise_and(int64_t{0xffffffff}); }

Tensor mixed(Tensor x) {
  x = low_word(x.bitwise_xor(x.bitwise_right_shift(16)) * int64_t{kMixFirst});
  x = low_word(x.bitwise_xor(x.bitwise_right_shift(15)) * int64_t{kMixSecond});
  return x.bitwise_xor(x.bitwise_right_shift(15));
}

// Returns [heads, tokens, width] factors, each 0 or 1 / (1 - p).
Tensor dropout_factors(const Dropout& dropout, const Tensor& keys, int64_t heads, int64_t width) {
  const Tensor sites = mixed(low_word(at::arange(heads, keys.options()) + int64_t{dropout.site}));
  const Tensor row_keys = mixed(keys.view({1, -1, 1}).bitwise_xor(sites.view({-1, 1, 1})));
  const Tensor columns = at::arange(width, keys.options()) + dropout.first_column;
  const Tensor hashes = mixed(row_keys.bitwise_xor(low_word(columns * int64_t{kMixFirst})));
  return hashes.ge(int64_t{drop_threshold(dropout.probability)}).to(at::kFloat) / (1 - dropout.probability);
}

// Turns [tokens, heads * size] into f32 [heads, tokens, size].
Tensor by_head(const Tensor& x, int64_t size) { return x.to(at::kFloat).unflatten(1, {-1, size}).transpose(0, 1); }

// x Wᵀ
Tensor product(const Tensor& x, const Tensor& matrix) { return x.mm(matrix.to(x.scalar_type()).t()); }
Tensor product(const Tensor& x, const Weight& weight) {
  return product(x, weight.transposed ? weight.dense().t() : weight.dense());
}

}  // namespace

std::string Backend::description() const {
  const auto type = activations_.dtype().toScalarType();
  return fmt::format("reference kernels{}, {}", device().is_cpu() ? "" : " on " + device().str(),
                     type == at::kFloat  ? "fp32"
                     : type == at::kHalf ? "fp16"
                                         : "bf16");
}

Tensor Backend::upload(const Tensor& tensor) const { return ops::upload(tensor, device()); }

Tensor Backend::scratch(int64_t bytes) const { return at::empty({bytes}, activations_.dtype(at::kByte)); }

Tensor Backend::linear(const Activation& x, const std::vector<LinearPart>& parts) const {
  std::vector<Tensor> outputs;
  for (const LinearPart& part : parts) {
    Tensor y = product(x.value, part.weight);
    if (part.a.defined()) y = y + product(product(part.adapter_input.value_or(x).value, part.a), part.b) * part.scale;
    outputs.push_back(y);
  }
  return at::cat(outputs, 1);
}

Activation Backend::scale_shift(const Tensor& x, const Tensor& scale, const Tensor& shift) const {
  const Tensor scaled = scale.defined() ? x * scale : x;
  return (shift.defined() ? scaled + shift : scaled).type_as(x);
}

Activation Backend::recomputed_scale_shift(const Activation& x, const Tensor& scale, const Tensor& shift) const {
  return {scale_shift(x.value, scale, shift).value,
          [this, input = x.keep(), factors = data_of(scale), offsets = data_of(shift)] {
            return scale_shift(input(), factors, offsets).value;
          }};
}

Activation Backend::norm(const Tensor& x, const Norm& norm) const {
  const Tensor wide = x.to(at::kFloat);
  const Tensor centered = norm.kind == kernels::NormKind::kLayer ? wide - wide.mean(1, true) : wide;
  const Tensor unit = centered * (centered.square().mean(1, true) + norm.epsilon).rsqrt();
  return Backend::scale_shift(unit, norm.gain, norm.bias).value.type_as(x);
}

Activation Backend::activate(const Activation& x, kernels::Nonlinearity function, bool gated) const {
  using enum kernels::Nonlinearity;
  if (function == kClampedSwiglu) {
    const auto pairs = x.value.to(at::kFloat).unflatten(1, {-1, 2}).unbind(2);
    const Tensor gate = pairs[0].clamp_max(kernels::kSwigluLimit);
    const Tensor up = pairs[1].clamp(-kernels::kSwigluLimit, kernels::kSwigluLimit);
    return ((up + 1) * gate * (gate * kernels::kSwigluSharpness).sigmoid()).type_as(x.value);
  }
  const auto halves = x.value.to(at::kFloat).chunk(gated ? 2 : 1, 1);
  const Tensor y = function == kSilu       ? at::silu(halves[0])
                   : function == kGeluTanh ? at::gelu(halves[0], "tanh")
                                           : halves[0].relu().square();
  return (gated ? y * halves[1] : y).type_as(x.value);
}

Activation Backend::dropout(const Activation& x, const Dropout& dropout) const {
  if (dropout.probability == 0) return x;
  return (x.value * dropout_factors(dropout, dropout.keys, 1, x.value.size(1)).squeeze(0)).type_as(x.value);
}

Activation Backend::side_by_side(const std::vector<Activation>& parts) const {
  std::vector<Tensor> values(parts.size());
  std::ranges::transform(parts, values.begin(), &Activation::value);
  return at::cat(values, 1);
}

Tensor Backend::add(const Tensor& a, const Tensor& b) const { return a + b; }

Stream Backend::add_norm(const Tensor& a, const Tensor& b, const Norm& /*next*/) const { return {add(a, b)}; }

Activation Backend::residual_norm(const Tensor& x, const Norm& norm, const Residual& /*residual*/) const {
  return this->norm(x, norm);
}

Tensor Backend::head_norm(const Tensor& qkv, const Heads& heads, const Norm& query, const Norm& key) const {
  const auto parts = qkv.split_with_sizes({heads.query_width(), heads.key_width(), heads.key_width()}, 1);
  const auto normed = [&](const Tensor& x, const Norm& norm) {
    return Backend::norm(x.reshape({-1, heads.size}), norm).value.view(x.sizes());
  };
  return at::cat({normed(parts[0], query), normed(parts[1], key), parts[2]}, 1);
}

Tensor Backend::rope(const Tensor& qkv, const Heads& heads, const Tensor& rope_table) const {
  const int64_t rotated = heads.query_width() + heads.key_width();
  const int64_t half = rope_table.size(1) / 2;
  const auto x =
      qkv.slice(1, 0, rotated).unflatten(1, {-1, heads.size}).split_with_sizes({half, half, heads.size - 2 * half}, 2);
  const auto cos_sin = rope_table.unsqueeze(1).chunk(2, 2);
  const Tensor y = at::cat({x[0] * cos_sin[0] - x[1] * cos_sin[1], x[1] * cos_sin[0] + x[0] * cos_sin[1], x[2]}, 2);
  return at::cat({y.flatten(1).type_as(qkv), qkv.slice(1, rotated)}, 1);
}

Tensor Backend::attention(const Tensor& qkv, const Attention& attention, const Tensor& earlier) const {
  const Heads& heads = attention.heads;
  const Tensor earlier_rows = earlier.defined() ? earlier : qkv.slice(1, heads.query_width());
  // Narrowing to each segment in turn would make a gradient of the whole batch's size for each.
  std::vector<int64_t> lengths(attention.segments.size());
  std::ranges::transform(attention.segments, lengths.begin(), &Segment::length);
  const std::vector<Tensor> own_rows = qkv.split_with_sizes(lengths);
  std::vector<Tensor> outputs;
  for (const Segment& segment : attention.segments) {
    const Tensor& own = own_rows[outputs.size()];
    const Tensor q = by_head(own.slice(1, 0, heads.query_width()), heads.size);
    Tensor seen = own.slice(1, heads.query_width());
    if (segment.earlier_length > 0)
      seen = at::cat({earlier_rows.narrow(0, segment.earlier_begin, segment.earlier_length), seen});
    const auto kv = by_head(seen, heads.size).repeat_interleave(heads.query / heads.key_value, 0).chunk(2);
    Tensor visible =
        at::ones({segment.length, seen.size(0)}, q.options().dtype(at::kBool)).tril(segment.earlier_length);
    if (attention.window > 0) visible = visible.triu(segment.earlier_length + 1 - attention.window);
    const Tensor scores = soft_capped(q.bmm(kv[0].transpose(1, 2)) * attention.scale, attention.cap);
    Tensor logits = scores.masked_fill(visible.logical_not(), -std::numeric_limits<float>::infinity());
    if (attention.sinks.defined())
      logits = at::cat({logits, attention.sinks.view({-1, 1, 1}).expand({-1, segment.length, 1})}, 2);
    Tensor weights = logits.softmax(2).slice(2, 0, seen.size(0));
    if (attention.dropout.probability > 0) {
      const Tensor keys = attention.dropout.keys.narrow(0, segment.begin, segment.length);
      weights = weights * dropout_factors(attention.dropout, keys, heads.query, seen.size(0));
    }
    outputs.push_back(weights.bmm(kv[1]).transpose(0, 1).flatten(1));
  }
  return at::cat(outputs).type_as(qkv);
}

Tensor Backend::rotary_attention(Tensor qkv, const Rotation& rotation, const Attention& attention) const {
  if (rotation.query_norm && rotation.key_norm)
    qkv = head_norm(qkv, attention.heads, *rotation.query_norm, *rotation.key_norm);
  qkv = rope(qkv, attention.heads, rotation.rope_table);
  return this->attention(qkv, attention, {});
}

TokenLosses Backend::head_loss(const Tensor& x, const Weight& head, const Tensor& labels, const HeadLoss& loss) const {
  const Tensor logits = soft_capped(product(x, head).to(at::kFloat), loss.cap);
  if (loss.shards == nullptr)
    return TokenLosses::of(at::cross_entropy_loss(logits, labels, {}, at::Reduction::None), loss);
  const Tensor peaks = data_of(logits).amax(1, true);
  loss.shards->all_reduce_max(peaks);
  const Tensor nearest = labels.clamp(0, head.out - 1).unsqueeze(1);
  const Tensor chosen = reduce_from_shards(*loss.shards, logits.gather(1, nearest) * nearest.eq(labels.unsqueeze(1)));
  const Tensor total = reduce_from_shards(*loss.shards, (logits - peaks).exp().sum(1, true));
  return TokenLosses::of((total.log() + (peaks - chosen)).squeeze(1), loss);
}

Tensor Backend::row_squares(const Weight& weight) const { return weight.expanded().square().sum(1); }

Weight Backend::quantize_nf4(const Weight& weight) const {
  const int64_t count = weight.out * weight.in;
  const int64_t padding = kernels::round_up(count, kernels::kNf4Block) - count;
  const Tensor blocks = at::constant_pad_nd(weight.expanded().flatten(), {0, padding}).view({-1, kernels::kNf4Block});
  const Tensor scales = blocks.abs().amax(1, true);
  const Tensor divisors = scales.clamp_min(1e-38);
  const Tensor unit = blocks * divisors.reciprocal();
  if (padding > 0) unit[-1] = blocks[-1] / divisors[-1];  // bitsandbytes divides in a short last block.
  const Tensor table = ops::upload(at::tensor(at::ArrayRef<float>(kernels::kNf4Codes)), blocks.device());
  const Tensor pairs = at::bucketize(unit, (table.slice(0, 0, -1) + table.slice(0, 1)) / 2).view({-1, 2});
  const Tensor codes = (pairs.select(1, 0) * 16 + pairs.select(1, 1)).slice(0, 0, kernels::ceil_div(count, 2));
  return {codes.to(at::kByte), scales.flatten(), weight.out, weight.in};
}

Tensor Backend::sum_of_squares(const Tensor& values) const {
  Tensor sum = at::zeros({}, values.options().dtype(at::kDouble));
  for (const Tensor& piece : values.split(1 << 22)) sum += piece.to(at::kDouble).square().sum();
  return sum;
}

void Backend::adamw(const kernels::AdamWStep& step, const AdamWState& state) const {
  const Tensor scale = state.gradient_scale.defined() ? state.gradient_scale : state.weights.new_ones({1});
  const Tensor taken = scale.isfinite().to(at::kFloat);  // 1, or 0 for a step that is skipped.
  state.gradients.mul_(scale * step.gradient_scale).masked_fill_(taken.eq(0), 0);
  state.mean.lerp_(state.gradients, taken * (1 - step.beta1));
  state.variance.lerp_(state.gradients.square(), taken * (1 - step.beta2));
  const Tensor deviation =
      state.variance.sqrt().div_(std::sqrt(1 - std::pow(step.beta2, step.step))).add_(step.epsilon);
  state.weights.mul_(1 - taken * (step.lr * step.weight_decay));
  state.weights.addcdiv_(state.mean * taken, deviation, -step.lr / (1 - std::pow(step.beta1, step.step)));
  state.gradients.zero_();
}

}  // namespace graft::ops

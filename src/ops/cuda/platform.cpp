#include "ops/cuda/platform.h"

#include <ATen/ops/_efficient_attention_backward.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_grouped_mm.h>

namespace graft::ops::cuda {
namespace {

// Never reports a longest segment of 1. With that, flash attention's forward pass takes a decoding path, which stores
// its log-sum-exp in a layout that the backward pass doesn't expect.
int64_t flash_length(int64_t longest) { return std::max<int64_t>(longest, 2); }

std::optional<int64_t> keys_to_the_left(const Flash& flash) {
  return flash.window > 0 ? std::optional(flash.window - 1) : std::nullopt;
}

std::optional<int64_t> keys_to_the_right(const Flash& flash) {
  return flash.window > 0 ? std::optional<int64_t>(0) : std::nullopt;
}

// Describes the transpose of a matrix. A row-major matrix is the column-major storage of its transpose.
WideProduct::Operand transpose_of(const Tensor& given) {
  const Tensor x = given.dim() == 2 ? given.unsqueeze(0) : given;
  if (x.stride(2) == 1 && x.stride(1) >= x.size(2)) return {x, false, x.stride(1), x.stride(0)};
  if (x.stride(1) == 1 && x.stride(2) >= x.size(1)) return {x, true, x.stride(2), x.stride(0)};
  return {x.contiguous(), false, x.size(2), x.size(1) * x.size(2)};
}

// The memory-efficient kernel takes one batch of [1, tokens, heads, size], with a key and a value for each query head.
constexpr int64_t kCausalFromBottomRight = 2;

Tensor for_each_query_head(const Flash& flash, const Tensor& x) {
  return x.repeat_interleave(flash.q.size(1) / x.size(1), 1).unsqueeze(0);
}

std::optional<int64_t> window_of(const Flash& flash) {
  return flash.window > 0 ? std::optional(flash.window) : std::nullopt;
}

Flash::Result attend_without_flash(const Flash& flash, const std::optional<Tensor>& key_counts) {
  const auto [out, log_sums, seed, offset, most_queries, most_keys] = at::_efficient_attention_forward(
      flash.q.unsqueeze(0), for_each_query_head(flash, flash.k), for_each_query_head(flash, flash.v), /*bias=*/{},
      flash.query_bounds, flash.key_bounds, flash.most_queries, flash.most_keys, /*dropout_p=*/0,
      kCausalFromBottomRight, /*compute_log_sumexp=*/true, flash.scale, key_counts, window_of(flash));
  return {out.squeeze(0), log_sums, seed, offset};
}

std::tuple<Tensor, Tensor, Tensor> attend_backward_without_flash(const Flash& flash, const Flash::Result& result,
                                                                 const Tensor& d_out) {
  const auto [d_q, d_k, d_v, d_bias] = at::_efficient_attention_backward(
      d_out.unsqueeze(0), flash.q.unsqueeze(0), for_each_query_head(flash, flash.k),
      for_each_query_head(flash, flash.v), /*bias=*/{}, result.out.unsqueeze(0), flash.query_bounds, flash.key_bounds,
      flash.most_queries, flash.most_keys, result.log_sums, /*dropout_p=*/0, result.random_state, result.unused,
      kCausalFromBottomRight, /*bias_requires_grad=*/false, flash.scale, /*num_splits_key=*/{}, window_of(flash));
  const auto by_key_head = [&](const Tensor& x) { return x.squeeze(0).unflatten(1, {flash.k.size(1), -1}).sum(2); };
  return {d_q.squeeze(0), by_key_head(d_k), by_key_head(d_v)};
}

}  // namespace

// The transpose of the sum is rightᵀ leftᵀ.
WideProduct WideProduct::of(const Tensor& sum, const Tensor& left, const Tensor& right, double scale) {
  TORCH_INTERNAL_ASSERT(sum.is_contiguous() && sum.dtype() == at::kFloat && left.dtype() == right.dtype());
  TORCH_INTERNAL_ASSERT(left.size(-2) == sum.size(-2) && left.size(-1) == right.size(-2) &&
                        right.size(-1) == sum.size(-1));
  const int64_t m = sum.size(-1), n = sum.size(-2);
  return {
      sum.numel() / (m * n),    m, n, left.size(-1), transpose_of(right), transpose_of(left), {sum, false, m, m * n},
      static_cast<float>(scale)};
}

Tensor Platform::grouped_product(const Tensor& a, const Tensor& b, const Tensor& ends) const {
  return at::_grouped_mm(a, b, ends);
}

Flash::Result Platform::attend(const Flash& flash) const {
  const auto key_counts = flash.key_counts.defined() ? std::optional(flash.key_counts) : std::nullopt;
  if (!has_flash) return attend_without_flash(flash, key_counts);
  const auto [out, log_sums, random_state, unused, mask] = at::_flash_attention_forward(
      flash.q, flash.k, flash.v, flash.query_bounds, flash.key_bounds, flash_length(flash.most_queries),
      flash_length(flash.most_keys), /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false,
      std::optional(flash.scale), keys_to_the_left(flash), keys_to_the_right(flash), key_counts);
  return {out, log_sums, random_state, unused};
}

std::tuple<Tensor, Tensor, Tensor> Platform::attend_backward(const Flash& flash, const Flash::Result& result,
                                                             const Tensor& d_out) const {
  if (!has_flash) return attend_backward_without_flash(flash, result, d_out);
  return at::_flash_attention_backward(
      d_out, flash.q, flash.k, flash.v, result.out, result.log_sums, flash.query_bounds, flash.key_bounds,
      flash_length(flash.most_queries), flash_length(flash.most_keys), /*dropout_p=*/0, /*is_causal=*/true,
      result.random_state, result.unused, flash.scale, keys_to_the_left(flash), keys_to_the_right(flash));
}

}  // namespace graft::ops::cuda

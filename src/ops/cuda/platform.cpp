#include "ops/cuda/platform.h"

#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/mm.h>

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

}  // namespace

Tensor Platform::wide_product(const Tensor& a, const Tensor& b) const { return at::mm(a, b, at::kFloat); }

Flash::Result Platform::attend(const Flash& flash) const {
  const auto key_counts = flash.key_counts.defined() ? std::optional(flash.key_counts) : std::nullopt;
  const auto [out, log_sums, random_state, unused, mask] = at::_flash_attention_forward(
      flash.q, flash.k, flash.v, flash.query_bounds, flash.key_bounds, flash_length(flash.most_queries),
      flash_length(flash.most_keys), /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false,
      std::optional(flash.scale), keys_to_the_left(flash), keys_to_the_right(flash), key_counts);
  return {out, log_sums, random_state, unused};
}

std::tuple<Tensor, Tensor, Tensor> Platform::attend_backward(const Flash& flash, const Flash::Result& result,
                                                             const Tensor& d_out) const {
  return at::_flash_attention_backward(
      d_out, flash.q, flash.k, flash.v, result.out, result.log_sums, flash.query_bounds, flash.key_bounds,
      flash_length(flash.most_queries), flash_length(flash.most_keys), /*dropout_p=*/0, /*is_causal=*/true,
      result.random_state, result.unused, flash.scale, keys_to_the_left(flash), keys_to_the_right(flash));
}

}  // namespace graft::ops::cuda

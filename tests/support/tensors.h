// Random tensors, and a comparison of tensors, for tests.
#pragma once

#include <ATen/Context.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include "ops/tensor.h"

namespace graft::testing {

inline Tensor random(at::IntArrayRef shape, double deviation = 1) { return at::randn(shape) * deviation; }

inline int64_t random_size(int64_t least, int64_t most) { return at::randint(least, most + 1, {}).item<int64_t>(); }

// Passes if the largest difference is at most `tolerance` times the largest expected magnitude. NaN fails.
inline ::testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected, double tolerance) {
  if (!actual.defined() || actual.sizes() != expected.sizes())
    return ::testing::AssertionFailure() << "the shapes differ";
  const auto error = (actual - expected).abs().max().item<double>();
  const auto size = expected.abs().max().item<double>();
  if (error <= tolerance * size) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "off by " << error << " in values up to " << size;
}

}  // namespace graft::testing

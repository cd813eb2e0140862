// The fixture that compares each CPU kernel with its reference, in values and gradients, on seeded ragged sizes, on
// each SIMD target that this machine has, and on an odd number of threads too.
#pragma once

#include <ATen/Parallel.h>
#include <hwy/targets.h>

#include <cmath>

#include "kernels/cpu/simd.h"
#include "ops/cpu/backend.h"
#include "support/tensors.h"

namespace graft::ops {

using kernels::Nonlinearity;
using testing::is_close;
using testing::random;
using testing::random_size;
using Inputs = std::vector<Tensor>;
using Operation = std::function<Tensor(const Backend&, const Inputs&)>;

inline constexpr double kRounding = 2e-5;
inline constexpr double kInt16Error = 1e-3;  // bf16 operands would be off by about 4e-3 here.

inline constexpr double kInt8Error = 3e-2;
inline constexpr double kBf16Error = 1e-2;

inline double tolerance_of(Precision precision, bool is_gradient) {
  if (precision == Precision::kFp32) return kRounding;
  if (precision == Precision::kBf16) return kBf16Error;
  return precision == Precision::kInt8 || (precision == Precision::kInt16Int8 && is_gradient) ? kInt8Error
                                                                                              : kInt16Error;
}

class CpuOperations : public ::testing::TestWithParam<std::tuple<int64_t, int>> {
 protected:
  CpuOperations() {
    hwy::SetSupportedTargetsForTest(std::get<0>(GetParam()));
    at::set_num_threads(std::get<1>(GetParam()));
    at::manual_seed(std::get<0>(GetParam()) % 1000 + std::get<1>(GetParam()));
  }
  ~CpuOperations() override { hwy::SetSupportedTargetsForTest(0); }

  static void compare(const Inputs& inputs, const Operation& operation, Precision precision = Precision::kFp32) {
    Tensor d_output;
    const auto run = [&](const Backend& backend) {
      Inputs leaves;
      for (const Tensor& input : inputs) leaves.push_back(input.clone().requires_grad_());
      const Tensor output = operation(backend, leaves);
      if (!d_output.defined()) d_output = random(output.sizes());
      output.backward(d_output);
      Inputs results = {output.detach()};
      for (const Tensor& leaf : leaves) results.push_back(leaf.grad());
      return results;
    };
    const Inputs expected = run(Backend());
    const Inputs actual = run(CpuBackend(precision));
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_TRUE(is_close(actual[i], expected[i], tolerance_of(precision, /*is_gradient=*/i > 0)))
          << "result " << i << " (0 is the value, then the gradients); first input " << inputs[0].sizes();
    }
  }

  // In fp32, and in bf16 if this target can.
  static void compare_in_floats(const Inputs& inputs, const Operation& operation) {
    compare(inputs, operation);
    if (kernels::cpu::can_multiply_bf16()) compare(inputs, operation, Precision::kBf16);
  }

  static Dropout dropout(int64_t tokens) {
    return {0.3F, 0xfffffffe, at::randint(int64_t{1} << 32, {tokens}, at::kLong)};
  }
};

inline Weight frozen(int64_t out, int64_t in, int format) {
  const Tensor values = random({out, in});
  switch (format % 5) {
    case 0:
      return Weight::of(values);
    case 1:
      return Weight::of(values.to(at::kBFloat16));
    case 2:
      return Weight::of(values.to(at::kHalf));
    case 3:
      return Weight::of(values.t().contiguous().to(at::kBFloat16), true);
    default:
      return Backend().quantize_nf4(Weight::of(values));
  }
}

}  // namespace graft::ops

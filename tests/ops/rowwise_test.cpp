// The CPU's operations that take each row or each value alone.
#include "ops/cpu_operations.h"

namespace graft::ops {
namespace {

TEST_P(CpuOperations, HeadNorm) {
  const Heads heads{4, 2, random_size(3, 70)};
  compare({random({random_size(1, 200), heads.packed_width()}), random({heads.size}), random({heads.size})},
          [&](const Backend& backend, const Inputs& x) {
            return backend.head_norm(x[0], heads, {.gain = x[1], .epsilon = 0.1}, {.gain = x[2], .epsilon = 0.1});
          });
}

TEST_P(CpuOperations, DispatchScaleAndCombine) {
  const int64_t tokens = random_size(1, 90), choices = random_size(1, 5);
  const Tensor order = at::randperm(tokens * choices, at::kLong);
  const Dispatch dispatch{order.floor_divide(choices), order.argsort().view({tokens, choices})};
  compare({random({tokens, random_size(2, 70)}), random({tokens * choices, 1})},
          [&](const Backend& backend, const Inputs& x) {
            return backend.combine(backend.scale_rows(backend.dispatch(x[0], dispatch), x[1]).value, dispatch);
          });
}

TEST_P(CpuOperations, RowwiseOperations) {
  for (int trial = 0; trial < 6; ++trial) {
    const int64_t tokens = random_size(1, 200);
    const int64_t width = 2 * random_size(2, 200);
    const Tensor x = random({tokens, width}, 3) + 1;
    const Tensor gain = random({width});
    const Tensor bias = random({width});
    const Dropout drop = dropout(tokens);
    compare({x, gain}, [](const Backend& b, const Inputs& in) {
      return b.norm(in[0], {kernels::NormKind::kRms, in[1], {}, 0.1}).value;
    });
    compare({x, gain, bias}, [](const Backend& b, const Inputs& in) {
      return b.norm(in[0], {kernels::NormKind::kLayer, in[1], in[2], 0.1}).value;
    });
    compare({x, gain, bias},
            [](const Backend& b, const Inputs& in) { return b.scale_shift(in[0], in[1], in[2]).value; });
    compare({x, bias}, [](const Backend& b, const Inputs& in) { return b.scale_shift(in[0], {}, in[1]).value; });
    compare({x, x * x}, [](const Backend& b, const Inputs& in) { return b.add(in[0], in[1]); });
    compare({x}, [&](const Backend& b, const Inputs& in) { return b.dropout(in[0], drop).value; });
    for (const Nonlinearity function :
         {Nonlinearity::kSilu, Nonlinearity::kGeluTanh, Nonlinearity::kReluSquared, Nonlinearity::kClampedSwiglu}) {
      const bool gated = trial % 2 == 0 || function == Nonlinearity::kClampedSwiglu;
      compare({x * (trial + 1) * (trial + 1)},
              [&](const Backend& b, const Inputs& in) { return b.activate(in[0], function, gated).value; });
    }
    const Heads heads{4, 2, 2 * random_size(1, 40)};
    const Tensor rope_table = random({tokens, trial % 2 == 0 ? heads.size : 2 * random_size(1, heads.size / 2)});
    compare({random({tokens, heads.packed_width()})},
            [&](const Backend& b, const Inputs& in) { return b.rope(in[0], heads, rope_table); });
  }
}

TEST_P(CpuOperations, RecomputedInputsGiveTheSameGradients) {
  const Dropout drop = dropout(19);
  compare({random({19, 22}), random({22}), random({22}), random({13, 11})}, [&](const Backend& b, const Inputs& in) {
    const Activation scaled =
        b.scale_shift(b.norm(in[0], {kernels::NormKind::kRms, in[1], {}, 1e-5}).value, in[2], in[1]);
    return b.linear(b.dropout(b.activate(scaled, Nonlinearity::kSilu, true), drop), {{Weight::of(in[3])}});
  });
}

TEST_P(CpuOperations, DropoutDropsItsShareIndependently) {
  const Tensor kept =
      CpuBackend(Precision::kFp32).dropout(at::ones({500, 400}), dropout(500)).value.ne(0).to(at::kFloat);
  EXPECT_NEAR(kept.mean().item<double>(), 0.7, 0.005);
  for (const int64_t dim : {0, 1}) EXPECT_NEAR((kept * kept.roll(1, dim)).mean().item<double>(), 0.49, 0.007);
}

TEST_P(CpuOperations, AdamWAndSumOfSquares) {
  const CpuBackend fast(Precision::kFp32);
  const Tensor actual = random({4, 70001}).abs();
  const Tensor expected = actual.clone();
  EXPECT_TRUE(is_close(fast.sum_of_squares(actual[1]), Backend().sum_of_squares(actual[1]), 1e-6));
  const kernels::AdamWStep step{.lr = 0.3, .weight_decay = 0.1, .step = 3, .gradient_scale = 0.5};
  fast.adamw(step, {actual[0], actual[1], actual[2], actual[3]});
  Backend().adamw(step, {expected[0], expected[1], expected[2], expected[3]});
  for (int64_t i = 0; i < 4; ++i) EXPECT_TRUE(is_close(actual[i], expected[i], 1e-6)) << i;
}

INSTANTIATE_TEST_SUITE_P(Cpu, CpuOperations,
                         ::testing::Combine(::testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                                            ::testing::Values(1, 3)),
                         [](const auto& info) {
                           return fmt::format("{}_threads{}", hwy::TargetName(std::get<0>(info.param)),
                                              std::get<1>(info.param));
                         });

}  // namespace
}  // namespace graft::ops

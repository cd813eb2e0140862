// Every kernel against its reference, in values and gradients, on seeded ragged sizes, on each SIMD target that this
// machine has, and on an odd number of threads too.
#include <ATen/Parallel.h>
#include <hwy/targets.h>

#include <cmath>

#include "kernels/cpu/simd.h"
#include "ops/cpu/backend.h"
#include "support/tensors.h"

namespace graft::ops {
namespace {

using kernels::Nonlinearity;
using testing::is_close;
using testing::random;
using testing::random_size;
using Inputs = std::vector<Tensor>;
using Operation = std::function<Tensor(const Backend&, const Inputs&)>;

constexpr double kRounding = 2e-5;
constexpr double kInt16Error = 1e-3;  // bf16 operands would be off by about 4e-3 here.

constexpr double kInt8Error = 3e-2;
constexpr double kBf16Error = 1e-2;

double tolerance_of(Precision precision, bool is_gradient) {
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

Weight frozen(int64_t out, int64_t in, int format) {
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

TEST_P(CpuOperations, LinearWithFrozenWeightsAndAdapters) {
  for (int trial = 0; trial < 20; ++trial) {
    const bool deep = trial % 4 == 0;  // Past one piece of depth, in both directions.
    const int64_t tokens = random_size(1, 130);
    const int64_t in = trial % 2 == 0 ? random_size(1, deep ? 1500 : 200) : 64 * random_size(1, 4);
    const int64_t rank = random_size(1, 20);
    const Weight first = frozen(random_size(1, deep ? 1500 : 200), in, trial);
    const Weight second = frozen(random_size(1, 100), in, trial + 1);
    const Operation linear = [&](const Backend& backend, const Inputs& x) {
      return backend.linear(x[0], {{second}, {first, x[1], x[2], 0.7}, {second, x[3], x[4], 0.1, x[5]}});
    };
    const Inputs inputs = {random({tokens, in}), random({rank, in}, 0.3), random({first.out, rank}),
                           random({3, in}),      random({second.out, 3}), random({tokens, in})};
    compare_in_floats(inputs, linear);
    compare(inputs, linear, Precision::kInt16);
    // The tolerance is a share of the largest value. Of a few tokens' values of low rank, all may cancel to near zero.
    if (tokens < 8) continue;
    for (const Precision precision : {Precision::kInt16Int8, Precision::kInt8}) compare(inputs, linear, precision);
  }
}

// As under an optimiser. Autograd is then bypassed, unless nothing else would bring it to the operation.
TEST_P(CpuOperations, LinearAddsAdapterGradientsToTheirBuffers) {
  for (const bool x_trains : {false, true}) {
    const int64_t in = random_size(1, 200), rank = random_size(1, 40);
    const Weight weight = frozen(random_size(1, 3000), in, 1);
    const Tensor x = random({random_size(1, 60), in}), d_y = random({x.size(0), weight.out});
    const Tensor a = random({rank, in}), b = random({weight.out, rank});
    const auto gradients = [&](const Backend& backend) {
      const Tensor own_a = a.clone().requires_grad_(), own_b = b.clone().requires_grad_();
      own_a.mutable_grad() = a * 10;
      own_b.mutable_grad() = b * 10;
      backend.linear(x.clone().requires_grad_(x_trains), {{weight, own_a, own_b, 0.5}}).backward(d_y);
      return std::pair(own_a.grad(), own_b.grad());
    };
    const auto actual = gradients(CpuBackend(Precision::kFp32)), expected = gradients(Backend());
    EXPECT_TRUE(is_close(actual.first, expected.first, kRounding));
    EXPECT_TRUE(is_close(actual.second, expected.second, kRounding));
  }
}

TEST_P(CpuOperations, LinearWithTrainedWeights) {
  for (const int64_t tokens : {1, 37, 700}) {
    const int64_t in = tokens == 37 ? random_size(1, 48) : random_size(97, 250);
    compare_in_floats({random({tokens, in}), random({random_size(49, 150), in}), random({in, random_size(1, 150)})},
                      [](const Backend& backend, const Inputs& x) {
                        return backend.linear(x[0], {{Weight::of(x[1])}, {Weight::of(x[2], true)}});
                      });
  }
}

TEST_P(CpuOperations, Int16NeitherOverflowsNorHidesWhatIsNotFinite) {
  const CpuBackend fast(Precision::kInt16);
  const Tensor ones = at::ones({7, 640});  // Parallel vectors make the largest sums.
  for (const double size : {1e-25, 1.0, -1e25}) {
    EXPECT_TRUE(is_close(fast.linear(ones * size, {{Weight::of(ones)}}), at::ones({7, 7}) * 640 * size, kInt16Error))
        << size;
  }
  const Tensor spike = at::zeros({7, 640});
  spike[0][3] = -5;
  EXPECT_TRUE(is_close(fast.linear(spike, {{Weight::of(spike)}}), spike.mm(spike.t()), 1e-6));
  for (const float bad : {NAN, INFINITY}) {
    spike[0][3] = bad;
    EXPECT_FALSE(fast.linear(spike, {{Weight::of(ones)}})[0].isfinite().any().item<bool>());
    EXPECT_FALSE(fast.linear(ones, {{Weight::of(spike)}}).t()[0].isfinite().any().item<bool>());
  }
}

TEST_P(CpuOperations, Int16ErrsLessThanBf16BesideOutliers) {
  const Tensor x = random({50, 576});
  x.select(1, 17).mul_(1000);
  const Tensor w = random({100, 576}).to(at::kBFloat16);
  const Tensor exact = x.to(at::kDouble).mm(w.to(at::kDouble).t());
  const Tensor in_bf16 = x.to(at::kBFloat16).to(at::kDouble).mm(w.to(at::kDouble).t());
  const Tensor in_int16 = CpuBackend(Precision::kInt16).linear(x, {{Weight::of(w)}});
  EXPECT_LT((in_int16 - exact).norm().item<double>(), (in_bf16 - exact).norm().item<double>() / 2);
}

TEST_P(CpuOperations, Int8SpreadsOutliersAndHidesNothingThatIsNotFinite) {
  const CpuBackend fast(Precision::kInt8);
  const Tensor x = random({50, 576});
  x.select(1, 17).mul_(100);
  const Tensor w = random({100, 576});
  w.select(1, 17).zero_();  // So the outlier only gets in the way. Unrotated, it would leave the rest 2 bits.
  const Tensor exact = x.mm(w.t());
  EXPECT_LT((fast.linear(x, {{Weight::of(w)}}) - exact).norm().item<double>(), 0.06 * exact.norm().item<double>());
  for (const double size : {1e-25, -1e25})
    EXPECT_TRUE(is_close(fast.linear(w * size, {{Weight::of(w)}}) / size, w.mm(w.t()), kInt8Error)) << size;
  for (const float bad : {NAN, INFINITY}) {
    x[0][300] = bad;
    EXPECT_FALSE(fast.linear(x, {{Weight::of(w)}})[0].isfinite().any().item<bool>());
    EXPECT_FALSE(fast.linear(w, {{Weight::of(x)}}).t()[0].isfinite().any().item<bool>());
  }
}

// The memory plan may decide either way when a run is resumed.
TEST_P(CpuOperations, PreparedWeightsGiveTheSameBits) {
  for (int trial = 0; trial < 6; ++trial) {
    const CpuBackend fast(std::array{Precision::kInt16, Precision::kInt16Int8, Precision::kInt8}[trial % 3]);
    const int64_t in = random_size(1, 1500);
    const Weight weight = frozen(random_size(1, 1500), in, trial % 4);
    const Weight head = frozen(random_size(4000, 9000), 40, 1);
    const Tensor x = random({random_size(1, 40), in});
    const Tensor down = random({weight.out, 40}, 0.01);
    const Tensor labels = at::randint(head.out, {x.size(0)}, at::kLong);
    const auto results = [&](const Weight& of_block, const Weight& of_head) {
      const Tensor leaf = x.clone().requires_grad_();
      const Tensor loss = fast.head_loss(fast.linear(leaf, {{of_block}}).mm(down), of_head, labels, {}).sum;
      loss.backward();
      return at::cat({loss.detach().view({1}), leaf.grad().flatten()});
    };
    EXPECT_TRUE(results(fast.prepare(weight, true), fast.prepare(head, false)).equal(results(weight, head)));
  }
}

TEST_P(CpuOperations, Attention) {
  for (const Heads heads : {Heads{9, 3, 64}, Heads{4, 4, 10}, Heads{5, 1, 24}, Heads{4, 2, 7}}) {
    const int64_t first = random_size(130, 300);
    const int64_t shared = random_size(1, 129);
    const int64_t third = random_size(2, 60);
    Attention attention{heads, {{0, first}, {first, 1}, {first + 1, third, 0, shared}}, 0.4};
    const int64_t tokens = first + 1 + third;
    for (const bool drop : {false, true}) {
      if (drop) attention.dropout = dropout(tokens);
      const Operation attend = [&](const Backend& backend, const Inputs& x) {
        return backend.attention(x[0], attention, {});
      };
      compare_in_floats({random({tokens, heads.packed_width()})}, attend);
    }
  }
}

TEST_P(CpuOperations, AttentionToEarlierKeys) {
  const Attention attention{{6, 2, 16}, {{0, 1, 0, 150}, {1, 20, 200, 5}, {21, 30, 0, 150}}, 0.25};
  compare({random({51, attention.heads.packed_width()}), random({230, 2 * attention.heads.key_width()})},
          [&](const Backend& backend, const Inputs& x) { return backend.attention(x[0], attention, x[1]); });
}

TEST_P(CpuOperations, AttentionWithAWindowAndACap) {
  for (const Heads heads : {Heads{6, 2, 16}, Heads{2, 2, 10}}) {
    for (const int64_t window : {int64_t{0}, int64_t{1}, random_size(2, 30), random_size(120, 200)}) {
      const int64_t first = random_size(250, 330);
      Attention attention{heads, {{0, first}, {first, 70, 0, random_size(1, 250)}}, 0.4, dropout(first + 70), window};
      attention.cap = window % 2 == 0 ? 3 : 0;
      compare({random({first + 70, heads.packed_width()})},
              [&](const Backend& backend, const Inputs& x) { return backend.attention(x[0], attention, {}); });
    }
  }
}

TEST_P(CpuOperations, HeadNorm) {
  const Heads heads{4, 2, random_size(3, 70)};
  compare({random({random_size(1, 200), heads.packed_width()}), random({heads.size}), random({heads.size})},
          [&](const Backend& backend, const Inputs& x) {
            return backend.head_norm(x[0], heads, {.gain = x[1], .epsilon = 0.1}, {.gain = x[2], .epsilon = 0.1});
          });
}

TEST_P(CpuOperations, GroupedLinear) {
  const std::vector<int64_t> rows = {1, 0, random_size(2, 40), random_size(50, 130)};
  const int64_t in = random_size(2, 150), out = random_size(2, 70), rank = random_size(1, 20);
  const Inputs inputs = {random({c10::sum_integers(rows), in}), random({4, 2, out, in}), random({4 * rank, in}),
                         random({2 * out, 4 * rank})};
  for (const Precision precision : {Precision::kFp32, Precision::kInt16}) {
    const auto operation = [&](const Backend& backend, const Inputs& x) {
      GroupedLinear layer{rows, {}, x[2], x[3], 0.7};
      for (const Tensor& expert : x[1].unbind())
        layer.weights.push_back({Weight::of(expert[0]), Weight::of(expert[1])});
      return backend.grouped_linear(x[0], layer);
    };
    compare(inputs, operation, precision);
  }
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

// Rows that are shorter than the convolution, as long as the reference's chunk, and longer.
std::vector<Segment> recurrent_segments() { return {{0, 1}, {1, 150}, {151, 2}, {153, 64}}; }
constexpr int64_t kRecurrentTokens = 217;

TEST_P(CpuOperations, CausalConvolution) {
  for (const int64_t taps : {1, 3, 4}) {
    const int64_t channels = random_size(2, 70);
    compare({random({kRecurrentTokens, channels + 3}), random({channels, 1, taps})},
            [&](const Backend& backend, const Inputs& x) {
              return backend.causal_convolution(x[0].slice(1, 3), x[1], {recurrent_segments()}).value;
            });
  }
}

TEST_P(CpuOperations, DeltaRule) {
  for (const DeltaHeads& heads : {DeltaHeads{2, 4, random_size(2, 40), random_size(2, 40)}, DeltaHeads{1, 1, 64, 64}}) {
    // Some heads forget within a token, and some remember the whole row.
    const Tensor rates = (at::arange(heads.value) * 2.0 - 5).exp();
    const Inputs inputs = {random({kRecurrentTokens, heads.packed_width()}),
                           -random({kRecurrentTokens, heads.value}).abs() * rates,
                           random({kRecurrentTokens, heads.value}).sigmoid()};
    compare(inputs, [&](const Backend& backend, const Inputs& x) {
      return backend.delta_rule(x[0], x[1], x[2], heads, {recurrent_segments()});
    });
  }
}

TEST_P(CpuOperations, ARecurrenceGoesOnFromItsState) {
  const DeltaHeads heads{1, 2, 20, 9};
  const int64_t width = heads.packed_width();
  const Tensor x = random({70, width}), weight = random({width, 1, 4});
  const Tensor g = -random({70, 2}, 0.1).abs(), beta = random({70, 2}).sigmoid();
  const auto run = [&](const Backend& backend, int64_t first, int64_t count, const Tensor& states) {
    const auto own = [&](const Tensor& all) { return all.narrow(0, first, count); };
    const auto from = [&](int64_t column, int64_t size) {
      return Recurrence{{{0, count}}, states.defined() ? states.narrow(1, column, size) : states, {1}};
    };
    const Activation convolved = backend.causal_convolution(own(x), weight, from(0, 3 * width));
    return backend.delta_rule(convolved, own(g), own(beta), heads, from(3 * width, heads.state_size()));
  };
  const Backend plain;
  const CpuBackend fused(Precision::kFp32);
  for (const Backend* backend : std::array<const Backend*, 2>{&plain, &fused}) {
    const Tensor states = at::zeros({2, 3 * width + heads.state_size()});
    std::vector<Tensor> pieces;
    for (const auto& [first, count] : {Range{0, 2}, Range{2, 1}, Range{3, 66}, Range{69, 1}})
      pieces.push_back(run(*backend, first, count, states));
    EXPECT_TRUE(is_close(at::cat(pieces), run(plain, 0, 70, {}), 1e-4));
    EXPECT_EQ(states[0].count_nonzero().item<int64_t>(), 0);
  }
}

TEST_P(CpuOperations, HeadLoss) {
  for (const auto& [tokens, vocabulary] : {std::pair<int64_t, int64_t>{1, 5}, {33, 4001}, {1100, 77}}) {
    const int64_t hidden = random_size(5, 70);
    const Tensor labels = at::randint(vocabulary, {tokens}, at::kLong);
    const Weight head = frozen(vocabulary, hidden, 1);
    for (const double cap : {0.0, 4.0}) {
      const Operation with_frozen = [&](const Backend& backend, const Inputs& x) {
        return backend.head_loss(x[0], head, labels, {cap}).sum;
      };
      compare({random({tokens, hidden}, 0.5)}, with_frozen);
      compare({random({tokens, hidden}, 0.1)}, with_frozen, Precision::kInt16);
      compare({random({tokens, hidden}, 0.1)}, with_frozen, Precision::kInt16Int8);
      compare({random({tokens, hidden}), random({vocabulary, hidden}, 0.5)},
              [&](const Backend& backend, const Inputs& x) {
                return backend.head_loss(x[0], Weight::of(x[1]), labels, {cap}).sum;
              });
      const HeadLoss weighted{.cap = cap, .weights = random({tokens})};
      compare({random({tokens, hidden}), random({vocabulary, hidden}, 0.5)},
              [&](const Backend& backend, const Inputs& x) {
                const TokenLosses losses = backend.head_loss(x[0], Weight::of(x[1]), labels, weighted);
                return at::cat({losses.sum.view(1), losses.each});
              });
    }
  }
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
    for (const Nonlinearity function : {Nonlinearity::kSilu, Nonlinearity::kGeluTanh}) {
      compare({x * (trial + 1) * (trial + 1)},
              [&](const Backend& b, const Inputs& in) { return b.activate(in[0], function, trial % 2 == 0).value; });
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

TEST_P(CpuOperations, Nf4AndRowSquares) {
  const CpuBackend fast(Precision::kFp32);
  for (int trial = 0; trial < 10; ++trial) {
    const Weight weight = frozen(random_size(1, 60), random_size(1, 1200), trial);
    EXPECT_TRUE(is_close(fast.row_squares(weight), Backend().row_squares(weight), kRounding));
    if (weight.is_nf4()) continue;
    weight.values.flatten().slice(0, 0, 64).zero_();
    EXPECT_TRUE(fast.quantize_nf4(weight).values.equal(Backend().quantize_nf4(weight).values));
    EXPECT_TRUE(fast.quantize_nf4(weight).scales.equal(Backend().quantize_nf4(weight).scales));
  }
}

TEST_P(CpuOperations, ProjectsFewRowsAndMany) {
  for (int trial = 0; trial < 30; ++trial) {
    const int64_t in = trial % 2 == 0 ? random_size(1, 200) : 64 * random_size(1, 4);
    const Weight first = frozen(random_size(1, trial % 3 == 0 ? 900 : 30), in, trial);
    const Weight second = frozen(random_size(1, 100), in, trial / 5);
    const Tensor x = random({trial < 10 ? trial + 1 : random_size(1, 60), in});
    const std::array weights = {&first, &second};
    EXPECT_TRUE(is_close(CpuBackend(Precision::kFp32).project(x, weights), Backend().project(x, weights), kRounding));
  }
}

TEST_P(CpuOperations, PatchesEachRunWithItsOwnAdapter) {
  for (int trial = 0; trial < 10; ++trial) {
    const int64_t in = random_size(1, 150), width = 40, half = random_size(2, 100);
    const Tensor values = random({40000});
    const auto offset = [](bool present) { return present ? random_size(0, 30000) : -1; };
    std::array<std::array<kernels::Patch, 2>, 5> patches;
    std::vector<PatchedRows> runs;
    int64_t rows = 0;
    for (auto& pair : patches) {
      for (int64_t i = 0; i < 2; ++i) {
        const Range rank{20 * i, random_size(1, 20)}, outputs{half * i, half};
        const bool adapted = random_size(0, 4) > 0;
        pair[i] = {offset(adapted),
                   offset(adapted),
                   offset(random_size(0, 1) == 0),
                   offset(random_size(0, 1) == 0),
                   {rank.first, random_size(1, rank.count)},
                   rank,
                   {outputs.first + 1, half - 1},
                   outputs};
      }
      runs.push_back({{rows + random_size(0, 2), random_size(1, trial % 2 == 0 ? 3 : 70)}, &values, pair});
      rows = runs.back().rows.end();
    }
    const Tensor x = random({rows, in}), base = random({rows, 2 * half});
    const auto patched = [&](const Backend& backend) {
      Tensor y = base.clone();
      backend.expand(backend.shrink(x, runs, width), runs, y);
      backend.rescale(runs, y);
      return y;
    };
    EXPECT_TRUE(is_close(patched(CpuBackend(Precision::kFp32)), patched(Backend()), kRounding));
  }
}

TEST_P(CpuOperations, PagedAttentionReadsOnlyItsOwnTokens) {
  using kernels::kPageTokens;
  for (int trial = 0; trial < 16; ++trial) {
    const int64_t shared = random_size(1, 3);
    Attention attention{.heads = {shared * random_size(1, 3), shared, random_size(1, 70)},
                        .scale = 0.3,
                        .window = trial % 2 == 0 ? 0 : random_size(1, 40),
                        .cap = trial % 3 == 0 ? 2.0 : 0.0};
    const Tensor cache = at::zeros({64 * kPageTokens, 2 * attention.heads.key_width()}) + NAN;
    const Tensor table = at::randn({64}).argsort();
    std::vector<int64_t> rows;
    for (int64_t first_page = 0; first_page < 8 * (1 + trial % 8); first_page += 8) {
      const Segment segment{std::ssize(rows), random_size(0, 2) > 0 ? 1 : random_size(1, 40), first_page,
                            random_size(0, 80)};
      attention.segments.push_back(segment);
      for (int64_t i = 0; i < segment.earlier_length + segment.length; ++i) {
        const int64_t row = table.data_ptr<int64_t>()[first_page + i / kPageTokens] * kPageTokens + i % kPageTokens;
        if (i < segment.earlier_length) cache[row] = random({cache.size(1)});
        if (i >= segment.earlier_length) rows.push_back(row);
      }
    }
    const Tensor qkv = random({std::ssize(rows), attention.heads.packed_width()});
    const Tensor expected_cache = cache.clone();
    const Pages pages{at::tensor(rows), table};
    EXPECT_TRUE(is_close(CpuBackend(Precision::kFp32).paged_attention(qkv, attention, cache, pages),
                         Backend().paged_attention(qkv, attention, expected_cache, pages), kRounding));
    EXPECT_TRUE(cache.nan_to_num().equal(expected_cache.nan_to_num()));
  }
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

// The CPU's matrix products: linear layers in each precision and encoding, the head, and adapters in serving.
#include <cstring>

#include "ops/cpu_operations.h"

namespace graft::ops {
namespace {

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

// A type like ggml's, whose blocks hold their own scales: an f32, and then 32 codes of a byte each.
void expand_toy_blocks(const void* blocks, float* out, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const auto* block = static_cast<const int8_t*>(blocks) + i / 32 * 36;
    float scale = 0;
    std::memcpy(&scale, block, sizeof(scale));
    out[i] = scale * static_cast<float>(block[4 + i % 32]);
  }
}

// `in` is a multiple of 96.
Weight encoded(int64_t out, int64_t in, int format) {
  using kernels::RowEncoding;
  const auto weight = [&](Tensor values, Tensor scales, RowEncoding encoding) {
    return Weight{.values = std::move(values),
                  .scales = std::move(scales),
                  .out = out,
                  .in = in,
                  .encoding = std::make_shared<const RowEncoding>(std::move(encoding))};
  };
  if (format % 4 == 0) {
    const int64_t block = std::array<int64_t, 3>{128, 20, in}[format / 4 % 3];
    return weight(random({out, in}, 30).to(at::kFloat8_e4m3fn).view(at::kByte),
                  random({out, (in + block - 1) / block}, 0.03), {RowEncoding::Kind::kFp8, "FP8", block, block});
  }
  if (format % 4 == 1) {
    return weight(at::randint(256, {out, in / 2}, at::kByte), at::randint(123, 127, {out, in / 32}, at::kByte),
                  {RowEncoding::Kind::kMxfp4, "MXFP4", 32, 16});
  }
  const Tensor scales = random({out, in / 32, 1}, 0.01).view(at::kByte);
  RowEncoding toy{RowEncoding::Kind::kGgml, "toy", 32, 36, expand_toy_blocks};
  if (format % 4 == 3) toy.stored_runs = {0, 2, 4, 1, 3, 5};
  return weight(at::cat({scales, at::randint(256, {out, in / 32, 32}, at::kByte)}, 2).flatten(1), {}, std::move(toy));
}

TEST_P(CpuOperations, EncodedRowsActAsTheValuesThatTheyStandFor) {
  for (int trial = 0; trial < 12; ++trial) {
    const int64_t in = 96 * random_size(1, trial < 4 ? 16 : 3);
    const Weight packed = encoded(random_size(1, trial < 4 ? 1200 : 100), in, trial);
    const Weight dense = Weight::of(packed.expanded());
    const Tensor x = random({random_size(8, 70), in}), labels = at::randint(packed.out, {x.size(0)}, at::kLong);
    const Operation linear = [&](const Backend& backend, const Inputs& in) {
      return backend.linear(in[0], {{packed}});
    };
    compare_in_floats({x}, linear);
    for (const Precision precision : {Precision::kInt16, Precision::kInt8}) compare({x}, linear, precision);
    compare({x * 0.1}, [&](const Backend& b, const Inputs& in) { return b.head_loss(in[0], packed, labels, {}).sum; });
    const CpuBackend fast(Precision::kFp32);
    for (const Tensor& rows : {x, x.slice(0, 0, 1 + trial % 3)})
      EXPECT_TRUE(is_close(fast.project(rows, std::array{&packed}), rows.mm(dense.values.t()), kRounding));
    EXPECT_TRUE(is_close(fast.row_squares(packed), Backend().row_squares(dense), kRounding));
    EXPECT_TRUE(packed.rows_at(labels).equal(dense.values.index_select(0, labels)));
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

TEST_P(CpuOperations, GroupedLinear) {
  const std::vector<int64_t> rows = {1, 0, random_size(2, 40), random_size(50, 130)};
  const int64_t in = random_size(2, 150), out = random_size(2, 70), rank = random_size(1, 20);
  const Inputs inputs = {random({c10::sum_integers(rows), in}), random({4, 2, out, in}), random({4 * rank, in}),
                         random({2 * out, 4 * rank})};
  for (const Precision precision : {Precision::kFp32, Precision::kInt16}) {
    const auto operation = [&](const Backend& backend, const Inputs& x) {
      GroupedLinear layer{at::tensor(rows).cumsum(0).to(at::kInt), {}, x[2], x[3], 0.7};
      for (const Tensor& expert : x[1].unbind())
        layer.weights.push_back({Weight::of(expert[0]), Weight::of(expert[1])});
      return backend.grouped_linear(x[0], layer);
    };
    compare(inputs, operation, precision);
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

}  // namespace
}  // namespace graft::ops

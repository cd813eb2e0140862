// The CPU's attention and its recurrences.
#include "ops/cpu_operations.h"

namespace graft::ops {
namespace {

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

TEST_P(CpuOperations, AttentionWithSinks) {
  for (const int64_t window : {int64_t{0}, random_size(2, 30)}) {
    const Heads heads{6, 2, 16};
    const int64_t first = random_size(130, 200);
    compare_in_floats({random({first + 70, heads.packed_width()}), random({heads.query}, 2)},
                      [&](const Backend& backend, const Inputs& x) {
                        Attention attention{heads, {{0, first}, {first, 70, 0, 9}}, 0.4, {}, window};
                        attention.sinks = x[1];
                        return backend.attention(x[0], attention, {});
                      });
  }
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
  for (const RecurrentHeads& heads :
       {RecurrentHeads{2, 4, random_size(2, 40), random_size(2, 40)}, RecurrentHeads{1, 1, 64, 64}}) {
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

TEST_P(CpuOperations, StateSpace) {
  for (const RecurrentHeads& heads :
       {RecurrentHeads{2, 6, random_size(2, 40), random_size(2, 40)}, RecurrentHeads{1, 2, 128, 64}}) {
    const Tensor rates = (at::arange(heads.value) * 1.5 - 5).exp();
    const Inputs inputs = {random({kRecurrentTokens, heads.packed_width()}),
                           -random({kRecurrentTokens, heads.value}).abs() * rates,
                           random({kRecurrentTokens, heads.value}).abs(), random({heads.value})};
    compare(inputs, [&](const Backend& backend, const Inputs& x) {
      return backend.state_space(x[0], x[1], x[2], x[3], heads, {recurrent_segments()});
    });
  }
}

TEST_P(CpuOperations, ARecurrenceGoesOnFromItsState) {
  const RecurrentHeads heads{1, 2, 20, 9};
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

TEST_P(CpuOperations, PagedAttentionReadsOnlyItsOwnTokens) {
  using kernels::kPageTokens;
  for (int trial = 0; trial < 16; ++trial) {
    const int64_t shared = random_size(1, 3);
    Attention attention{.heads = {shared * random_size(1, 3), shared, random_size(1, 70)},
                        .scale = 0.3,
                        .window = trial % 2 == 0 ? 0 : random_size(1, 40),
                        .cap = trial % 3 == 0 ? 2.0 : 0.0};
    if (trial % 4 == 1) attention.sinks = random({attention.heads.query}, 2);
    attention.values_are_keys = trial % 8 == 2;
    if (trial == 2) attention.heads = {5, 1, 576};  // DeepSeek's latent and its rotary key.
    const int64_t cached_width = (attention.values_are_keys ? 1 : 2) * attention.heads.key_width();
    const Tensor cache = at::zeros({64 * kPageTokens, cached_width}) + NAN;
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
    const Tensor qkv = random({std::ssize(rows), attention.heads.query_width() + cached_width});
    const Tensor expected_cache = cache.clone();
    const Pages pages{at::tensor(rows), table};
    EXPECT_TRUE(is_close(CpuBackend(Precision::kFp32).paged_attention(qkv, attention, cache, pages),
                         Backend().paged_attention(qkv, attention, expected_cache, pages), kRounding));
    EXPECT_TRUE(cache.nan_to_num().equal(expected_cache.nan_to_num()));
  }
}

}  // namespace
}  // namespace graft::ops

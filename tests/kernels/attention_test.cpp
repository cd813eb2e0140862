#include "kernels/cpu/attention.h"

#include <cmath>
#include <numeric>

#include "kernels/cpu/simd.h"
#include "kernels/support.h"

namespace graft::kernels::cpu {
namespace {

// Attention and its gradients by their definitions, one query and head at a time.
struct ExactAttention {
  Exact out, log_sums, d_q, d_batch, d_earlier;

  ExactAttention(const Attention& in, const Floats& d_out)
      : out(in.q.rows, in.q.columns),
        log_sums(1, in.q.rows * in.heads.query),
        d_q(out),
        d_batch(in.kv.batch.rows, in.kv.batch.columns),
        d_earlier(in.kv.earlier.rows, in.kv.earlier.columns) {
    for (const Segment& segment : in.segments) {
      for (int64_t i = 0; i < segment.length; ++i) {
        for (int64_t head = 0; head < in.heads.query; ++head) attend(in, d_out, segment, i, head);
      }
    }
  }

 private:
  struct SeenKey {
    const float* key;  // Its value is key_width() further on.
    double* d_key;
    double score;
    double dropout;
  };

  void attend(const Attention& in, const Floats& d_out, const Segment& segment, int64_t i, int64_t head) {
    const int64_t size = in.heads.size, to_value = in.heads.key_width(), token = segment.begin + i;
    const int64_t column = head * size, key_column = head / (in.heads.query / in.heads.key_value) * size;
    const float* query = in.q.row(token) + column;
    const int64_t end = segment.earlier_length + i + 1;

    std::vector<SeenKey> seen;
    double total = 0;
    for (int64_t j = in.window == 0 ? 0 : std::max<int64_t>(0, end - in.window); j < end; ++j) {
      const bool earlier = j < segment.earlier_length, apart = earlier && in.kv.earlier.data != nullptr;
      const int64_t row = earlier ? in.earlier_row(segment, j) : segment.begin + j - segment.earlier_length;
      const float* key = (apart ? in.kv.earlier : in.kv.batch).row(row) + key_column;
      double score = 0;
      for (int64_t c = 0; c < size; ++c) score += static_cast<double>(query[c]) * key[c] * in.scale;
      if (in.cap != 0) score = in.cap * std::tanh(score / in.cap);
      seen.push_back(
          {key, &(apart ? d_earlier : d_batch)(row, key_column), score, dropout_factor(in.dropout, token, head, j)});
      total += std::exp(score);
    }
    log_sums(0, token * in.heads.query + head) = std::log(total);

    double* result = &out(token, column);
    for (const SeenKey& entry : seen) {
      const double weight = std::exp(entry.score) / total * entry.dropout;
      for (int64_t c = 0; c < size; ++c) result[c] += weight * entry.key[to_value + c];
    }
    for (const SeenKey& entry : seen) {
      const double probability = std::exp(entry.score) / total;
      double d_score = 0;
      for (int64_t c = 0; c < size; ++c)
        d_score += probability * d_out(token, column + c) * (entry.dropout * entry.key[to_value + c] - result[c]);
      d_score *= in.scale * (in.cap == 0 ? 1 : 1 - std::pow(entry.score / in.cap, 2));
      for (int64_t c = 0; c < size; ++c) {
        d_q(token, column + c) += d_score * entry.key[c];
        entry.d_key[c] += d_score * query[c];
        entry.d_key[to_value + c] += probability * entry.dropout * d_out(token, column + c);
      }
    }
  }
};

class Attend : public Kernels {
 protected:
  // Returns a page table of `count` pages in random order.
  std::vector<int64_t> shuffled_pages(int64_t count) {
    std::vector<int64_t> pages(count);
    std::iota(pages.begin(), pages.end(), 0);
    for (int64_t i = 1; i < count; ++i) std::swap(pages[i], pages[random_size(0, i)]);
    return pages;
  }
};

GRAFT_ON_EVERY_TARGET(Attend);

TEST_P(Attend, ForwardAndBackward) {
  enum Prefix { kInBatch, kApart, kPaged };
  struct Case {
    Heads heads;
    int64_t prefix_length;  // Above 96 keys, the softmax runs over several blocks.
    Prefix prefix;
    int64_t window;
    float cap, dropout;
  };
  const Case cases[] = {{{1, 1, 1}, 1, kInBatch, 0, 0, 0},      {{2, 2, 64}, 9, kInBatch, 0, 0, 0},
                        {{6, 2, 10}, 21, kApart, 0, 0, 0.3F},   {{2, 1, 7}, 150, kInBatch, 0, 2, 0},
                        {{3, 1, 33}, 40, kPaged, 1, 0, 0},      {{1, 1, 16}, 270, kApart, 140, 0, 0},
                        {{2, 1, 5}, 140, kPaged, 135, 3, 0.2F}, {{5, 1, 8}, 30, kInBatch, 19, 30, 0}};
  for (int index = 0; const Case& with : cases) {
    SCOPED_TRACE(::testing::Message() << "case " << index);
    const Context context = on_threads(1 + index++ % 3);
    // The first segment stands alone, and is the prefix if that is in the batch. The others share the prefix.
    std::vector<Segment> segments = {{0, with.prefix == kInBatch ? with.prefix_length : random_size(1, 30)}};
    for (const int64_t length : {random_size(17, 40), int64_t{1}})
      segments.push_back({segments.back().begin + segments.back().length, length, 0, with.prefix_length});
    const int64_t tokens = segments.back().begin + segments.back().length;
    const int64_t width = with.heads.query_width(), key_width = 2 * with.heads.key_width();
    const int64_t earlier_rows = with.prefix == kInBatch ? 0 : round_up(with.prefix_length, kPageTokens);
    const std::vector<int64_t> pages = shuffled_pages(earlier_rows / kPageTokens);
    const std::vector<int64_t> keys = random_dropout_keys(tokens);
    Floats q = random(tokens, width), batch = random(tokens, key_width), earlier = random(earlier_rows, key_width);
    Floats d_out = random(tokens, width);
    const auto unless_empty = [](Floats& matrix) { return matrix.rows() == 0 ? Matrix() : matrix.view(); };
    Attention attention{.q = q.view(),
                        .kv = {batch.view(), unless_empty(earlier)},
                        .heads = with.heads,
                        .segments = segments,
                        .scale = 1.5F / std::sqrt(static_cast<float>(with.heads.size)),
                        .dropout = {with.dropout, UINT32_MAX - 1, keys.data()},
                        .window = with.window,
                        .cap = with.cap,
                        .pages = with.prefix == kPaged ? pages.data() : nullptr};
    const ExactAttention expected(attention, d_out);

    using enum Arithmetic;
    for (const auto& [of_scores, of_sums] : {std::pair(kFp32, kFp32), {kInt16, kFp32}, {kInt16, kBf16}}) {
      if (of_sums == kBf16 && !can_multiply_bf16()) continue;
      attention.of_scores = of_scores;
      attention.of_sums = of_sums;
      const double tolerance = std::max(tolerance_of(of_scores), tolerance_of(of_sums));
      Floats out(tokens, width), log_sums(1, tokens * with.heads.query);
      attention_forward(context, attention, out.view(), log_sums.data());
      EXPECT_TRUE(is_close(out, expected.out, tolerance));
      EXPECT_TRUE(is_close(log_sums, expected.log_sums, tolerance_of(of_scores)));

      Floats d_q(tokens, width), d_batch(tokens, key_width), d_earlier(earlier_rows, key_width);
      attention_backward(context, attention, out.view(), log_sums.data(),
                         {d_out.view(), d_q.view(), {d_batch.view(), unless_empty(d_earlier)}});
      // A gradient goes through two rounded products, and its terms are larger than 1, so it gets twice the tolerance.
      const double of_gradients = of_scores == kFp32 ? tolerance : 2 * tolerance;
      EXPECT_TRUE(is_close(d_q, expected.d_q, of_gradients));
      EXPECT_TRUE(is_close(d_batch, expected.d_batch, of_gradients));
      if (with.prefix != kInBatch) {
        EXPECT_TRUE(is_close(d_earlier, expected.d_earlier, of_gradients));
      }
    }
  }
}

TEST_P(Attend, Decode) {
  for (int trial = 0; trial < 12; ++trial) {
    SCOPED_TRACE(::testing::Message() << "trial " << trial);
    const int64_t key_heads = random_size(1, 2), sequences = random_size(1, 6);
    const Heads heads{key_heads * random_size(1, 3), key_heads, trial == 0 ? 64 : random_size(1, 40)};
    std::vector<Segment> segments;
    int64_t page_count = 0;
    for (int64_t i = 0; i < sequences; ++i) {
      segments.push_back({i, 1, page_count, i == 1 ? trial % 2 * kPageTokens : random_size(0, 70)});
      page_count += segments.back().earlier_length / kPageTokens + 1;
    }
    const std::vector<int64_t> pages = shuffled_pages(page_count);
    Floats q = random(sequences, heads.query_width());
    Floats batch(sequences, 2 * heads.key_width()), cache(page_count * kPageTokens, batch.columns());
    const Attention attention{.q = q.view(),
                              .kv = {batch.view(), cache.view()},
                              .heads = heads,
                              .segments = segments,
                              .scale = 1.5F / std::sqrt(static_cast<float>(heads.size)),
                              .window = trial % 2 == 0 ? 0 : random_size(1, 40),
                              .cap = trial % 4 < 2 ? 0.0F : 2.0F,
                              .pages = pages.data()};
    // A sequence's own key is in the batch and in its last page. The rest of that page stays NaN.
    for (const Segment& segment : segments) {
      for (int64_t key = 0; key <= segment.earlier_length; ++key) {
        for (int64_t c = 0; c < cache.columns(); ++c)
          batch(segment.begin, c) = cache(attention.earlier_row(segment, key), c) = random_value();
      }
    }
    Floats out(sequences, heads.query_width());
    decode_attention(on_threads(1 + trial % 3), attention, out.view());
    EXPECT_TRUE(is_close(out, ExactAttention(attention, /*d_out=*/q).out));
  }
}

}  // namespace
}  // namespace graft::kernels::cpu

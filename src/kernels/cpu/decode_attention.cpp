// Attention for one new token of each sequence: a single pass over its pages of the KV cache, with an online softmax.
#include "kernels/cpu/attention.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/decode_attention.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors/streaming-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr int kKeysAtOnce = 4;
constexpr float kUnseen = -std::numeric_limits<float>::infinity();

// One query head's online softmax: the running maximum, and Σ e^(score - peak). Meanwhile the head's part of the result
// holds Σ e^(score - peak) * value.
struct Softmax {
  float peak = kUnseen;
  float sum = 0;
};

void attend_to_page(const Attention& in, ConstMatrix query, ConstMatrix keys, Lookahead& lookahead, Softmax& softmax,
                    float* out) {
  HWY_ALIGN float scores[kPageTokens] = {};
  for (int64_t first = 0; first < keys.rows; first += kKeysAtOnce) {
    int64_t starts[kKeysAtOnce];
    for (int j = 0; j < kKeysAtOnce; ++j) starts[j] = std::min(first + j, keys.rows - 1) * keys.stride;
    float sums[1][kKeysAtOnce];
    dot_tile(query, DenseReader<float>{keys.data}, starts, lookahead, sums);
    for (int j = 0; j < kKeysAtOnce; ++j) scores[first + j] = sums[0][j] * in.scale;
  }
  soft_cap(scores, kPageTokens, in.cap);
  std::fill(scores + keys.rows, scores + kPageTokens, kUnseen);
  if (const float peak = largest(scores, kPageTokens); peak > softmax.peak) {
    const float correction = hn::GetLane(exp_negative(splat(softmax.peak - peak)));
    scale_into(out, correction, keys.columns, out);
    softmax = {peak, softmax.sum * correction};
  }
  softmax.sum += sum_over(kPageTokens, [&](auto lanes) HWY_ATTR {
    const V weights = exp_negative(hn::Sub(lanes.load(scores), splat(softmax.peak)));
    lanes.store(weights, scores);
    return weights;
  });
  add_rows(scores, {keys.data + in.value_offset(), keys.rows, keys.columns, keys.stride}, lookahead, out);
}

void attend(const Attention& in, const Segment& segment, Range heads, float* out) {
  const int64_t size = in.heads.size;
  const int64_t group = in.heads.query / in.heads.key_value;
  const int64_t end = segment.earlier_length + 1;
  const ConstMatrix cache = in.kv.earlier;
  const auto row_of = [&](int64_t key) { return cache.row(in.earlier_row(segment, key)); };
  // The next page is prefetched while this one is read. dot_tile prefetches once and add_rows twice for each vector of
  // four keys, and `step` spreads those prefetches, over all the heads, evenly across one page.
  const int64_t fetches = 3 * kPageTokens / kKeysAtOnce * ceil_div(size, kLanes) * heads.count;
  const int64_t step = ceil_div(kPageTokens * cache.stride * static_cast<int64_t>(sizeof(float)), fetches);

  std::vector<Softmax> softmaxes(heads.count);
  for (int64_t i = 0; i < heads.count && in.sinks != nullptr; ++i) softmaxes[i] = {in.sinks[heads.first + i], 1};
  std::fill_n(out + heads.first * size, heads.count * size, 0.0F);
  for (int64_t key = in.window == 0 ? 0 : std::max<int64_t>(end - in.window, 0), next = 0; key < end; key = next) {
    next = std::min(end, round_up(key + 1, kPageTokens));
    Lookahead lookahead(row_of(std::min(next, end - 1)), 0, heads.count == in.heads.query ? step : 0);
    for (int64_t head = heads.first; head < heads.end(); ++head) {
      attend_to_page(in, in.q.slice_rows(segment.begin, 1).slice_columns(head * size, size),
                     {row_of(key) + head / group * size, next - key, size, cache.stride}, lookahead,
                     softmaxes[head - heads.first], out + head * size);
    }
  }
  for (int64_t head = heads.first; head < heads.end(); ++head)
    scale_into(out + head * size, 1 / softmaxes[head - heads.first].sum, size, out + head * size);
}

void attend_all(const Context& context, const Attention& in, Matrix out) {
  // A task that has all the heads reads whole pages, so heads are divided among threads only when sequences are few.
  const int64_t count = std::ssize(in.segments);
  const int64_t head_groups = count >= 2 * context.threads ? 1 : std::min<int64_t>(context.threads, in.heads.query);
  context.run(count * head_groups, [&](int64_t task) HWY_ATTR {
    const Segment& segment = in.segments[task / head_groups];
    const int64_t first = in.heads.query * (task % head_groups) / head_groups;
    attend(in, segment, {first, in.heads.query * (task % head_groups + 1) / head_groups - first},
           out.row(segment.begin));
  });
}

}  // namespace
}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::kernels::cpu {

HWY_EXPORT(attend_all);

void decode_attention(const Context& context, const Attention& attention, Matrix out) {
  HWY_DYNAMIC_DISPATCH(attend_all)(context, attention, out);
}

}  // namespace graft::kernels::cpu
#endif

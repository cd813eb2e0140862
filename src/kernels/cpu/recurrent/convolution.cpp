#include "kernels/cpu/recurrent/convolution.h"

#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/recurrent/convolution.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {
namespace {

// out = Σ_j weight[j] * rows[j], channel by channel. A null row counts as zeros.
void sum_weighted_rows(ConstMatrix weight, const float* const* rows, float* out) {
  for_lanes(weight.columns, [&](auto lanes) HWY_ATTR {
    V sum = hn::Zero(kF);
    for (int64_t j = 0; j < weight.rows; ++j) {
      if (rows[j] != nullptr) sum = hn::MulAdd(lanes.load(weight.row(j)), lanes.load(rows[j]), sum);
    }
    lanes.store(sum, out);
  });
}

// sum += a * b, channel by channel.
void add_channel_products(const float* a, const float* b, int64_t count, float* sum) {
  for_lanes(count,
            [&](auto lanes) HWY_ATTR { lanes.store(hn::MulAdd(lanes.load(a), lanes.load(b), lanes.load(sum)), sum); });
}

}  // namespace
}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::kernels::cpu {

HWY_EXPORT(sum_weighted_rows);
HWY_EXPORT(add_channel_products);

namespace {

// Calls body(segment's index, position in the segment) for the tokens in [begin, end).
template <class Body>
void for_tokens(std::span<const Segment> segments, int64_t begin, int64_t end, const Body& body) {
  for (size_t index = 0; index < segments.size(); ++index) {
    const Segment& segment = segments[index];
    const int64_t last = std::min(end - segment.begin, segment.length);
    for (int64_t position = std::max<int64_t>(begin - segment.begin, 0); position < last; ++position)
      body(index, position);
  }
}

}  // namespace

void convolution_forward(const Context& context, const Convolution& convolution, ConstMatrix x,
                         std::span<float* const> histories, Matrix y) {
  const int64_t earlier = convolution.weight.rows - 1;
  // A negative position lies in the history.
  const auto input = [&](size_t index, int64_t position) -> const float* {
    if (position >= 0) return x.row(convolution.segments[index].begin + position);
    return histories.empty() ? nullptr : histories[index] + (earlier + position) * x.columns;
  };
  context.for_ranges(x.rows, x.columns, [&](int64_t begin, int64_t end) {
    for_tokens(convolution.segments, begin, end, [&](size_t index, int64_t position) {
      std::array<const float*, kMostTaps> rows{};
      for (int64_t j = 0; j <= earlier; ++j) rows[j] = input(index, position - earlier + j);
      HWY_DYNAMIC_DISPATCH(sum_weighted_rows)(convolution.weight, rows.data(),
                                              y.row(convolution.segments[index].begin + position));
    });
  });
  for (size_t index = 0; index < histories.size(); ++index) {
    const int64_t length = convolution.segments[index].length;
    for (int64_t j = 0; length > 0 && j < earlier; ++j)
      std::copy_n(input(index, length - earlier + j), x.columns, histories[index] + j * x.columns);
  }
}

void convolution_backward(const Context& context, const Convolution& convolution, ConstMatrix x, ConstMatrix d_y,
                          Matrix d_x, float* d_weight) {
  const int64_t taps = convolution.weight.rows;
  context.sum_over_ranges(x.rows, taps * x.columns, d_weight, [&](int64_t begin, int64_t end, float* sums) {
    for_tokens(convolution.segments, begin, end, [&](size_t index, int64_t position) {
      const Segment& segment = convolution.segments[index];
      const int64_t token = segment.begin + position;
      // Tap j takes this token's input to the output that lies taps - 1 - j tokens later.
      std::array<const float*, kMostTaps> rows{};
      for (int64_t j = 0; j < taps; ++j) {
        const int64_t later = taps - 1 - j;
        if (position + later >= segment.length) continue;
        rows[j] = d_y.row(token + later);
        if (sums != nullptr)
          HWY_DYNAMIC_DISPATCH(add_channel_products)(rows[j], x.row(token), x.columns, sums + j * x.columns);
      }
      HWY_DYNAMIC_DISPATCH(sum_weighted_rows)(convolution.weight, rows.data(), d_x.row(token));
    });
  });
}

}  // namespace graft::kernels::cpu
#endif

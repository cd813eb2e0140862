// The step that the recurrent kernels repeat for each token: decay a state matrix M, add outer products to it, and read
// it. M's columns don't interact, so a sweep along a segment takes one block of them, which stays in L1.
#if defined(GRAFT_SWEEPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_SWEEPS_INL_H
#undef GRAFT_SWEEPS_INL_H
#else
#define GRAFT_SWEEPS_INL_H
#endif

#include <array>

#include "kernels/cpu/vectors/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {

// Two vectors give enough independent sums to hide the latency of a multiply-add.
struct Block {
  V low, high;
};
inline constexpr int64_t kBlockColumns = 2 * kLanes;

HWY_INLINE Block zero_block() { return {hn::Zero(kF), hn::Zero(kF)}; }
HWY_INLINE Block times(float factor, Block x) {
  return {hn::Mul(splat(factor), x.low), hn::Mul(splat(factor), x.high)};
}
// Returns factor * x + y.
HWY_INLINE Block times_plus(float factor, Block x, Block y) {
  return {hn::MulAdd(splat(factor), x.low, y.low), hn::MulAdd(splat(factor), x.high, y.high)};
}

// Returns the sum of x * y over all the lanes.
HWY_INLINE float lane_sum(Block x, Block y) {
  return hn::ReduceSum(kF, hn::MulAdd(x.low, y.low, hn::Mul(x.high, y.high)));
}

// One block's columns of a row that is `width` wide. Columns past the row's end load as zero and aren't stored.
class Columns {
 public:
  Columns(int64_t first, int64_t width)
      : low_{first, std::min(kLanes, width - first)},
        high_{std::min(first + kLanes, width), std::clamp<int64_t>(width - first - kLanes, 0, kLanes)} {}

  HWY_INLINE Block load(const float* row) const { return {low_.load(row), high_.load(row)}; }
  HWY_INLINE void store(Block value, float* row) const {
    low_.store(value.low, row);
    high_.store(value.high, row);
  }

 private:
  Partial low_, high_;
};

class Scratch {
 public:
  Scratch(const Context& context, int64_t rows, int64_t columns)
      : buffer_(context.arena->make<float>(rows * columns)), rows_(rows), columns_(columns) {}

  float* row(int64_t index) const { return buffer_.get() + index * columns_; }
  int64_t rows() const { return rows_; }
  void zero() const { std::fill_n(buffer_.get(), rows_ * columns_, 0.0F); }

 private:
  Arena::Buffer<float> buffer_;
  int64_t rows_, columns_;
};

HWY_INLINE Block load_block(const float* row) { return {hn::LoadU(kF, row), hn::LoadU(kF, row + kLanes)}; }
HWY_INLINE void store_block(Block value, float* row) {
  hn::StoreU(value.low, kF, row);
  hn::StoreU(value.high, kF, row + kLanes);
}

struct OuterProduct {
  const float* left;  // It has a value for each row of the state.
  Block right;
};

// Sets M ← decay * M + the update, and returns Mᵀ probe.
HWY_INLINE Block update_and_read(const Scratch& state, float decay, const OuterProduct& update, const float* probe) {
  Block result = zero_block();
  float* row = state.row(0);
  for (int64_t i = 0, rows = state.rows(); i < rows; ++i, row += kBlockColumns) {
    const Block values = times_plus(update.left[i], update.right, times(decay, load_block(row)));
    store_block(values, row);
    result = times_plus(probe[i], values, result);
  }
  return result;
}

// Sets M ← decay * M + the update, and returns Mᵀ first and Mᵀ second.
HWY_INLINE std::array<Block, 2> update_and_read_twice(const Scratch& state, float decay, const OuterProduct& update,
                                                      const float* first, const float* second) {
  Block by_first = zero_block(), by_second = zero_block();
  float* row = state.row(0);
  for (int64_t i = 0, rows = state.rows(); i < rows; ++i, row += kBlockColumns) {
    const Block values = times_plus(update.left[i], update.right, times(decay, load_block(row)));
    store_block(values, row);
    by_first = times_plus(first[i], values, by_first);
    by_second = times_plus(second[i], values, by_second);
  }
  return {by_first, by_second};
}

// Sets M ← decay * M + both updates, and returns Mᵀ probe.
HWY_INLINE Block update_twice_and_read(const Scratch& state, float decay, const OuterProduct& first,
                                       const OuterProduct& second, const float* probe) {
  Block result = zero_block();
  float* row = state.row(0);
  for (int64_t i = 0, rows = state.rows(); i < rows; ++i, row += kBlockColumns) {
    const Block values =
        times_plus(second.left[i], second.right, times_plus(first.left[i], first.right, times(decay, load_block(row))));
    store_block(values, row);
    result = times_plus(probe[i], values, result);
  }
  return result;
}

}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

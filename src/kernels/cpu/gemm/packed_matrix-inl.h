// The left operand of a product, rounded and in the layout that the tile reads.
#if defined(GRAFT_PACKED_MATRIX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_PACKED_MATRIX_INL_H
#undef GRAFT_PACKED_MATRIX_INL_H
#else
#define GRAFT_PACKED_MATRIX_INL_H
#endif

#include <hwy/cache_control.h>

#include <tuple>

#include "kernels/cpu/gemm/bf16-inl.h"
#include "kernels/cpu/gemm/int16-inl.h"
#include "kernels/cpu/gemm/int8-inl.h"
#include "kernels/cpu/vectors/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {

// The depth over which a row of A, or a column of B, has one scale.
constexpr int64_t scaled_depth(Arithmetic arithmetic) {
  if (arithmetic == Arithmetic::kInt16) return kInt16Depth;
  return arithmetic == Arithmetic::kInt8 ? kInt8Depth : kCoarseInt8Depth;
}

// The depth is split into pieces. Each piece is a contiguous matrix of words, with its own scales in integer
// arithmetic, so a tile reads its operand as one stream of memory. Threads may fill different rows at once.
class PackedMatrix {
 public:
  // In integer arithmetic, `piece_depth` must be at most scaled_depth().
  PackedMatrix(Arena& arena, int64_t rows, int64_t depth, int64_t piece_depth, Arithmetic arithmetic)
      : arithmetic_(arithmetic),
        rows_(rows),
        piece_depth_(piece_depth),
        stride_(round_up(words_in(std::min(depth, piece_depth), arithmetic), kWordsInLine)),
        words_(arena.make<float>(ceil_div(depth, piece_depth) * rows * stride_)),
        scales_(arena.make<RowScale>(is_integer(arithmetic) ? ceil_div(depth, piece_depth) * rows : 0)) {}

  HWY_NOINLINE HWY_FLATTEN void set_rows(int64_t first_row, ConstMatrix values) const {
    if (is_int8(arithmetic_)) return set_int8_rows(first_row, values);
    for_pieces(first_row, values, [&](const float* from, int64_t count, int64_t at) HWY_ATTR {
      float* words = &words_[at * stride_];
      if (arithmetic_ == Arithmetic::kFp32) scale_into(from, 1, count, words);
      if (arithmetic_ == Arithmetic::kBf16) bf16_row(from, count, words);
      if (arithmetic_ == Arithmetic::kInt16) scales_[at] = int16_row(from, count, words);
    });
  }

  // Like set_rows, but from a transposed matrix [depth, rows], and only in fp32 or bf16. `first_depth` must start a
  // piece, and the depth of a piece must be a multiple of 32.
  HWY_NOINLINE HWY_FLATTEN void set_transposed(int64_t first_row, int64_t first_depth, ConstMatrix values) const {
    const int64_t depths = kWordsInLine * depths_in_word(arithmetic_);
    HWY_ALIGN float block[2 * kWordsInLine * kTransposedRows];
    for (int64_t k = 0; k < values.rows; k += depths) {
      const int64_t piece = (first_depth + k) / piece_depth_;
      const int64_t word = (first_depth + k) % piece_depth_ / depths_in_word(arithmetic_);
      for (int64_t row = 0; row < values.columns; row += kTransposedRows) {
        const int64_t rows = std::min(kTransposedRows, values.columns - row);
        const Matrix copy{block, depths, round_up(rows, kLanes), kTransposedRows};
        for (int64_t i = 0; i < depths; ++i) {
          const bool is_inside = k + i < values.rows;
          const float* from = is_inside ? values.row(k + i) + row : nullptr;
          for_lanes(rows, [&](auto lanes) HWY_ATTR {
            if (k + i + depths < values.rows) hwy::Prefetch(from + depths * values.stride + lanes.at);
            hn::Store(is_inside ? lanes.load(from) : hn::Zero(kF), kF, copy.row(i) + lanes.at);
          });
        }
        if (arithmetic_ == Arithmetic::kBf16) bf16_columns(copy, copy.data, copy.stride);
        float* out = &words_[(piece * rows_ + first_row + row) * stride_ + word];
        for (int64_t i = 0; i < kWordsInLine; i += kLanes)
          transpose_lanes(copy.row(i), copy.stride, rows, out + i, stride_);
      }
    }
  }

  // Returns all the rows of piece `index`, over its first `depth` values.
  WordRows piece(int64_t index, int64_t depth) const {
    return {arithmetic_, &words_[index * rows_ * stride_], stride_, words_in(depth, arithmetic_),
            is_integer(arithmetic_) ? &scales_[index * rows_] : nullptr};
  }

  static constexpr int64_t kTransposedRows = 96;  // set_transposed() takes this many rows at a time.

 private:
  static constexpr int64_t kWordsInLine = 16;

  // Calls body(values, count, index of the row among those of all pieces) for each piece of each row.
  template <class Body>
  HWY_INLINE void for_pieces(int64_t first_row, ConstMatrix values, const Body& body) const {
    for (int64_t i = 0; i < values.rows; ++i) {
      for (int64_t k = 0, at = first_row + i; k < values.columns; k += piece_depth_, at += rows_)
        body(values.row(i) + k, std::min(piece_depth_, values.columns - k), at);
    }
  }

  // This is software-pipelined: a piece is rounded only after the next has been rotated, which hides the latency of
  // finding its largest magnitude.
  void set_int8_rows(int64_t first_row, ConstMatrix values) const {
    HWY_ALIGN float buffers[2][kCoarseInt8Depth];
    float *rotated = buffers[0], *spare = buffers[1];
    int64_t waiting_count = 0, waiting_at = 0;
    float waiting_peak = 0;
    const auto round_waiting = [&]() HWY_ATTR {
      if (waiting_count > 0)
        scales_[waiting_at] = int8_row(rotated, waiting_count, waiting_peak, &words_[waiting_at * stride_]);
    };
    for_pieces(first_row, values, [&](const float* from, int64_t count, int64_t at) HWY_ATTR {
      const float peak = rotate_row(from, count, spare);
      round_waiting();
      std::swap(rotated, spare);
      std::tie(waiting_count, waiting_at, waiting_peak) = std::tuple(count, at, peak);
    });
    round_waiting();
  }

  Arithmetic arithmetic_;
  int64_t rows_, piece_depth_, stride_;
  Arena::Buffer<float> words_;
  Arena::Buffer<RowScale> scales_;
};

}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

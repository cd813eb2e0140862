// Makes the panels that the tiles read from a right operand as it is stored: in any format, and transposed or not.
#if defined(GRAFT_PANELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_PANELS_INL_H
#undef GRAFT_PANELS_INL_H
#else
#define GRAFT_PANELS_INL_H
#endif

#include "kernels/cpu/int16-inl.h"
#include "kernels/cpu/int8-inl.h"
#include "kernels/cpu/widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {

inline constexpr int64_t kBlockColumns = 96;  // The most that are filled at once.
inline constexpr int64_t kMostPieceDepth = kInt16Depth;

// A product's depth is cut into pieces, each of which has its own panels. Integer pieces have a fixed depth, so that a
// slice of a matrix is rounded as the whole is. Others are equal, in whole NF4 blocks.
constexpr int64_t piece_depth(int64_t depth, Arithmetic arithmetic) {
  if (arithmetic != Arithmetic::kFp32) return arithmetic == Arithmetic::kInt8 ? kInt8Depth : kInt16Depth;
  return round_up(ceil_div(depth, ceil_div(depth, kMostPieceDepth)), kNf4Block);
}

// Each row of a panel is kPanel floats or words.
constexpr int64_t panel_rows(int64_t depth, Arithmetic arithmetic) {
  return arithmetic == Arithmetic::kFp32 ? depth : integer_panel_rows(depth, arithmetic);
}

// The rows of the panels of all the pieces of `depth`, one after another.
constexpr int64_t prepared_rows(int64_t depth, Arithmetic arithmetic) {
  const int64_t piece = piece_depth(depth, arithmetic);
  return depth / piece * panel_rows(piece, arithmetic) +
         (depth % piece == 0 ? 0 : panel_rows(depth % piece, arithmetic));
}

// A rectangle of B: one piece of its depth, and up to kBlockColumns of its columns.
struct BlockOfB {
  const Stored& b;
  bool transposed;
  int64_t first_depth, depth;
  int64_t first_column, columns;
};

// Makes a panel [depth][kPanel] from kPanel of B's stored rows, or fewer and zeros.
template <class Reader>
void widen_transposed(Reader reader, const BlockOfB& block, int64_t column, float* panel) {
  constexpr int64_t kStretch = 128;  // The rows and their transpose stay in L1.
  const Stored& b = block.b;
  const int64_t first_row = block.first_column + column;
  const int64_t rows = std::min(kPanel, block.columns - column);
  HWY_ALIGN float widened[kPanel * kStretch];
  if (rows < kPanel) std::fill_n(widened, kPanel * kStretch, 0.0F);
  for (int64_t k = 0; k < block.depth; k += kStretch) {
    const int64_t count = std::min(kStretch, block.depth - k);
    for (int64_t j = 0; j < rows; ++j) {
      const int64_t first = b.offset + (first_row + j) * b.stride + block.first_depth + k;
      if (first_row + j + kPanel < b.rows) prefetch(reader, first + kPanel * b.stride, count);
      widen_into(reader, first, count, widened + j * kStretch);
    }
    transpose_into_panel(widened, kStretch, count, panel + k * kPanel);
  }
}

// Makes all the block's panels from B's stored columns, padded with zeros.
template <class Reader>
void widen_plain(Reader reader, const BlockOfB& block, float* panels, int64_t panel_step) {
  constexpr int64_t kRowsAhead = 12;
  const Stored& b = block.b;
  if (block.columns % kPanel != 0)
    std::fill_n(panels + block.columns / kPanel * panel_step, block.depth * kPanel, 0.0F);
  for (int64_t k = 0; k < block.depth; ++k) {
    const int64_t first = b.offset + (block.first_depth + k) * b.stride + block.first_column;
    if (block.first_depth + k + kRowsAhead < b.rows) prefetch(reader, first + kRowsAhead * b.stride, block.columns);
    float* row = panels + k * kPanel;
    widen(reader, first, block.columns, [=](uint64_t j) { return row + j / kPanel * panel_step + j % kPanel; });
  }
}

// Writes the block's panels, `panel_step` floats apart.
HWY_NOINLINE inline void fill_panels(const BlockOfB& block, Arithmetic arithmetic, float* panels, int64_t panel_step) {
  alignas(64) float floats[kBlockColumns * kMostPieceDepth];
  const bool rounds = arithmetic != Arithmetic::kFp32;
  const int64_t floats_step = round_up(block.depth, kRotated) * kPanel;
  with_reader(block.b, [&](auto reader) HWY_ATTR {
    if (!block.transposed) widen_plain(reader, block, rounds ? floats : panels, rounds ? floats_step : panel_step);
    for (int64_t j = 0; j < block.columns; j += kPanel) {
      float* panel = panels + j / kPanel * panel_step;
      float* widened = !rounds ? panel : block.transposed ? floats : floats + j / kPanel * floats_step;
      if (block.transposed) widen_transposed(reader, block, j, widened);
      if (arithmetic == Arithmetic::kInt16) int16_panel(widened, block.depth, panel);
      if (arithmetic == Arithmetic::kInt8) int8_panel(widened, block.depth, panel);
    }
  });
}

}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

// Packs the right operand B into the panels that the tile reads. B may be stored in any format, transposed or not.
#if defined(GRAFT_PANELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_PANELS_INL_H
#undef GRAFT_PANELS_INL_H
#else
#define GRAFT_PANELS_INL_H
#endif

#include <utility>

#include "kernels/cpu/gemm/packed_matrix-inl.h"
#include "kernels/cpu/vectors/widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {

inline constexpr int64_t kBlockColumns = kLanes == 16 ? 128 : 96;  // The most columns that are packed at once.
inline constexpr int64_t kRowsAhead = 12;                          // How many stored rows ahead B is prefetched.
inline constexpr int64_t kMostPieceDepth = std::max(kInt16Depth, kCoarseInt8Depth);

// A product's depth is split into pieces, each with its own panels. In integer arithmetic the pieces have a fixed
// depth, so that a slice of a matrix is rounded exactly as the whole is. Otherwise they are about equal, in whole NF4
// blocks.
constexpr int64_t piece_depth(int64_t depth, Arithmetic arithmetic) {
  if (is_integer(arithmetic)) return scaled_depth(arithmetic);
  return round_up(ceil_div(depth, ceil_div(depth, kMostPieceDepth)), kNf4Block);
}

// Returns the total number of panel rows over all the pieces of `depth`.
constexpr int64_t prepared_rows(int64_t depth, Arithmetic arithmetic) {
  if (!is_integer(arithmetic)) return panel_rows(depth, arithmetic);
  const int64_t piece = scaled_depth(arithmetic);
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

// Writes the left or right half of a panel from kLanes stored rows of a transposed B, padding with zeros if there are
// fewer. Each row is rounded first, as a row of A is, which leaves fewer words to transpose.
template <class Reader>
HWY_NOINLINE HWY_FLATTEN void fill_from_rows(Reader reader, const BlockOfB& block, int64_t column,
                                             Arithmetic arithmetic, float* half) {
  const Stored& b = block.b;
  const int64_t first_row = block.first_column + column;
  const int64_t rows = std::min(kLanes, block.columns - column);
  const int64_t depth = block.depth;
  const int64_t count = words_in(depth, arithmetic);
  // The stride is not a power of two, so that the rows use all of L1's sets.
  const int64_t stride = round_up(count, 32) + 16;
  HWY_ALIGN float words[kLanes * (kMostPieceDepth + 16)];
  HWY_ALIGN float values[kMostPieceDepth], rotated[kCoarseInt8Depth];
  HWY_ALIGN float scales[kLanes] = {};
  std::fill(words + rows * stride, words + kLanes * stride, 0.0F);
  for (int64_t j = 0; j < rows; ++j) {
    const int64_t first = b.offset + (first_row + j) * b.stride + block.first_depth;
    if (first_row + j + kRowsAhead < b.rows) prefetch(reader, first + kRowsAhead * b.stride, depth);
    float* row = words + j * stride;
    widen_into(reader, first, depth, arithmetic == Arithmetic::kFp32 ? row : values);
    if (arithmetic == Arithmetic::kBf16) bf16_row(values, depth, row);
    if (arithmetic == Arithmetic::kInt16) scales[j] = int16_row(values, depth, row).scale;
    if (is_int8(arithmetic)) scales[j] = int8_column(values, depth, rotated, row);
  }
  if (is_integer(arithmetic)) hn::Store(hn::Load(kF, scales), kF, std::exchange(half, half + kPanel));
  transpose_lanes(words, stride, count, half, kPanel);
}

// Converts a block of an untransposed B to floats, [depth][kPanel] for each panel, padded with zeros.
template <class Reader>
HWY_NOINLINE void widen_columns(Reader reader, const BlockOfB& block, float* panels, int64_t panel_step) {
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

// Writes the left or right half of a panel, from kLanes columns of floats [depth][kPanel], which it may overwrite.
HWY_NOINLINE HWY_FLATTEN inline void round_columns(Arithmetic arithmetic, float* values, int64_t depth, float* out) {
  if (arithmetic == Arithmetic::kInt16) int16_columns(values, depth, out);
  if (is_int8(arithmetic)) int8_columns(values, depth, out);
  if (arithmetic == Arithmetic::kBf16) bf16_columns({values, depth, kLanes, kPanel}, out, kPanel);
}

// Writes the block's panels from an untransposed B.
template <class Reader>
void fill_from_columns(Reader reader, const BlockOfB& block, Arithmetic arithmetic, float* panels, int64_t panel_step) {
  if (arithmetic == Arithmetic::kFp32) return widen_columns(reader, block, panels, panel_step);
  // bf16 has no scale that depends on the whole depth, so it is converted in short stretches whose floats stay in L1.
  const int64_t stretch = arithmetic == Arithmetic::kBf16 ? 32 : block.depth;
  // The panels' floats must not be a power of two apart, or all of a row of B would be written to one set of L1.
  const int64_t floats_step = (round_up(stretch, kRotated) + 1) * kPanel;
  alignas(64) float floats[kBlockColumns * (kMostPieceDepth + 1)];
  for (int64_t k = 0; k < block.depth; k += stretch) {
    BlockOfB part = block;
    part.first_depth += k;
    part.depth = std::min(stretch, block.depth - k);
    widen_columns(reader, part, floats, floats_step);
    for (int64_t j = 0; j < block.columns; j += kLanes) {
      round_columns(arithmetic, floats + j / kPanel * floats_step + j % kPanel, part.depth,
                    panels + j / kPanel * panel_step + k / 2 * kPanel + j % kPanel);
    }
  }
}

// Writes the block's panels, `panel_step` floats apart. If no column falls in the right half of the last panel, that
// half may be left unwritten.
HWY_NOINLINE inline void fill_panels(const BlockOfB& block, Arithmetic arithmetic, float* panels, int64_t panel_step) {
  with_reader(block.b, [&](auto reader) HWY_ATTR {
    if (!block.transposed) return fill_from_columns(reader, block, arithmetic, panels, panel_step);
    for (int64_t j = 0; j < block.columns; j += kLanes)
      fill_from_rows(reader, block, j, arithmetic, panels + j / kPanel * panel_step + j % kPanel);
  });
}

}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

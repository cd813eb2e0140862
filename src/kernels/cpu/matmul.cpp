#include "kernels/cpu/matmul.h"

#include <deque>
#include <numeric>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matmul.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/panels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {
namespace {

// The block of B is kBlockColumns by kBlockDepth floats: 264 KiB, half of Zen 3's L2 cache. A piece of a term is
// shallower, which leaves room for an adapter's piece behind it and keeps 6 rows of A in half of L1.
constexpr int64_t kBlockDepth = 704;
constexpr int64_t kNarrow = 48;          // A transposed A with rows this short is read in place.
constexpr int64_t kFewestTaskRows = 48;  // With fewer, widening the block again costs more than another thread gains.

static_assert(kSliceColumns % kPanel == 0 && kSliceDepth % kInt16Depth == 0 && kSliceDepth % kInt8Depth == 0);

// A in integers: for each tile of rows, the chunks of its whole depth, and each piece's scales.
class QuantizedRows {
 public:
  QuantizedRows(const Context& context, ConstMatrix a, Arithmetic arithmetic)
      : a_(a),
        arithmetic_(arithmetic),
        piece_depth_(piece_depth(a.columns, arithmetic)),
        pieces_(ceil_div(a.columns, piece_depth_)),
        chunks_(chunks_in(a.columns, arithmetic)),
        words_(context.arena->make<int32_t>(ceil_div(a.rows, kIntegerRows) * chunks_ * kChunkSize)),
        scales_(context.arena->make<RowScale>(round_up(a.rows, kIntegerRows) * pieces_)) {
    context.for_ranges(ceil_div(a.rows, kIntegerRows), kIntegerRows * a.columns,
                       [&](int64_t begin, int64_t end) HWY_ATTR {
                         for (int64_t row = begin * kIntegerRows; row < end * kIntegerRows; ++row) quantize(row);
                       });
  }

  bool holds(const Term& term) const {
    const ConstMatrix& a = term.a;
    return a.data == a_.data && a.rows == a_.rows && a.columns == a_.columns && a.stride == a_.stride &&
           term.arithmetic == arithmetic_;
  }
  // `row` starts a tile.
  IntegerRows from(int64_t row, int64_t piece, int64_t first_chunk, int64_t chunks) const {
    return {&words_[(row * chunks_ + first_chunk * kIntegerRows) * kChunkWords],
            &scales_[row * pieces_ + piece * kIntegerRows], chunks};
  }

 private:
  // The rows that pad the last tile repeat A's last.
  void quantize(int64_t row) {
    const float* values = a_.row(std::min(row, a_.rows - 1));
    const int64_t in_tile = row % kIntegerRows;
    int32_t* words = &words_[((row - in_tile) * chunks_ + in_tile) * kChunkWords];
    RowScale* scale = &scales_[(row - in_tile) * pieces_ + in_tile];
    const int64_t piece_size = chunks_in(piece_depth_, arithmetic_) * kChunkSize;
    for (int64_t k = 0; k < a_.columns; k += piece_depth_, words += piece_size, scale += kIntegerRows) {
      const int64_t count = std::min(piece_depth_, a_.columns - k);
      *scale =
          arithmetic_ == Arithmetic::kInt8 ? int8_row(values + k, count, words) : int16_row(values + k, count, words);
    }
  }

  ConstMatrix a_;
  Arithmetic arithmetic_;
  int64_t piece_depth_, pieces_, chunks_;
  Arena::Buffer<int32_t> words_;
  Arena::Buffer<RowScale> scales_;
};

// A transposed A, tile by tile: [row / kTileRows][depth][kTileRows]. As it is stored, a tile has a cache line for each
// depth, all in a few cache sets, and every block of columns would gather them again. This is a weight's gradient.
class PackedRows {
 public:
  static bool repays(const Term& term, const Matrix& c) {
    constexpr int64_t kMostValues = 1 << 22;
    return term.transpose_a && term.a.stride > kNarrow && c.columns > kBlockColumns &&
           term.a.rows * term.a.columns <= kMostValues;
  }

  PackedRows(const Context& context, ConstMatrix a)
      : depth_(a.rows), values_(context.arena->make<float>(round_up(a.columns, kTileRows) * a.rows)) {
    constexpr int64_t kDepths = 8;  // As many lines as one set of L1 holds.
    context.for_ranges(ceil_div(depth_, kDepths), kDepths * a.columns, [&](int64_t begin, int64_t end) HWY_ATTR {
      for (int64_t first = begin * kDepths; first < end * kDepths; first += kDepths) {
        for (int64_t row = 0; row < a.columns; row += kTileRows) {
          with_rows(a.columns - row, [&](auto rows) HWY_ATTR {
            for (int64_t k = first; k < std::min(first + kDepths, depth_); ++k)
              hwy::CopyBytes<rows * sizeof(float)>(a.row(k) + row, at(row, k));
          });
        }
      }
    });
  }

  float* at(int64_t row, int64_t k) const { return &values_[row * depth_ + k * kTileRows]; }

 private:
  int64_t depth_;
  Arena::Buffer<float> values_;
};

// A stretch of one term's depth.
struct Piece {
  const Term* term;
  const QuantizedRows* quantized;  // Null unless the term is in integers.
  const PackedRows* packed;        // May be null.
  int64_t index;                   // Among the term's pieces.
  int64_t begin;
  int64_t depth;
  int64_t first_chunk;  // In integers, those of `begin` and `depth`.
  int64_t chunks;

  int64_t rows() const { return panel_rows(depth, term->arithmetic); }
};

// A rectangle of one product's C.
struct Task {
  const Product* product;
  std::span<const Piece> pieces;
  int64_t row_begin, row_end;
  int64_t column_begin, columns;
};

// Where a piece's panels for a task's columns are.
struct Panels {
  const float* data;
  int64_t step;
};

// Those that were prepared, or else ones that are filled now, in `room`.
Panels panels_for(const Task& task, const Piece& piece, float* room) {
  const Term& term = *piece.term;
  if (const Prepared& prepared = term.prepared; prepared.data != nullptr) {
    const int64_t step = prepared_rows(prepared.whole_depth, term.arithmetic) * kPanel;
    return {prepared.data + (prepared.first_column + task.column_begin) / kPanel * step +
                prepared_rows(prepared.first_depth + piece.begin, term.arithmetic) * kPanel,
            step};
  }
  const int64_t step = piece.rows() * kPanel;
  fill_panels({term.b, term.transpose_b, piece.begin, piece.depth, task.column_begin, task.columns}, term.arithmetic,
              room, step);
  return {room, step};
}

// Runs up to kTileRows rows of A over a piece's panels. `c` is those rows of the task's columns.
template <int Rows>
void multiply_floats(const Piece& piece, Panels panels, int64_t row, Matrix c, bool accumulate) {
  const Term& term = *piece.term;
  float gathered[kMostPieceDepth * Rows];
  Strided a{gathered, 1, Rows};
  if (!term.transpose_a) {
    a = {term.a.row(row) + piece.begin, term.a.stride, 1};
  } else if (piece.packed != nullptr) {
    a = {piece.packed->at(row, piece.begin), 1, kTileRows};
  } else if (term.a.stride <= kNarrow) {
    a = {term.a.row(piece.begin) + row, 1, term.a.stride};
  } else {  // Once for all the panels.
    const float* from = term.a.row(piece.begin) + row;
    for (int64_t k = 0; k < piece.depth; ++k, from += term.a.stride)
      hwy::CopyBytes<Rows * sizeof(float)>(from, gathered + k * Rows);
  }
  for (int64_t j = 0; j < c.columns; j += kPanel, panels.data += panels.step) {
    float_tile<Rows>(a, panels.data, kPanel, piece.depth, term.alpha,
                     {c.data + j, c.stride, std::min(kPanel, c.columns - j), accumulate});
  }
}

// `c` has room for kIntegerRows rows of whole panels.
template <Arithmetic Kind>
void multiply_integers(const Piece& piece, Panels panels, int64_t row, Matrix c, bool accumulate) {
  const IntegerRows a = piece.quantized->from(row, piece.index, piece.first_chunk, piece.chunks);
  const auto tile = 2 * c.rows > kIntegerRows ? integer_tile<Kind, kIntegerRows> : integer_tile<Kind, kIntegerRows / 2>;
  for (int64_t j = 0; j < c.columns; j += kPanel, panels.data += panels.step)
    tile(a, panels.data, {c.data + j, c.stride, kPanel, accumulate});
}

void multiply_piece(const Piece& piece, Panels panels, int64_t row, Matrix c, bool accumulate) {
  if (piece.term->arithmetic == Arithmetic::kInt8)
    return multiply_integers<Arithmetic::kInt8>(piece, panels, row, c, accumulate);
  if (piece.term->arithmetic == Arithmetic::kInt16)
    return multiply_integers<Arithmetic::kInt16>(piece, panels, row, c, accumulate);
  for (int64_t i = 0; i < c.rows; i += kTileRows) {
    with_rows(c.rows - i, [&](auto rows) HWY_ATTR {
      multiply_floats<rows>(piece, panels, row + i, c.slice_rows(i, rows), accumulate);
    });
  }
}

// Adds up the pieces of one block for up to kIntegerRows rows. Integer pieces are shallow, so they are summed in a
// buffer: rows of C are far apart, and would evict one another from the cache between pieces.
void multiply_block(std::span<const Piece> pieces, std::span<const Panels> panels, int64_t row, Matrix c,
                    bool accumulate) {
  if (std::ranges::all_of(pieces, [](const Piece& piece) { return piece.quantized == nullptr; })) {
    for (size_t i = 0; i < pieces.size(); ++i) multiply_piece(pieces[i], panels[i], row, c, accumulate || i > 0);
    return;
  }
  alignas(64) float buffer[kIntegerRows * kBlockColumns];
  const Matrix sums{buffer, c.rows, round_up(c.columns, kPanel), kBlockColumns};
  if (pieces[0].quantized == nullptr) std::ranges::fill(buffer, 0.0F);  // It leaves out the rows that pad the tile.
  for (int64_t i = 0; i < c.rows; ++i) {
    for (int64_t j = 0; j < c.columns; j += 16) hwy::Prefetch(c.row(i) + j);
  }
  for (size_t i = 0; i < pieces.size(); ++i) multiply_piece(pieces[i], panels[i], row, sums, i > 0);
  for (int64_t i = 0; i < c.rows; ++i) (accumulate ? add_into : scale_into)(sums.row(i), 1, c.columns, c.row(i));
}

void run_task(const Task& task) {
  alignas(64) float block[kBlockColumns * kBlockDepth];
  const Matrix c = task.product->c.slice_columns(task.column_begin, task.columns);
  std::vector<Panels> panels;
  for (size_t first = 0, last = 0; first < task.pieces.size(); first = last) {
    panels.clear();
    for (int64_t used = 0; last < task.pieces.size() && used + task.pieces[last].rows() <= kBlockDepth; ++last) {
      panels.push_back(panels_for(task, task.pieces[last], block + used * kBlockColumns));
      used += task.pieces[last].rows();
    }
    for (int64_t row = task.row_begin; row < task.row_end; row += kIntegerRows) {
      multiply_block(task.pieces.subspan(first, last - first), panels, row,
                     c.slice_rows(row, std::min(kIntegerRows, task.row_end - row)),
                     task.product->accumulate || first > 0);
    }
  }
}

// Cuts C by columns, and by rows too where the threads would otherwise get unequal shares.
void add_tasks(const Product& product, std::span<const Piece> pieces, int64_t threads, std::vector<Task>& tasks) {
  const Matrix& c = product.c;
  const int64_t blocks = ceil_div(c.columns, kBlockColumns);
  const int64_t wanted = blocks >= 8 * threads ? 1 : threads / std::gcd(blocks, threads);
  const int64_t splits = std::clamp<int64_t>(c.rows / kFewestTaskRows, 1, wanted);
  const int64_t rows = round_up(ceil_div(c.rows, splits), kIntegerRows);
  for (int64_t column = 0; column < c.columns; column += kBlockColumns) {
    for (int64_t row = 0; row < c.rows; row += rows) {
      tasks.push_back(
          {&product, pieces, row, std::min(c.rows, row + rows), column, std::min(kBlockColumns, c.columns - column)});
    }
  }
}

void multiply_all(const Context& context, std::span<const Product> products) {
  std::deque<QuantizedRows> quantized;  // Q, K and V share theirs.
  const auto quantize = [&](const Term& term) HWY_ATTR {
    const auto found = std::ranges::find_if(quantized, [&](const QuantizedRows& rows) { return rows.holds(term); });
    return found != quantized.end() ? &*found : &quantized.emplace_back(context, term.a, term.arithmetic);
  };
  std::deque<PackedRows> packed;
  std::vector<std::vector<Piece>> pieces(products.size());
  std::vector<Task> tasks;
  for (size_t i = 0; i < products.size(); ++i) {
    for (const Term& term : products[i].terms) {
      const QuantizedRows* rows = term.arithmetic != Arithmetic::kFp32 ? quantize(term) : nullptr;
      const PackedRows* tiles =
          PackedRows::repays(term, products[i].c) ? &packed.emplace_back(context, term.a) : nullptr;
      const int64_t step = piece_depth(term.depth(), term.arithmetic);
      for (int64_t k = 0; k < term.depth(); k += step) {
        const int64_t depth = std::min(step, term.depth() - k);
        pieces[i].push_back(
            {&term, rows, tiles, k / step, k, depth, chunks_in(k, term.arithmetic), chunks_in(depth, term.arithmetic)});
      }
    }
    add_tasks(products[i], pieces[i], context.threads, tasks);
  }
  context.run(std::ssize(tasks), [&](int64_t task) HWY_ATTR { run_task(tasks[task]); });
}

// The layout is [panel][piece], so that the pieces of a block are one stream for each panel.
int64_t size_when_prepared(int64_t depth, int64_t columns, Arithmetic arithmetic) {
  return prepared_rows(depth, arithmetic) * round_up(columns, kPanel);
}

void prepare_panels(const Context& context, const Stored& b, bool transpose_b, Arithmetic arithmetic, float* room) {
  const int64_t depth = transpose_b ? b.columns : b.rows;
  const int64_t columns = transpose_b ? b.rows : b.columns;
  const int64_t piece = piece_depth(depth, arithmetic);
  const int64_t step = prepared_rows(depth, arithmetic) * kPanel;
  context.run(ceil_div(columns, kBlockColumns), [&](int64_t task) HWY_ATTR {
    const int64_t column = task * kBlockColumns;
    for (int64_t k = 0; k < depth; k += piece) {
      fill_panels({b, transpose_b, k, std::min(piece, depth - k), column, std::min(kBlockColumns, columns - column)},
                  arithmetic, room + column / kPanel * step + prepared_rows(k, arithmetic) * kPanel, step);
    }
  });
}

}  // namespace
}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::kernels::cpu {

HWY_EXPORT(multiply_all);
HWY_EXPORT(size_when_prepared);
HWY_EXPORT(prepare_panels);

int64_t prepared_size(int64_t depth, int64_t columns, Arithmetic arithmetic) {
  return HWY_DYNAMIC_DISPATCH(size_when_prepared)(depth, columns, arithmetic);
}

Prepared prepare(const Context& context, const Stored& b, bool transpose_b, Arithmetic arithmetic, float* room) {
  HWY_DYNAMIC_DISPATCH(prepare_panels)(context, b, transpose_b, arithmetic, room);
  return {room, transpose_b ? b.columns : b.rows};
}

void multiply(const Context& context, std::span<const Product> products) {
  HWY_DYNAMIC_DISPATCH(multiply_all)(context, products);
}

}  // namespace graft::kernels::cpu
#endif

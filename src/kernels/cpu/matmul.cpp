#include "kernels/cpu/matmul.h"

#include <deque>
#include <numeric>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matmul.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/int16-inl.h"
#include "kernels/cpu/widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {
namespace {

// The block of B is kBlockColumns by kBlockDepth floats: 264 KiB, half of Zen 3's L2 cache. A piece of a term is
// shallower, which leaves room for an adapter's piece behind it and keeps 6 rows of A in half of L1.
constexpr int64_t kBlockColumns = 96;
constexpr int64_t kBlockDepth = 704;
constexpr int64_t kMostPieceDepth = 640;
constexpr int64_t kNarrow = 48;          // A transposed A with rows this short is read in place.
constexpr int64_t kFewestTaskRows = 48;  // With fewer, widening the block again costs more than another thread gains.

// Equal pieces, in whole NF4 blocks.
int64_t piece_depth(int64_t depth) { return round_up(ceil_div(depth, ceil_div(depth, kMostPieceDepth)), kNf4Block); }

// A in 16-bit integers, piece by piece: values [piece][row][depth of a piece], scales [piece][row].
class QuantizedRows {
 public:
  QuantizedRows(const Context& context, ConstMatrix a)
      : a_(a),
        depth_(piece_depth(a.columns)),
        values_(context.arena->make<int16_t>(round_up(a.columns, depth_) * a.rows)),
        scales_(context.arena->make<float>(ceil_div(a.columns, depth_) * a.rows)) {
    context.for_ranges(a.rows, a.columns, [&](int64_t begin, int64_t end) HWY_ATTR {
      for (int64_t row = begin; row < end; ++row) {
        for (int64_t k = 0; k < a.columns; k += depth_) {
          const int64_t at = index(row, k);
          scales_[at] = quantize_row(a.row(row) + k, std::min(depth_, a.columns - k), &values_[at * depth_]);
        }
      }
    });
  }

  bool holds(ConstMatrix a) const {
    return a.data == a_.data && a.rows == a_.rows && a.columns == a_.columns && a.stride == a_.stride;
  }
  Int16Rows from(int64_t row, int64_t k) const {
    return {&values_[index(row, k) * depth_], depth_, &scales_[index(row, k)]};
  }

 private:
  int64_t index(int64_t row, int64_t k) const { return k / depth_ * a_.rows + row; }

  ConstMatrix a_;
  int64_t depth_;
  Arena::Buffer<int16_t> values_;
  Arena::Buffer<float> scales_;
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
  int64_t begin;
  int64_t depth;

  int64_t panel_rows() const { return quantized != nullptr ? int16_panel_rows(depth) : depth; }
};

// A rectangle of one product's C.
struct Task {
  const Product* product;
  std::span<const Piece> pieces;
  int64_t row_begin, row_end;
  int64_t column_begin, columns;
};

// Makes a panel [depth][kPanel] of B from kPanel of its stored rows, or fewer and zeros.
template <class Reader>
void widen_transposed(Reader reader, const Piece& piece, int64_t first_row, int64_t rows, float* panel) {
  constexpr int64_t kStretch = 128;  // The rows and their transpose stay in L1.
  const Stored& b = piece.term->b;
  HWY_ALIGN float widened[kPanel * kStretch];
  if (rows < kPanel) std::fill_n(widened, kPanel * kStretch, 0.0F);
  for (int64_t k = 0; k < piece.depth; k += kStretch) {
    const int64_t count = std::min(kStretch, piece.depth - k);
    for (int64_t j = 0; j < rows; ++j) {
      const int64_t first = b.offset + (first_row + j) * b.stride + piece.begin + k;
      if (first_row + j + kPanel < b.rows) prefetch(reader, first + kPanel * b.stride, count);
      widen_into(reader, first, count, widened + j * kStretch);
    }
    transpose_into_panel(widened, kStretch, count, panel + k * kPanel);
  }
}

// Makes the panels of B's stored columns [first_column, first_column + columns), padded with zeros.
template <class Reader>
void widen_plain(Reader reader, const Piece& piece, int64_t first_column, int64_t columns, float* panels) {
  constexpr int64_t kRowsAhead = 12;
  const Stored& b = piece.term->b;
  const int64_t panel_size = piece.depth * kPanel;
  if (columns % kPanel != 0) std::fill_n(panels + columns / kPanel * panel_size, panel_size, 0.0F);
  for (int64_t k = 0; k < piece.depth; ++k) {
    const int64_t first = b.offset + (piece.begin + k) * b.stride + first_column;
    if (piece.begin + k + kRowsAhead < b.rows) prefetch(reader, first + kRowsAhead * b.stride, columns);
    float* row = panels + k * kPanel;
    widen(reader, first, columns, [=](uint64_t j) { return row + j / kPanel * panel_size + j % kPanel; });
  }
}

// Fills `panels` with the task's columns of a piece. `floats` is room for them in single precision.
void fill_panels(const Task& task, const Piece& piece, float* floats, float* panels) {
  const bool int16 = piece.quantized != nullptr;
  with_reader(piece.term->b, [&](auto reader) HWY_ATTR {
    if (!piece.term->transpose_b) widen_plain(reader, piece, task.column_begin, task.columns, int16 ? floats : panels);
    for (int64_t j = 0; j < task.columns; j += kPanel) {
      float* panel = panels + j * piece.panel_rows();
      if (piece.term->transpose_b) {
        widen_transposed(reader, piece, task.column_begin + j, std::min(kPanel, task.columns - j),
                         int16 ? floats : panel);
      }
      if (int16) quantize_panel(floats + (piece.term->transpose_b ? 0 : j * piece.depth), piece.depth, panel);
    }
  });
}

// Runs up to kTileRows rows of A over a piece's panels.
template <int Rows>
void multiply_rows(const Task& task, const Piece& piece, const float* panels, int64_t row, bool accumulate) {
  const Term& term = *piece.term;
  const Matrix& c = task.product->c;
  const auto output = [&](int64_t j) {
    return TileOutput{c.row(row) + task.column_begin + j, c.stride, std::min(kPanel, task.columns - j), accumulate};
  };
  if (piece.quantized != nullptr) {
    const Int16Rows a = piece.quantized->from(row, piece.begin);
    for (int64_t j = 0; j < task.columns; j += kPanel) {
      int16_tile<Rows>(a, panels + j * piece.panel_rows(), piece.depth, term.alpha, output(j));
    }
    return;
  }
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
  for (int64_t j = 0; j < task.columns; j += kPanel) {
    float_tile<Rows>(a, panels + j * piece.depth, kPanel, piece.depth, term.alpha, output(j));
  }
}

void run_task(const Task& task) {
  alignas(64) float block[kBlockColumns * kBlockDepth];
  alignas(64) float floats[kBlockColumns * kMostPieceDepth];
  for (size_t first = 0, last = 0; first < task.pieces.size(); first = last) {
    for (int64_t used = 0; last < task.pieces.size() && used + task.pieces[last].panel_rows() <= kBlockDepth; ++last) {
      fill_panels(task, task.pieces[last], floats, block + used * kBlockColumns);
      used += task.pieces[last].panel_rows();
    }
    for (int64_t row = task.row_begin; row < task.row_end; row += kTileRows) {
      with_rows(task.row_end - row, [&](auto rows) HWY_ATTR {
        const float* panels = block;
        for (size_t i = first; i < last; ++i) {
          multiply_rows<rows>(task, task.pieces[i], panels, row, task.product->accumulate || i > 0);
          panels += task.pieces[i].panel_rows() * kBlockColumns;
        }
      });
    }
  }
}

// Cuts C by columns, and by rows too where the threads would otherwise get unequal shares.
void add_tasks(const Product& product, std::span<const Piece> pieces, int64_t threads, std::vector<Task>& tasks) {
  const Matrix& c = product.c;
  const int64_t blocks = ceil_div(c.columns, kBlockColumns);
  const int64_t wanted = blocks >= 8 * threads ? 1 : threads / std::gcd(blocks, threads);
  const int64_t splits = std::clamp<int64_t>(c.rows / kFewestTaskRows, 1, wanted);
  const int64_t rows = round_up(ceil_div(c.rows, splits), kTileRows);
  for (int64_t column = 0; column < c.columns; column += kBlockColumns) {
    for (int64_t row = 0; row < c.rows; row += rows) {
      tasks.push_back(
          {&product, pieces, row, std::min(c.rows, row + rows), column, std::min(kBlockColumns, c.columns - column)});
    }
  }
}

void multiply_all(const Context& context, std::span<const Product> products) {
  std::deque<QuantizedRows> quantized;  // Q, K and V share theirs.
  const auto quantize = [&](ConstMatrix a) HWY_ATTR {
    const auto found = std::ranges::find_if(quantized, [&](const QuantizedRows& rows) { return rows.holds(a); });
    return found != quantized.end() ? &*found : &quantized.emplace_back(context, a);
  };
  std::deque<PackedRows> packed;
  std::vector<std::vector<Piece>> pieces(products.size());
  std::vector<Task> tasks;
  for (size_t i = 0; i < products.size(); ++i) {
    for (const Term& term : products[i].terms) {
      const QuantizedRows* rows = term.int16 ? quantize(term.a) : nullptr;
      const PackedRows* tiles =
          PackedRows::repays(term, products[i].c) ? &packed.emplace_back(context, term.a) : nullptr;
      const int64_t step = piece_depth(term.depth());
      for (int64_t k = 0; k < term.depth(); k += step)
        pieces[i].push_back({&term, rows, tiles, k, std::min(step, term.depth() - k)});
    }
    add_tasks(products[i], pieces[i], context.threads, tasks);
  }
  context.run(std::ssize(tasks), [&](int64_t task) HWY_ATTR { run_task(tasks[task]); });
}

}  // namespace
}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::kernels::cpu {

HWY_EXPORT(multiply_all);

void multiply(const Context& context, std::span<const Product> products) {
  HWY_DYNAMIC_DISPATCH(multiply_all)(context, products);
}

}  // namespace graft::kernels::cpu
#endif

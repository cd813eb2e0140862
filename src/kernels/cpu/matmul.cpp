// Divides matrix products into tasks and cache-sized blocks. gemm/ has the packing and the register tile.
#include "kernels/cpu/matmul.h"

#include <array>
#include <deque>
#include <tuple>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matmul.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/gemm/panels-inl.h"
#include "kernels/cpu/gemm/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {
namespace {

// Sizes of a block of B, in panel rows. A block holds one piece of a term in fp32 or 16 bits, or several in int8,
// followed by the adapters' short pieces. The largest block is half of Zen 3's L2 cache. In 16 or 8 bits, the next
// block fits there too.
constexpr int64_t kUsualBlockRows = 352;
constexpr int64_t kRowsForAdapters = 64;
constexpr size_t kMostBlockPieces = 16;
constexpr int64_t kMostBlockRows = kMostPieceDepth + kRowsForAdapters;
// Threads split C by rows only if each gets this many. Rows that stay on one core from one kernel to the next don't
// move between caches, but B must then be read (if prepared) or packed (if not) once for each group of rows.
constexpr int64_t kFewestPreparedRows = 120;
constexpr int64_t kFewestFilledRows = 384;
// With fewer rows than this, packing the block again costs more than another thread gains.
constexpr int64_t kFewestTaskRows = 48;
constexpr int64_t kFewestTaskColumns = 64;
// All of a block's pieces are applied to this many rows of C before the next rows, so that those stay in the cache.
// bf16 takes more, because it has few pieces and AMX wants whole tiles.
constexpr int64_t kRowsAtOnce = 24;
constexpr int64_t kBf16RowsAtOnce = 96;

static_assert(kSliceColumns % kPanel == 0 && kSliceDepth % kInt16Depth == 0 && kSliceDepth % kInt8Depth == 0 &&
              kSliceDepth % kCoarseInt8Depth == 0);

// A cache of packed left operands. Terms with the same A share one, as the projections of Q, K and V do.
class PackedOperands {
 public:
  // Returns the term's packed A, which fill() will write, or null if the tile can read A in place.
  const PackedMatrix* of(const Context& context, const Term& term) {
    if (term.arithmetic == Arithmetic::kFp32 && !term.transpose_a) return nullptr;
    const auto found =
        std::ranges::find_if(entries_, [&](const Entry& entry) { return has_same_a(*entry.term, term); });
    if (found != entries_.end()) return &found->packed;
    const int64_t piece = piece_depth(term.depth(), term.arithmetic);
    entries_.push_back({&term, PackedMatrix(*context.arena, rows_of(term), term.depth(), piece, term.arithmetic)});
    return &entries_.back().packed;
  }

  // Packs the operands that were added since the last call.
  void fill(const Context& context) {
    for (; filled_ < entries_.size(); ++filled_) {
      const auto& [term, packed] = entries_[filled_];
      const int64_t step = term->transpose_a ? PackedMatrix::kTransposedRows : 1;
      const int64_t rows = rows_of(*term);
      context.for_ranges(ceil_div(rows, step), step * term->depth(), [&](int64_t begin, int64_t end) HWY_ATTR {
        const int64_t first = begin * step;
        const int64_t count = std::min(rows, end * step) - first;
        term->transpose_a ? packed.set_transposed(first, 0, term->a.slice_columns(first, count))
                          : packed.set_rows(first, term->a.slice_rows(first, count));
      });
    }
  }

 private:
  struct Entry {
    const Term* term;
    PackedMatrix packed;
  };

  static int64_t rows_of(const Term& term) { return term.transpose_a ? term.a.columns : term.a.rows; }
  static bool has_same_a(const Term& x, const Term& y) {
    const auto key = [](const Term& term) {
      return std::tuple(term.a.data, term.a.rows, term.a.columns, term.a.stride, term.transpose_a, term.arithmetic);
    };
    return key(x) == key(y);
  }

  std::deque<Entry> entries_;
  size_t filled_ = 0;
};

// A stretch of one term's depth.
struct Piece {
  const Term* term;
  WordRows a;
  int64_t begin;
  int64_t depth;

  int64_t rows() const { return panel_rows(depth, term->arithmetic); }
};

// A rectangle of one product's C.
struct Task {
  const Product* product;
  std::span<const Piece> pieces;
  int64_t row_begin, row_end;
  int64_t column_begin, columns;

  BlockOfB block_of(const Piece& piece) const {
    return {piece.term->b, piece.term->transpose_b, piece.begin, piece.depth, column_begin, columns};
  }
};

// Returns the first of `pieces`, and as many more as fit in one block with it.
std::span<const Piece> first_block(std::span<const Piece> pieces) {
  const int64_t room = std::max(kUsualBlockRows, pieces[0].rows()) + kRowsForAdapters;
  size_t count = 0;
  for (int64_t used = 0; count < std::min(pieces.size(), kMostBlockPieces) && used + pieces[count].rows() <= room;
       ++count)
    used += pieces[count].rows();
  return pieces.first(count);
}

Panels prepared_panels(const Task& task, const Piece& piece) {
  const Term& term = *piece.term;
  const Prepared& prepared = term.prepared;
  const int64_t step = prepared_rows(prepared.whole_depth, term.arithmetic) * kPanel;
  return {prepared.data + (prepared.first_column + task.column_begin) / kPanel * step +
              prepared_rows(prepared.first_depth + piece.begin, term.arithmetic) * kPanel,
          step};
}

// Returns the piece's prepared panels if there are any, and otherwise packs them into `room`.
Panels panels_for(const Task& task, const Piece& piece, float* room) {
  if (piece.term->prepared.data != nullptr) return prepared_panels(task, piece);
  const int64_t step = piece.rows() * kPanel;
  fill_panels(task.block_of(piece), piece.term->arithmetic, room, step);
  return {room, step};
}

// Appends to `room`, until it is full, the addresses to prefetch for a piece: its prepared panels, or B's stored
// values.
void list_prefetches(const Task& task, const Piece& piece, std::span<const char*>& room) {
  const auto add = [&](const void* begin, const void* end) {
    for (const auto* run = static_cast<const char*>(begin); run < end && !room.empty(); run += Prefetches::kBytes) {
      room[0] = run;
      room = room.subspan(1);
    }
  };
  if (piece.term->prepared.data != nullptr) {
    Panels panels = prepared_panels(task, piece);
    for (int64_t j = 0; j < task.columns; j += kPanel, panels.data += panels.step)
      add(panels.data, panels.data + piece.rows() * kPanel);
    return;
  }
  const Stored& b = piece.term->b;
  const Stored block = piece.term->transpose_b
                           ? b.slice_rows(task.column_begin, task.columns).slice_columns(piece.begin, piece.depth)
                           : b.slice_rows(piece.begin, piece.depth).slice_columns(task.column_begin, task.columns);
  with_reader(block, [&](auto reader) HWY_ATTR {
    for (int64_t i = 0, first = block.offset; i < block.rows; ++i, first += block.stride)
      add(reader.address(first), reader.address(first + block.columns));
  });
}

// `next` is the task that this thread will probably run after this one, or null.
void run_task(const Task& task, const Task* next) {
  alignas(64) float room[kBlockColumns * kMostBlockRows];
  const Matrix c = task.product->c.slice_columns(task.column_begin, task.columns);
  std::array<Panels, kMostBlockPieces> panels;
  std::array<const char*, 2048> runs;  // This is enough for a block in fp32.
  bool accumulate = task.product->accumulate;
  for (std::span<const Piece> left = task.pieces; !left.empty(); accumulate = true) {
    const std::span<const Piece> block = first_block(left);
    left = left.subspan(block.size());
    for (size_t i = 0, used = 0; i < block.size(); used += block[i++].rows())
      panels[i] = panels_for(task, block[i], room + used * kBlockColumns);
    std::span<const char*> unlisted = runs;
    // Only a task with enough rows prefetches the next block, since a short one would end before it had fetched much.
    if (const Task* ahead = left.empty() ? next : &task; ahead && task.row_end - task.row_begin >= kFewestTaskRows) {
      for (const Piece& piece : first_block(left.empty() ? ahead->pieces : left))
        list_prefetches(*ahead, piece, unlisted);
    }
    Prefetches prefetches{{runs.data(), unlisted.data()}};
    const int64_t step = block[0].a.arithmetic == Arithmetic::kBf16 ? kBf16RowsAtOnce : kRowsAtOnce;
    for (int64_t row = task.row_begin; row < task.row_end; row += step) {
      const Matrix rows = c.slice_rows(row, std::min(step, task.row_end - row));
      for (size_t i = 0; i < block.size(); ++i) {
        const Destination to{rows, accumulate || i > 0, block[i].term->alpha, /*is_cached=*/i > 0};
        multiply_words(block[i].a.from_row(row), panels[i], to, prefetches);
      }
    }
  }
}

// Splits C into a rectangle for each thread, and appends the rectangle's column blocks to that thread's list of tasks.
void deal_tasks(const Product& product, std::span<const Piece> pieces, std::span<std::vector<Task>> lists) {
  const Matrix& c = product.c;
  const int64_t threads = std::ssize(lists);
  const bool is_prepared = product.terms[0].prepared.data != nullptr;
  const int64_t row_groups_for_locality = c.rows / (is_prepared ? kFewestPreparedRows : kFewestFilledRows);
  const int64_t column_groups = std::clamp<int64_t>(c.columns / kFewestTaskColumns, 1,
                                                    threads / std::clamp<int64_t>(row_groups_for_locality, 1, threads));
  const int64_t row_groups = std::clamp<int64_t>(c.rows / kFewestTaskRows, 1, threads / column_groups);
  const auto row_at = [&](int64_t i) { return std::min(c.rows, round_up(c.rows * i / row_groups, kTileRows)); };
  const auto column_at = [&](int64_t j) {
    return std::min(c.columns, round_up(c.columns * j / column_groups, kPanel));
  };
  for (int64_t cell = 0; cell < row_groups * column_groups; ++cell) {
    const int64_t i = cell / column_groups;
    const int64_t end = column_at(cell % column_groups + 1);
    for (int64_t column = column_at(cell % column_groups); column < end; column += kBlockColumns) {
      lists[cell * threads / (row_groups * column_groups)].push_back(
          {&product, pieces, row_at(i), row_at(i + 1), column, std::min(kBlockColumns, end - column)});
    }
  }
}

// A thread that finishes early steals from another's list, so the last task of each list is split into small ones.
void split_last_task(std::vector<Task>& tasks) {
  if (tasks.empty() || tasks.back().product->terms[0].prepared.data == nullptr) return;
  Task part = tasks.back();
  tasks.pop_back();
  for (const int64_t end = part.row_end; part.row_begin < end; part.row_begin = part.row_end) {
    part.row_end = std::min(end, part.row_begin + kFewestTaskRows);
    tasks.push_back(part);
  }
}

void multiply_side_by_side(const Context& context, std::span<const Product> products, PackedOperands& operands) {
  if (products.empty()) return;
  std::vector<std::vector<Piece>> pieces(products.size());
  std::vector<std::vector<Task>> lists(context.threads);
  for (size_t i = 0; i < products.size(); ++i) {
    for (const Term& term : products[i].terms) {
      const PackedMatrix* packed = operands.of(context, term);
      const int64_t step = piece_depth(term.depth(), term.arithmetic);
      for (int64_t k = 0; k < term.depth(); k += step) {
        const int64_t depth = std::min(step, term.depth() - k);
        const WordRows a = packed ? packed->piece(k / step, depth) : WordRows::in_fp32(term.a.slice_columns(k, depth));
        pieces[i].push_back({&term, a, k, depth});
      }
    }
    deal_tasks(products[i], pieces[i], lists);
  }
  std::vector<Task> tasks;
  for (std::vector<Task>& list : lists) {
    split_last_task(list);
    tasks.insert(tasks.end(), list.begin(), list.end());
  }
  operands.fill(context);
  const int64_t count = std::ssize(tasks);
  context.run(count, [&](int64_t i) HWY_ATTR { run_task(tasks[i], i + 1 < count ? &tasks[i + 1] : nullptr); });
}

void multiply_all(const Context& context, std::span<const Product> first, std::span<const Product> second) {
  PackedOperands operands;
  multiply_side_by_side(context, first, operands);
  multiply_side_by_side(context, second, operands);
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

void multiply(const Context& context, std::span<const Product> products, std::span<const Product> afterwards) {
  HWY_DYNAMIC_DISPATCH(multiply_all)(context, products, afterwards);
}

}  // namespace graft::kernels::cpu
#endif

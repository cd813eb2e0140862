// One thread's attention for one key-value head and a run of one segment's tokens.
//
// Scores are held transposed: a row for each key, and a column for each query. The softmax then needs no reduction
// across a vector's lanes. The columns go through the query heads that share the key-value head, token after token, so
// a block has few tokens and little is computed above the diagonal.
//
//   forward:   Sᵀ = K Qᵀ     Oᵀ = Vᵀ Pᵀ
//   backward:  Sᵀ = K Qᵀ     dPᵀ = V dOᵀ     dV = Pᵀ dO     dK = dSᵀ Q     dQᵀ = Kᵀ dSᵀ
#if defined(GRAFT_ATTENTION_PASS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_ATTENTION_PASS_INL_H
#undef GRAFT_ATTENTION_PASS_INL_H
#else
#define GRAFT_ATTENTION_PASS_INL_H
#endif

#include <limits>
#include <vector>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/gemm/panels-inl.h"
#include "kernels/cpu/gemm/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {

inline constexpr int64_t kKeyBlock = 96;    // A multiple of the tile's rows, and of the words in a cache line.
inline constexpr int64_t kQueryBlock = 64;  // A block of kKeyBlock by kQueryBlock scores fills half of L1.
inline constexpr int64_t kKeyStep = 2;      // Keys are padded with zeros to a multiple of this.

// The queries [begin, end) of a segment for one key-value head. With `group` query heads for each key-value head, query
// i belongs to token i / group and to head i % group of the group.
struct QueryRun {
  Segment segment;
  int64_t head;
  int64_t begin, end;
  // The keys that any of these queries sees. first_key is rounded down to a multiple of kKeyBlock.
  int64_t first_key, end_key;

  int64_t padded_keys() const { return round_up(end_key - first_key, kKeyStep); }
};

// Returns the address of the run's key number `key`. The matching value is value_offset() elements further on.
template <class T>
T* key_of(const Attention& attention, const QueryRun& run, const KeysValues<T>& kv, int64_t key) {
  const Segment& segment = run.segment;
  const int64_t column = run.head * attention.heads.size;
  if (key >= segment.earlier_length) return kv.batch.row(segment.begin + key - segment.earlier_length) + column;
  return (kv.earlier.data != nullptr ? kv.earlier : kv.batch).row(attention.earlier_row(segment, key)) + column;
}

// A matrix that owns its memory. It starts as zeros, and its rows are padded to whole panels.
struct ScratchMatrix : Matrix {
  ScratchMatrix(Arena& arena, int64_t height, int64_t width)
      : Matrix{nullptr, height, width, round_up(width, kPanel)}, memory(arena.make<float>(rows * stride)) {
    data = memory.get();
    clear();
  }
  void clear() const { std::fill_n(data, rows * stride, 0.0F); }

  Arena::Buffer<float> memory;
};

// Packs the right operand of a product into panels. In fp32, an operand that isn't transposed is read in place.
class RightOperand {
 public:
  RightOperand(Arena& arena, int64_t depth, int64_t columns, Arithmetic arithmetic)
      : arithmetic_(arithmetic),
        step_(panel_rows(depth, arithmetic) * kPanel),
        words_(arena.make<float>(ceil_div(columns, kPanel) * step_ + depth * kPanel)),
        floats_(&words_[ceil_div(columns, kPanel) * step_]) {}

  // The columns of `values` must be padded to whole vectors.
  Panels of(ConstMatrix values) const {
    if (arithmetic_ == Arithmetic::kFp32) return {values.data, kPanel, values.stride};
    for (int64_t j = 0; j < values.columns; j += kPanel) {
      const int64_t columns = round_up(std::min(kPanel, values.columns - j), kLanes);
      bf16_columns(values.slice_columns(j, columns), &words_[j / kPanel * step_], kPanel);
    }
    return {words_.get(), step_};
  }

  // The number of rows of `values` must be a multiple of kLanes.
  Panels of_transposed(ConstMatrix values) const {
    for (int64_t j = 0; j < values.rows; j += kLanes) {
      float* half = &words_[j / kPanel * step_ + j % kPanel];
      float* transposed = arithmetic_ == Arithmetic::kFp32 ? half : floats_;
      transpose_lanes(values.row(j), values.stride, values.columns, transposed, kPanel);
      round_columns(arithmetic_, transposed, values.columns, half);
    }
    return {words_.get(), step_};
  }

 private:
  Arithmetic arithmetic_;
  int64_t step_;
  Arena::Buffer<float> words_;
  float* floats_;
};

class AttentionPass {
 public:
  AttentionPass(Arena& arena, const Attention& attention, const QueryRun& run)
      : arena_(arena),
        in_(attention),
        run_(run),
        size_(attention.heads.size),
        group_(attention.heads.query / attention.heads.key_value),
        of_scores_(size_ <= kInt16Depth ? attention.of_scores : Arithmetic::kFp32),
        keys_(arena, run.padded_keys(), size_, size_, of_scores_),
        queries_(arena, kQueryBlock, size_),
        queries_transposed_(arena, size_, kQueryBlock, of_scores_),
        scores_(arena, kKeyBlock, kQueryBlock),
        weights_(arena, kKeyBlock, kQueryBlock, attention.of_sums),
        sums_(arena, round_up(size_, kLanes), kQueryBlock) {}

  void forward(Matrix out, float* log_sums) {
    const PackedMatrix values_transposed(arena_, size_, run_.padded_keys(), kKeyBlock, in_.of_sums);
    pack_keys(0, &keys_, nullptr);
    pack_keys(in_.value_offset(), nullptr, &values_transposed);
    for (first_ = run_.begin; first_ < run_.end; first_ += kQueryBlock) {
      const Panels queries = start_block();
      HWY_ALIGN float peaks[kQueryBlock], totals[kQueryBlock] = {};
      // The running maxima start finite, so that a query that sees no key of a block gets weights of zero and not NaN.
      std::ranges::fill(peaks, std::numeric_limits<float>::lowest());
      for (int64_t j = 0; j < columns_ && in_.sinks != nullptr; ++j) {
        peaks[j] = in_.sinks[heads_[j]];
        totals[j] = 1;
      }
      list_next_block({in_.q, out});
      for_key_blocks([&](int64_t key, Matrix scores) HWY_ATTR {
        score(queries, key, scores);
        for (int64_t j = 0; j < scores.columns; j += kLanes) softmax_step(key, scores, j, peaks + j, totals + j);
        drop(key, scores);
        add_weighted(values_transposed, key, scores);
      });
      write_sums(out, [&](int64_t j) { return 1 / totals[j]; });
      for (int64_t j = 0; j < count_; ++j) log_sums[log_sum_index(j)] = peaks[j] + std::log(totals[j]);
    }
  }

  // Accumulates into `d_keys` and `d_values`, which have a row for each of the run's padded keys.
  void backward(ConstMatrix out, const float* log_sums, const AttentionGradients& gradients, Matrix d_keys,
                Matrix d_values) {
    const PackedMatrix values(arena_, run_.padded_keys(), size_, size_, of_scores_);
    const PackedMatrix keys_transposed(arena_, size_, run_.padded_keys(), kKeyBlock, in_.of_sums);
    pack_keys(0, &keys_, &keys_transposed);
    pack_keys(in_.value_offset(), &values, nullptr);
    const ScratchMatrix d_out(arena_, kQueryBlock, size_), d_scores_room(arena_, kKeyBlock, kQueryBlock);
    const RightOperand d_out_transposed(arena_, size_, kQueryBlock, of_scores_);
    const RightOperand d_out_plain(arena_, kQueryBlock, size_, in_.of_sums);
    const RightOperand queries_plain(arena_, kQueryBlock, size_, in_.of_sums);
    const PackedMatrix left(arena_, kKeyBlock, kQueryBlock, kQueryBlock, in_.of_sums);

    for (first_ = run_.begin; first_ < run_.end; first_ += kQueryBlock) {
      const Panels queries = start_block();
      HWY_ALIGN float logs[kQueryBlock] = {}, deltas[kQueryBlock] = {};
      for (int64_t j = 0; j < count_; ++j) {
        scale_into(of_query(gradients.out, j), 1, size_, d_out.row(j));
        deltas[j] = dot(d_out.row(j), of_query(out, j), size_);
        logs[j] = log_sums[log_sum_index(j)];
      }
      const Panels d_out_columns = d_out_transposed.of_transposed(d_out.slice_rows(0, columns_));
      const Panels d_out_rows = d_out_plain.of(d_out.slice_rows(0, count_));
      const Panels query_rows = queries_plain.of(queries_.slice_rows(0, count_));
      list_next_block({in_.q, out, gradients.out, gradients.q});
      for_key_blocks([&](int64_t key, Matrix scores) HWY_ATTR {
        const Matrix d_scores{d_scores_room.data, scores.rows, scores.columns, d_scores_room.stride};
        score(queries, key, scores);
        multiply(values.piece(0, size_).from_row(key - run_.first_key), d_out_columns, d_scores, false);
        drop(key, d_scores);
        for (int64_t j = 0; j < scores.columns; j += kLanes) softmax_backward(scores, d_scores, j, logs, deltas);
        drop(key, scores);
        const auto add_to_keys = [&](Matrix weights, Panels rows, Matrix sums) HWY_ATTR {
          weights.columns = count_;
          const bool in_place = in_.of_sums == Arithmetic::kFp32;
          if (!in_place) left.set_rows(0, weights);
          multiply(in_place ? WordRows::in_fp32(weights) : left.piece(0, count_), rows,
                   sums.slice_rows(key - run_.first_key, weights.rows), true);
        };
        add_to_keys(scores, d_out_rows, d_values);
        add_to_keys(d_scores, query_rows, d_keys);
        add_weighted(keys_transposed, key, d_scores);
      });
      write_sums(gradients.q, [&](int64_t) { return in_.scale; });
    }
  }

 private:
  HWY_NOINLINE void multiply(const WordRows& a, const Panels& b, Matrix c, bool accumulate) {
    multiply_words(a, b, {.c = c, .accumulate = accumulate, .is_cached = true}, prefetches_);
  }

  // Lists the next query block's rows of these matrices, for this block's products to prefetch.
  void list_next_block(std::initializer_list<ConstMatrix> matrices) {
    const int64_t end = ceil_div(std::min(first_ + 2 * kQueryBlock, run_.end), group_);
    const int64_t bytes = group_ * size_ * int64_t{sizeof(float)};
    next_block_.clear();
    for (const ConstMatrix& matrix : matrices) {
      for (int64_t token = (first_ + kQueryBlock) / group_; token < end; ++token) {
        const float* values = matrix.row(run_.segment.begin + token) + run_.head * group_ * size_;
        for (int64_t offset = 0; offset < bytes; offset += Prefetches::kBytes)
          next_block_.push_back(reinterpret_cast<const char*>(values) + offset);
      }
    }
    prefetches_ = {next_block_};
  }

  // Packs the run's keys, or its values if `offset` is value_offset(). Either destination may be null.
  void pack_keys(int64_t offset, const PackedMatrix* as_rows, const PackedMatrix* transposed) const {
    constexpr int64_t kKeysAhead = 12;
    const ScratchMatrix gathered(arena_, kKeyBlock, size_);
    for (int64_t first = 0; first < run_.padded_keys(); first += kKeyBlock) {
      const Matrix block = gathered.slice_rows(0, std::min(kKeyBlock, run_.padded_keys() - first));
      for (int64_t i = 0, key = run_.first_key + first; i < block.rows; ++i, ++key) {
        if (key + kKeysAhead < run_.end_key)
          prefetch_values(key_of(in_, run_, in_.kv, key + kKeysAhead) + offset, size_);
        if (key < run_.end_key) {
          scale_into(key_of(in_, run_, in_.kv, key) + offset, 1, size_, block.row(i));
        } else {
          std::fill_n(block.row(i), size_, 0.0F);
        }
      }
      if (as_rows != nullptr) as_rows->set_rows(first, block);
      if (transposed != nullptr) transposed->set_transposed(0, first, block);
    }
  }

  template <class T>
  T* of_query(MatrixView<T> matrix, int64_t j) const {
    return matrix.row(tokens_[j]) + heads_[j] * size_;
  }
  int64_t log_sum_index(int64_t j) const { return tokens_[j] * in_.heads.query + heads_[j]; }

  // Gathers the block's scaled queries, and returns their transpose. Padding columns repeat the last query.
  Panels start_block() {
    count_ = std::min(kQueryBlock, run_.end - first_);
    columns_ = round_up(count_, kLanes);
    for (int64_t j = 0, token = first_ / group_, head = first_ % group_; j < columns_; ++j) {
      tokens_[j] = run_.segment.begin + token;
      heads_[j] = run_.head * group_ + head;
      ends_[j] = static_cast<int32_t>(run_.segment.earlier_length + token + 1);
      begins_[j] = in_.window == 0 ? 0 : static_cast<int32_t>(std::max<int64_t>(ends_[j] - in_.window, 0));
      if (in_.dropout.probability > 0) dropout_keys_[j] = dropout_key(in_.dropout, tokens_[j], heads_[j]);
      if (j + 1 < count_ && ++head == group_) {
        head = 0;
        ++token;
      }
    }
    for (int64_t j = 0; j < columns_; ++j) scale_into(of_query(in_.q, j), in_.scale, size_, queries_.row(j));
    sums_.clear();
    return queries_transposed_.of_transposed(queries_.slice_rows(0, columns_));
  }

  // Calls body(first key, buffer for the scores) for each block of keys that any of the block's queries sees.
  template <class Body>
  void for_key_blocks(const Body& body) const {
    const int64_t end = round_up(ends_[count_ - 1], kKeyStep);
    for (int64_t key = begins_[0] / kKeyBlock * kKeyBlock; key < end; key += kKeyBlock)
      body(key, Matrix{scores_.data, std::min(kKeyBlock, end - key), columns_, scores_.stride});
  }

  // Computes a block's soft-capped scores, with -infinity where a query can't see the key.
  void score(Panels queries, int64_t first_key, Matrix scores) {
    multiply(keys_.piece(0, size_).from_row(first_key - run_.first_key), queries, scores, false);
    for (int64_t i = 0; i < scores.rows && in_.cap != 0; ++i) soft_cap(scores.row(i), scores.columns, in_.cap);
    for (int64_t i = 0; i < scores.rows; ++i) {
      const auto key = static_cast<int32_t>(first_key + i);
      if (key >= begins_[count_ - 1] && key < ends_[0]) continue;
      for (int64_t j = 0; j < scores.columns; j += kLanes) {
        const Integers keys = hn::Set(kI32, key);
        const auto seen =
            hn::AndNot(hn::Lt(keys, hn::Load(kI32, begins_ + j)), hn::Lt(keys, hn::Load(kI32, ends_ + j)));
        float* at = scores.row(i) + j;
        hn::Store(hn::IfThenElse(hn::RebindMask(kF, seen), hn::Load(kF, at), hn::Neg(hn::Inf(kF))), kF, at);
      }
    }
  }

  // One step of the online softmax, for kLanes queries from column j on. It replaces each score with e^(score - peak),
  // where the peak is the running maximum, and rescales what was accumulated under an earlier, lower peak.
  HWY_FLATTEN void softmax_step(int64_t first_key, Matrix scores, int64_t j, float* peaks, float* totals) const {
    float* const begin = scores.data + j;
    const float* const end = begin + scores.rows * kQueryBlock;
    const V earlier = hn::Load(kF, peaks);
    V highest[2] = {earlier, earlier};
    for (const float* at = begin; at != end; at += 2 * kQueryBlock)
      unrolled<2>([&](auto i) HWY_ATTR { highest[i] = hn::Max(highest[i], hn::Load(kF, at + i * kQueryBlock)); });
    const V peak = hn::Max(highest[0], highest[1]);
    const V correction = exp_negative(hn::Sub(earlier, peak));
    if (first_key > begins_[0] && !hn::AllTrue(kF, hn::Eq(earlier, peak))) {
      for (int64_t i = 0; i < size_; ++i)
        hn::Store(hn::Mul(hn::Load(kF, sums_.row(i) + j), correction), kF, sums_.row(i) + j);
    }
    V total = hn::Zero(kF);
    for (float* at = begin; at != end; at += kQueryBlock) {
      const V weight = exp_negative(hn::Sub(hn::Load(kF, at), peak));
      total = hn::Add(total, weight);
      hn::Store(weight, kF, at);
    }
    hn::Store(peak, kF, peaks);
    hn::Store(hn::MulAdd(hn::Load(kF, totals), correction, total), kF, totals);
  }

  // For kLanes queries from column j on, replaces the scores with the probabilities P, and dP with dS = P * (dP -
  // delta).
  void softmax_backward(Matrix scores, Matrix d_scores, int64_t j, const float* log_sums, const float* deltas) const {
    const V log_sum = hn::Load(kF, log_sums + j);
    const V delta = hn::Load(kF, deltas + j);
    const float cap = in_.cap;
    for (int64_t at = j; at < scores.rows * kQueryBlock; at += kQueryBlock) {
      const V score = hn::Load(kF, scores.data + at);
      const V probability = exp_negative(hn::Sub(score, log_sum));
      const V d_score = hn::Mul(probability, hn::Sub(hn::Load(kF, d_scores.data + at), delta));
      hn::Store(probability, kF, scores.data + at);
      hn::Store(cap == 0 ? d_score : hn::Mul(d_score, soft_cap_slope(score, cap)), kF, d_scores.data + at);
    }
  }

  void drop(int64_t first_key, Matrix values) const {
    for (int64_t i = 0; i < values.rows && in_.dropout.probability > 0; ++i) {
      const auto key = hn::Set(kU32, static_cast<uint32_t>(first_key + i));
      for (int64_t j = 0; j < values.columns; j += kLanes) {
        const V factors = dropout_factors(hn::Load(kU32, dropout_keys_ + j), key, in_.dropout.probability);
        hn::Store(hn::Mul(hn::Load(kF, values.row(i) + j), factors), kF, values.row(i) + j);
      }
    }
  }

  // sums_ += (one block of the transposed keys or values) * weights
  void add_weighted(const PackedMatrix& transposed, int64_t first_key, Matrix weights) {
    multiply(transposed.piece((first_key - run_.first_key) / kKeyBlock, weights.rows), weights_.of(weights),
             sums_.slice_rows(0, size_).slice_columns(0, columns_), true);
  }

  // Writes column j of sums_, multiplied by factor(j), to query j's head of `out`.
  template <class Factor>
  void write_sums(Matrix out, const Factor& factor) const {
    for (int64_t i = 0; i < size_; i += kLanes)
      transpose_lanes(sums_.row(i), sums_.stride, columns_, queries_.data + i, queries_.stride);
    for (int64_t j = 0; j < count_; ++j) scale_into(queries_.row(j), factor(j), size_, of_query(out, j));
  }

  // For each column of the block: the keys [begin, end) that its query sees, its dropout key, its token and its head.
  HWY_ALIGN int32_t begins_[kQueryBlock] = {};
  HWY_ALIGN int32_t ends_[kQueryBlock] = {};
  HWY_ALIGN uint32_t dropout_keys_[kQueryBlock] = {};
  int64_t tokens_[kQueryBlock] = {};
  int64_t heads_[kQueryBlock] = {};
  int64_t first_ = 0;    // The block's first query.
  int64_t count_ = 0;    // The number of queries in the block.
  int64_t columns_ = 0;  // count_, rounded up to whole vectors.
  std::vector<const char*> next_block_;
  Prefetches prefetches_;

  Arena& arena_;
  const Attention& in_;
  const QueryRun& run_;
  int64_t size_, group_;
  Arithmetic of_scores_;
  PackedMatrix keys_;
  ScratchMatrix queries_;  // Already multiplied by the scale. write_sums() reuses the memory.
  RightOperand queries_transposed_;
  ScratchMatrix scores_;
  RightOperand weights_;
  ScratchMatrix sums_;  // Accumulates the transpose of the output, or of the queries' gradient.
};

}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

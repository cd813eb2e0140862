// The register tile (the microkernel) under every matrix product. One instruction multiplies a word of A by a vector of
// words of B, and adds each word's products to a 32-bit accumulator. operands-inl.h describes the words.
//
// The tile has 6 rows. With 2 vectors of columns, its 12 accumulators, B and a broadcast of A fit in AVX2's 16
// registers. With 32 registers it has 4 vectors, which takes the fewest loads for each multiplication. That matters on
// a core that is shared with another thread, where 12 rows by 2 vectors were about 7% slower.
#if defined(GRAFT_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_TILE_INL_H
#undef GRAFT_TILE_INL_H
#else
#define GRAFT_TILE_INL_H
#endif

#include <span>

#include "kernels/cpu/gemm/amx.h"
#include "kernels/cpu/gemm/operands-inl.h"
#include "kernels/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {

inline constexpr int64_t kTileRows = 6;
inline constexpr int kShortTileRows = 4;  // The tile for leftover rows, such as the last 4 of a LoRA rank of 16.
inline constexpr int kTileVectors = (kLanes == 16 || HWY_ARCH_ARM_A64) ? 4 : 2;

// A queue of memory to prefetch, as the starts of runs of kBytes. The tile prefetches one run every kWordsBetween words
// of the depth, because a burst of prefetches would stall it for as long as the misses themselves.
struct Prefetches {
  static constexpr int64_t kBytes = 256;
  static constexpr int64_t kWordsBetween = 16;
  std::span<const char* const> runs;

  HWY_INLINE void issue_one() {
    if (runs.empty()) return;
    for (int64_t offset = 0; offset < kBytes; offset += 64) __builtin_prefetch(runs[0] + offset, 0, /*to L2*/ 2);
    runs = runs.subspan(1);
  }
};

// C = alpha * A * B, or C += alpha * A * B.
struct Destination {
  Matrix c;
  bool accumulate = false;
  float alpha = 1;
  bool is_cached = false;  // C has just been written, so there is no need to prefetch it.
};

using Integers = hn::Vec<std::remove_const_t<decltype(kI32)>>;

// Multiplies integer words and accumulates. The x86 forms are assembly because GCC otherwise surrounds each VNNI
// instruction with two register copies, and on AVX2 does all the multiplications first and spills. Either halves the
// speed.
template <Arithmetic Kind, bool DotProduct>
HWY_INLINE Integers add_word_products(V a_words, V b_words, Integers sum) {
  const Integers a = hn::BitCast(kI32, a_words);
  const Integers b = hn::BitCast(kI32, b_words);
#if HWY_ARCH_ARM_A64
  if constexpr (DotProduct) {
    // SDOT is enabled for this instruction alone, so that the rest runs on any Arm. This form reads only the first word
    // of `a`.
    asm(".arch_extension dotprod\n\tsdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum.raw) : "w"(b.raw), "w"(a_words.raw[0]));
    return sum;
  }
#endif
  if constexpr (Kind == Arithmetic::kInt16) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL
    asm("vpdpwssd %2, %1, %0" : "+v"(sum.raw) : "v"(b.raw), "v"(a.raw));
    return sum;
#elif HWY_TARGET == HWY_AVX2
    __m256i product;
    asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum.raw), "=&x"(product) : "x"(a.raw), "x"(b.raw));
    return sum;
#else
    return hn::Add(sum, hn::WidenMulPairwiseAdd(kI32, hn::BitCast(kI16, a), hn::BitCast(kI16, b)));
#endif
  } else {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(b.raw), "v"(a.raw));
    return sum;
#else
    const hn::Repartition<std::conditional_t<kByteOffset == 0, int8_t, uint8_t>, Floats> bytes_of_b;
    const hn::Repartition<int8_t, Floats> bytes_of_a;
    return hn::SumOfMulQuadAccumulate(kI32, hn::BitCast(bytes_of_b, b), hn::BitCast(bytes_of_a, a), sum);
#endif
  }
}

// Multiplies fp32 or bf16 words and accumulates. The bf16 instruction is assembly because each of Highway's bf16
// targets covers only one maker's processors.
template <Arithmetic Kind, bool DotProduct>
HWY_INLINE V add_word_products(V a, V b, V sum) {
  if constexpr (Kind == Arithmetic::kFp32) {
    return hn::MulAdd(a, b, sum);
  } else {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(b.raw), "v"(a.raw));
    return sum;
#else
    const hn::Repartition<hwy::bfloat16_t, Floats> halves;
    return hn::Add(sum, hn::WidenMulPairwiseAdd(kF, hn::BitCast(halves, a), hn::BitCast(halves, b)));
#endif
  }
}

// Computes up to Rows rows of C, tile by tile. C's columns must be a multiple of Vectors * kLanes.
template <Arithmetic Kind, int Rows, int Vectors, bool DotProduct>
HWY_INLINE void tile_across(const WordRows& a, const Panels& panels, const Destination& to, Prefetches& prefetches) {
  // If C has fewer than Rows rows, the spare ones repeat its last row and are not stored.
  const int64_t last_row = to.c.rows - 1;
  const float* rows[Rows];
  unrolled<Rows>([&](auto i) HWY_ATTR { rows[i] = a.words + std::min<int64_t>(i, last_row) * a.stride; });
  const int64_t b_stride = panels.stride;
  const int64_t b_step = panels.step;
  const auto vector_of = [b_step](const float* row, auto j)
                             HWY_ATTR { return hn::LoadU(kF, row + j / 2 * b_step + j % 2 * kLanes); };

  const float* panel = panels.data;
  for (float* c = to.c.data; c != to.c.data + to.c.columns; c += Vectors * kLanes, panel += Vectors / 2 * b_step) {
    std::conditional_t<is_integer(Kind), Integers, V> sums[Rows][Vectors];
    unrolled<Rows>([&](auto i) HWY_ATTR {
      const int64_t row = std::min<int64_t>(i, last_row);
      unrolled<Vectors>([&](auto j) HWY_ATTR {
        if constexpr (is_integer(Kind)) {
          sums[i][j] = hn::Set(kI32, Kind == Arithmetic::kInt8 ? a.scales[row].first_sum : 0);
        } else {
          sums[i][j] = hn::Zero(kF);
        }
      });
    });
    for (const float *row = c, *last = c + last_row * to.c.stride; row <= last && !to.is_cached; row += to.c.stride)
      unrolled<Vectors>([&](auto j) HWY_ATTR { prefetch_to_write(row + j * kLanes); });

    const float* b = is_integer(Kind) ? panel + b_stride : panel;
    int64_t k = 0;
    do {
      prefetches.issue_one();
      const int64_t end = std::min(k + Prefetches::kWordsBetween, a.depth);
      do {
        V of_b[Vectors];
        unrolled<Vectors>([&](auto j) HWY_ATTR { of_b[j] = vector_of(b, j); });
        unrolled<Rows>([&](auto i) HWY_ATTR {
          const V word = splat(rows[i][k]);
          unrolled<Vectors>(
              [&](auto j) HWY_ATTR { sums[i][j] = add_word_products<Kind, DotProduct>(word, of_b[j], sums[i][j]); });
        });
        b += b_stride;
      } while (++k != end);
    } while (k != a.depth);

    V factors[Vectors];
    unrolled<Vectors>([&](auto j) HWY_ATTR {
      factors[j] = is_integer(Kind) ? hn::Mul(splat(to.alpha), vector_of(panel, j)) : splat(to.alpha);
    });
    const auto finish = [&, scales = a.scales, stride = to.c.stride](auto accumulate) HWY_ATTR {
      unrolled<Rows>([&](auto i) HWY_ATTR {
        if (i > last_row) return;
        const V row_scale = splat(is_integer(Kind) ? scales[i].scale : 1);
        unrolled<Vectors>([&](auto j) HWY_ATTR {
          V value, factor;
          if constexpr (is_integer(Kind)) {
            value = hn::Mul(hn::ConvertTo(kF, sums[i][j]), factors[j]);
            factor = row_scale;
          } else {
            value = sums[i][j];
            factor = factors[j];
          }
          float* out = c + i * stride + j * kLanes;
          hn::StoreU(accumulate ? hn::MulAdd(value, factor, hn::LoadU(kF, out)) : hn::Mul(value, factor), kF, out);
        });
      });
    };
    to.accumulate ? finish(std::true_type()) : finish(std::false_type());
  }
}

// Computes any number of rows of C, whose columns must be a multiple of Vectors * kLanes. `noipa` keeps the compiler
// from optimising across the call, because the inner loop needs every register.
template <Arithmetic Kind, int Vectors, bool DotProduct = false>
[[gnu::noipa]] HWY_FLATTEN void register_tile(const WordRows& a, const Panels& b, const Destination& to,
                                              Prefetches& prefetches) {
  if constexpr (HWY_ARCH_ARM_A64 && Kind == Arithmetic::kInt8 && !DotProduct) {
    if (has_dot_product()) return register_tile<Kind, Vectors, true>(a, b, to, prefetches);
  }
  const auto rows_of_c = [&](int64_t first, int64_t count) {
    return Destination{to.c.slice_rows(first, count), to.accumulate, to.alpha, to.is_cached};
  };
  int64_t row = 0;
  for (; row + kTileRows <= to.c.rows; row += kTileRows)
    tile_across<Kind, kTileRows, Vectors, DotProduct>(a.from_row(row), b, rows_of_c(row, kTileRows), prefetches);
  for (; row < to.c.rows; row += kShortTileRows) {
    const int64_t count = std::min<int64_t>(kShortTileRows, to.c.rows - row);
    tile_across<Kind, kShortTileRows, Vectors, DotProduct>(a.from_row(row), b, rows_of_c(row, count), prefetches);
  }
}

// Covers C's columns with the widest tiles that fit, then with narrower ones. The first `done` columns are skipped. The
// last columns, if they don't fill a vector, go through a buffer.
template <Arithmetic Kind, int Vectors = kTileVectors>
HWY_INLINE void multiply_in(const WordRows& a, const Panels& b, const Destination& to, Prefetches& prefetches,
                            int64_t done = 0) {
  const Matrix& c = to.c;
  const auto run_tile = [&](int64_t row, Matrix part) HWY_ATTR {
    register_tile<Kind, Vectors>(a.from_row(row), b.from_column(done), {part, to.accumulate, to.alpha, to.is_cached},
                                 prefetches);
  };
  if (const int64_t whole = (c.columns - done) / (Vectors * kLanes) * (Vectors * kLanes); whole > 0) {
    run_tile(0, c.slice_columns(done, whole));
    done += whole;
  }
  if (done == c.columns) return;
  if constexpr (Vectors > 1) {
    multiply_in<Kind, Vectors / 2>(a, b, to, prefetches, done);
  } else {
    const Partial rest{done, c.columns - done};
    for (int64_t row = 0; row < c.rows; row += kTileRows) {
      HWY_ALIGN float sums[kTileRows * kLanes];
      const Matrix buffer{sums, std::min(kTileRows, c.rows - row), kLanes, kLanes};
      for (int64_t i = 0; i < buffer.rows && to.accumulate; ++i)
        hn::Store(rest.load(c.row(row + i)), kF, buffer.row(i));
      run_tile(row, buffer);
      for (int64_t i = 0; i < buffer.rows; ++i) rest.store(hn::Load(kF, buffer.row(i)), c.row(row + i));
    }
  }
}

// If the processor has AMX, computes on it all the columns that fill whole vectors. Returns how many it computed.
HWY_INLINE int64_t multiply_with_amx([[maybe_unused]] const WordRows& a, [[maybe_unused]] const Panels& b,
                                     [[maybe_unused]] const Destination& to) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL
  if (const Matrix c = to.c.slice_columns(0, to.c.columns / kLanes * kLanes); c.columns > 0 && has_amx()) {
    multiply_on_amx({{a.words, c.rows, a.depth, a.stride}, b.data, b.step, b.stride, c, to.accumulate, to.alpha});
    return c.columns;
  }
#endif
  return 0;
}

// Runs one product on the calling thread. The depth must be at least 1.
HWY_INLINE void multiply_words(const WordRows& a, const Panels& b, const Destination& to, Prefetches& prefetches) {
  switch (a.arithmetic) {
    case Arithmetic::kFp32:
      return multiply_in<Arithmetic::kFp32>(a, b, to, prefetches);
    case Arithmetic::kInt16:
      return multiply_in<Arithmetic::kInt16>(a, b, to, prefetches);
    case Arithmetic::kInt8:
    case Arithmetic::kCoarseInt8:
      return multiply_in<Arithmetic::kInt8>(a, b, to, prefetches);
    case Arithmetic::kBf16:
      return multiply_in<Arithmetic::kBf16>(a, b, to, prefetches, multiply_with_amx(a, b, to));
  }
}

}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

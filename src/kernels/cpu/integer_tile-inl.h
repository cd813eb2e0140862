// The register tile of products in integers, and the layout of its operands.
//
// Both operands are made of 32-bit words, each of which holds consecutive depths: two in int16, or four in int8. One
// instruction multiplies a word of A by a vector of words of B, and adds each word's products to a 32-bit sum.
#if defined(GRAFT_INTEGER_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_INTEGER_TILE_INL_H
#undef GRAFT_INTEGER_TILE_INL_H
#else
#define GRAFT_INTEGER_TILE_INL_H
#endif

#include "kernels/cpu/arithmetic.h"
#include "kernels/cpu/simd.h"
#include "kernels/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {

// With 32 registers a tile holds 24 sums, which halves what is read of B for each multiplication.
inline constexpr int64_t kIntegerRows = (kLanes == 16 || HWY_ARCH_ARM_A64) ? 2 * kTileRows : kTileRows;

// A is cut into chunks [kIntegerRows][kChunkWords], one after another along the depth. The tile then reads one stream,
// at constant offsets. Depths are padded with zeros to whole chunks.
inline constexpr int64_t kChunkWords = 16;
inline constexpr int64_t kChunkSize = kIntegerRows * kChunkWords;

constexpr int64_t depths_in_word(Arithmetic arithmetic) { return arithmetic == Arithmetic::kInt8 ? 4 : 2; }
constexpr int64_t chunks_in(int64_t depth, Arithmetic arithmetic) {
  return ceil_div(depth, kChunkWords * depths_in_word(arithmetic));
}

// A panel of B is a row of kPanel float scales, one for each column, and then a row of kPanel words for each word of
// the depth.
constexpr int64_t integer_panel_rows(int64_t depth, Arithmetic arithmetic) {
  return 1 + chunks_in(depth, arithmetic) * kChunkWords;
}

// x86 multiplies unsigned bytes by signed ones, so there B's bytes are stored with this added. Each sum then starts at
// minus this times the sum of A's row. Arm's dot product takes two signed operands.
inline constexpr int32_t kByteOffset = HWY_ARCH_X86 ? 128 : 0;

// What a row of A has besides its words, for one stretch of the depth.
struct RowScale {
  float scale = 0;
  int32_t first_sum = 0;
};

using Sums = hn::Vec<std::remove_const_t<decltype(kI32)>>;

// The x86 forms are assembly because GCC otherwise surrounds each VNNI instruction with two register copies, and on
// AVX2 does all the multiplications first and spills. Either halves the speed.
template <Arithmetic Kind, bool DotProduct>
HWY_INLINE Sums add_word_products(Sums a, Sums b, Sums sum) {
#if HWY_ARCH_ARM_A64
  if constexpr (DotProduct) {
    // The compiler's target lacks SDOT, so that the rest runs on any Arm. This form reads only the first word of `a`.
    asm(".arch_extension dotprod\n\tsdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum.raw) : "w"(b.raw), "w"(a.raw[0]));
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

// A tile's rows of A, over one stretch of the depth.
struct IntegerRows {
  const int32_t* words;
  const RowScale* scales;  // [kIntegerRows]
  int64_t chunks;
};

// C = A * B, or C += A * B, for a whole, aligned panel of C. The function is closed to optimisation across calls
// because the loop needs every register.
template <Arithmetic Kind, int Rows, bool DotProduct = false>
[[gnu::noipa]] HWY_FLATTEN void integer_tile(const IntegerRows& a, const float* panel, const TileOutput& c) {
  if constexpr (HWY_ARCH_ARM_A64 && Kind == Arithmetic::kInt8 && !DotProduct) {
    if (has_dot_product()) return integer_tile<Kind, Rows, true>(a, panel, c);
  }
  Sums sums[2][Rows];
  unrolled<Rows>([&](auto i) HWY_ATTR {
    sums[0][i] = sums[1][i] = Kind == Arithmetic::kInt8 ? hn::Set(kI32, a.scales[i].first_sum) : hn::Zero(kI32);
  });
  const float* b = panel + kPanel;
  for (const int32_t *chunk = a.words, *end = chunk + a.chunks * kChunkSize; chunk != end; chunk += kChunkSize) {
    HWY_UNROLL(1)
    for (const int32_t* column = chunk; column != chunk + kChunkWords; ++column, b += kPanel) {
      const Sums b_left = hn::BitCast(kI32, hn::Load(kF, b));
      const Sums b_right = hn::BitCast(kI32, hn::Load(kF, b + kLanes));
      unrolled<Rows>([&](auto i) HWY_ATTR {
        const Sums word = hn::Set(kI32, column[i * kChunkWords]);
        sums[0][i] = add_word_products<Kind, DotProduct>(word, b_left, sums[0][i]);
        sums[1][i] = add_word_products<Kind, DotProduct>(word, b_right, sums[1][i]);
      });
    }
  }
  float* const data = c.data;
  const int64_t stride = c.stride;
  const auto finish = [&](auto accumulate) HWY_ATTR {
    unrolled<Rows>([&](auto i) HWY_ATTR {
      const V row_scale = splat(a.scales[i].scale);
      unrolled<2>([&](auto half) HWY_ATTR {
        float* out = data + i * stride + half * kLanes;
        const V sum = hn::Mul(hn::ConvertTo(kF, sums[half][i]), hn::Load(kF, panel + half * kLanes));
        hn::Store(accumulate ? hn::MulAdd(sum, row_scale, hn::Load(kF, out)) : hn::Mul(sum, row_scale), kF, out);
      });
    });
  };
  c.accumulate ? finish(std::true_type()) : finish(std::false_type());
}

}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

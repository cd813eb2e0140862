// Reads stored weights (f32, bf16, f16, NF4 or encoded rows) as floats.
#if defined(GRAFT_WIDEN_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_WIDEN_INL_H
#undef GRAFT_WIDEN_INL_H
#else
#define GRAFT_WIDEN_INL_H
#endif

#include <hwy/cache_control.h>

#include "kernels/cpu/stored.h"
#include "kernels/cpu/vectors/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {

// Looks up the low four bits of each lane in a table of sixteen values.
template <class Indices>
HWY_INLINE V nf4_values(const float* table, Indices codes) {
#if HWY_TARGET == HWY_AVX2
  // vpermps uses the low three bits of each index, and the fourth is shifted into the sign for vblendvps.
  const hn::Indices256<float> low_bits{codes.raw};
  return hn::IfNegativeThenElse(hn::BitCast(kF, hn::ShiftLeft<28>(codes)),
                                hn::TableLookupLanes(hn::LoadU(kF, table + 8), low_bits),
                                hn::TableLookupLanes(hn::LoadU(kF, table), low_bits));
#elif HWY_MAX_BYTES == 64
  return hn::TableLookupLanes(hn::LoadU(kF, table), hn::IndicesFromVec(kF, hn::And(codes, hn::Set(kU32, 15))));
#else
  return hn::GatherIndex(kF, table, hn::BitCast(kI32, hn::And(codes, hn::Set(kU32, 15))));
#endif
}

// A reader converts stored elements to floats. one(at) returns one, and vector(at) returns kLanes if is_aligned(at).
template <class T>
struct DenseReader {
  const T* data;

  static bool is_aligned(int64_t /*at*/) { return true; }
  const void* address(int64_t at) const { return data + at; }
  float one(int64_t at) const { return hwy::ConvertScalarTo<float>(data[at]); }
  HWY_INLINE V vector(int64_t at) const {
    if constexpr (std::is_same_v<T, float>) {
      return hn::LoadU(kF, data + at);
    } else {
      return hn::PromoteTo(kF, hn::LoadU(hn::Rebind<T, Floats>(), data + at));
    }
  }
};

struct Nf4Reader {
  const uint8_t* codes;
  const float* scales;
  const float* table;

  static bool is_aligned(int64_t at) { return at % kLanes == 0; }
  const void* address(int64_t at) const { return codes + (at >> 1); }
  float one(int64_t at) const { return table[(codes[at / 2] >> (at % 2 == 0 ? 4 : 0)) & 15] * scales[at / kNf4Block]; }
  HWY_INLINE V vector(int64_t at) const {
    // Every lane takes the 32-bit word that holds its code, and shifts the code down.
    const uint8_t* bytes = codes + (at >> 1);
    uint32_t words[2] = {};
    hwy::CopyBytes<kLanes / 2>(bytes, words);
    const auto lane = hn::Iota(kU32, 0);
    auto word = hn::Set(kU32, words[0]);
    if constexpr (kLanes > 8) word = hn::IfThenElse(hn::FirstN(kU32, 8), word, hn::Set(kU32, words[1]));
    const auto shifts = hn::ShiftLeft<2>(hn::Xor(hn::And(lane, hn::Set(kU32, 7)), hn::Set(kU32, 1)));
    return hn::Mul(nf4_values(table, hn::Shr(word, shifts)), splat(scales[static_cast<uint64_t>(at) / kNf4Block]));
  }
};

// This reader converts only whole stretches of a row, since it must find their blocks and scales first.
struct StretchReader {
  const Stored* matrix;

  const void* address(int64_t at) const {
    return static_cast<const uint8_t*>(matrix->data) + matrix->encoding->byte_of(at);
  }
};

template <class Body>
HWY_INLINE void with_reader(const Stored& matrix, const Body& body) {
  switch (matrix.format) {
    case Format::kF32:
      return body(DenseReader<float>{static_cast<const float*>(matrix.data)});
    case Format::kBF16:
      return body(DenseReader<hwy::bfloat16_t>{static_cast<const hwy::bfloat16_t*>(matrix.data)});
    case Format::kF16:
      return body(DenseReader<hwy::float16_t>{static_cast<const hwy::float16_t*>(matrix.data)});
    case Format::kNF4:
      return body(Nf4Reader{static_cast<const uint8_t*>(matrix.data), static_cast<const float*>(matrix.scales),
                            matrix.code_values});
    case Format::kEncodedRows:
      return body(StretchReader{&matrix});
  }
}

// Writes element first + j to *place(j), for each j < count. place(j) must be contiguous within each group of kLanes.
template <class Reader, class Place>
HWY_INLINE HWY_FLATTEN void widen(Reader reader, int64_t first, int64_t count, Place place) {
  int64_t j = 0;
  if constexpr (std::is_same_v<Reader, Nf4Reader>) {
    for (; first % kNf4Block == 0 && j + kNf4Block <= count; j += kNf4Block) {
      const Nf4Reader block{reader.codes + (first + j) / 2, reader.scales + (first + j) / kNf4Block, reader.table};
      // All loads come before any store, so that the compiler needn't reload the table and the scale.
      V values[kNf4Block / kLanes];
      unrolled<kNf4Block / kLanes>([&](auto i) HWY_ATTR { values[i] = block.vector(i * kLanes); });
      unrolled<kNf4Block / kLanes>([&](auto i) HWY_ATTR { hn::StoreU(values[i], kF, place(j + i * kLanes)); });
    }
  }
  if (Reader::is_aligned(first)) {
    for (; j + kLanes <= count; j += kLanes) hn::StoreU(reader.vector(first + j), kF, place(j));
  }
  for (; j < count; ++j) *place(j) = reader.one(first + j);
}

template <class Place>
HWY_INLINE void widen(StretchReader reader, int64_t first, int64_t count, Place place) {
  constexpr int64_t kAtOnce = 256;
  HWY_ALIGN float values[kAtOnce];
  for (int64_t at = 0; at < count; at += kAtOnce) {
    const int64_t some = std::min(kAtOnce, count - at);
    expand_stretch(*reader.matrix, first + at, some, values);
    widen(DenseReader<float>{values}, 0, some, [=](int64_t j) { return place(at + j); });
  }
}

template <class Reader>
HWY_INLINE void widen_into(Reader reader, int64_t first, int64_t count, float* out) {
  widen(reader, first, count, [out](int64_t j) { return out + j; });
}

HWY_INLINE void widen_into(StretchReader reader, int64_t first, int64_t count, float* out) {
  expand_stretch(*reader.matrix, first, count, out);
}

// Prefetches `count` stored elements. The rows of a block are short and far apart, so the hardware prefetcher misses
// them.
template <class Reader>
HWY_INLINE void prefetch(Reader reader, int64_t first, int64_t count) {
  const auto* last = static_cast<const char*>(reader.address(first + count - 1));
  for (const auto* line = static_cast<const char*>(reader.address(first)); line < last; line += 64) hwy::Prefetch(line);
  hwy::Prefetch(last);
  if constexpr (std::is_same_v<Reader, Nf4Reader>) {
    hwy::Prefetch(reader.scales + first / kNf4Block);
    hwy::Prefetch(reader.scales + (first + count - 1) / kNf4Block);
  }
}

}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

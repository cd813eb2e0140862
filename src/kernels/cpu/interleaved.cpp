// Each lane of a vector belongs to one output, and holds its codes for four inputs. One instruction multiplies those by
// four rounded activations and adds them up, so no sum ever crosses lanes. Codes are unpacked once for many rows of A.
#include "kernels/cpu/interleaved.h"

#include <map>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/interleaved.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {
namespace {

using Type = RowEncoding::GgmlType;
using Words = hn::Vec<decltype(kU32)>;
using Sums = hn::Vec<decltype(kI32)>;

constexpr hn::Repartition<uint8_t, Floats> kU8;
constexpr hn::Repartition<int8_t, Floats> kI8;
constexpr bool kHasVnni = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL;
constexpr int kGroup = 32;  // The inputs that share an activation's scale.
constexpr int kQuads = kGroup / 4;
constexpr int kVectors = kLanes == 16 ? 2 : 1;  // The codes of this many vectors of outputs fit in the registers.
constexpr int kRowsAtOnce = kHasVnni ? 4 : 2;
constexpr int64_t kTileRows = 32;
constexpr int64_t kPrefetchBytes = 8192;
constexpr int64_t kTasksPerThread = 8;

// Codes are multiplied unsigned. A weight is scale * (code - zero_point) - minimum.
constexpr int zero_point(Type type) {
  return type == Type::kQ4_0               ? 8
         : type == Type::kQ5_0             ? 16
         : type == Type::kQ6_K             ? 32
         : type == Type::kQ8_0 && kHasVnni ? 128
                                           : 0;
}
constexpr bool has_minimum(Type type) { return type == Type::kQ4_K || type == Type::kQ5_K; }

// One group of a row of A.
struct Rounded {
  std::array<int32_t, kQuads> quads;
  float scale;
  float total;                    // The sum of the rounded values, which a minimum multiplies.
  std::array<int32_t, 2> starts;  // -zero_point * the sum of the codes. Only Q6_K has one for each half of the group.
};

Rounded rounded(const float* values, Type type) {
  V largest = hn::Zero(kF), check = hn::Zero(kF);
  for (int64_t at = 0; at < kGroup; at += kLanes) {
    largest = hn::Max(largest, hn::Abs(hn::LoadU(kF, values + at)));
    check = hn::MulAdd(hn::LoadU(kF, values + at), hn::Zero(kF), check);  // It is NaN if a value isn't finite.
  }
  Rounded group{.scale = hn::ReduceMax(kF, largest) / 127 + hn::ReduceSum(kF, check)};
  const V inverse = splat(group.scale > std::numeric_limits<float>::min() ? 1 / group.scale : 0);
  std::array<int32_t, 2> sums{};
  for (int64_t at = 0; at < kGroup; at += kLanes) {
    const hn::Rebind<int8_t, Floats> bytes;
    const Sums codes = hn::NearestInt(hn::Mul(hn::LoadU(kF, values + at), inverse));
    hn::StoreU(hn::DemoteTo(bytes, codes), bytes, reinterpret_cast<int8_t*>(group.quads.data()) + at);
    sums[type == Type::kQ6_K ? at / 16 : 0] += group.scale > 0 ? hn::ReduceSum(kI32, codes) : 0;
  }
  group.total = group.scale * static_cast<float>(sums[0]);
  group.starts = {-zero_point(type) * sums[0], -zero_point(type) * sums[1]};
  return group;
}

// One group of kLanes outputs. The second of `factors` is the minimum, or in Q6_K the scale of the second half.
struct Unpacked {
  Words codes[kQuads];
  V factors[2];
};

// Reads kLanes outputs of an interleaved block. Offsets are those of ggml's block; row_encodings.cpp describes them.
struct BlockReader {
  const uint8_t* block;
  int64_t lane;

  HWY_INLINE Words word(int64_t at) const {
    return hn::BitCast(kU32, hn::LoadU(kU8, block + at * kPanelRows + 4 * lane));
  }
  // Returns `width` bits of each of the four bytes.
  HWY_INLINE Words bits(int64_t at, int shift, int width) const {
    return hn::And(hn::ShiftRightSame(word(at), shift), hn::Set(kU32, ((1U << width) - 1) * 0x01010101U));
  }
  HWY_INLINE V lone_scale(int64_t at) const {
    const hn::Rebind<hwy::float16_t, Floats> halves;
    return hn::PromoteTo(kF,
                         hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(block + at * kPanelRows) + lane));
  }
};

HWY_INLINE V low_half_as_float(Words words) {
  return hn::PromoteTo(
      kF, hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), hn::TruncateTo(hn::Rebind<uint16_t, Floats>(), words)));
}

template <Type kType>
HWY_INLINE Unpacked unpack(BlockReader reader, int group) {
  Unpacked out;
  unrolled<kQuads>([&](auto quad) HWY_ATTR {
    Words& codes = out.codes[quad];
    if constexpr (kType == Type::kQ8_0) {
      codes = hn::Xor(reader.word(2 + 4 * quad), hn::Set(kU32, zero_point(kType) * 0x01010101U));
    } else if constexpr (kType == Type::kQ4_0) {  // After the scale, the low nibbles are the first 16 codes.
      codes = reader.bits(2 + quad % 4 * 4, quad / 4 * 4, 4);
    } else if constexpr (kType ==
                         Type::kQ5_0) {  // The same, after a word of fifth bits. The product spreads four of them.
      const Words fifth = hn::And(hn::ShiftRightSame(reader.word(2), 4 * quad), hn::Set(kU32, 15));
      codes = hn::OrAnd(reader.bits(6 + quad % 4 * 4, quad / 4 * 4, 4), hn::Mul(fifth, hn::Set(kU32, 0x02040810)),
                        hn::Set(kU32, 0x10101010));
    } else if constexpr (kType == Type::kQ6_K) {
      codes = hn::Or(reader.bits(group / 4 * 64 + group % 2 * kGroup + 4 * quad, group % 4 / 2 * 4, 4),
                     hn::ShiftLeft<4>(reader.bits(128 + group / 4 * kGroup + 4 * quad, group % 4 * 2, 2)));
    } else {
      codes = reader.bits((kType == Type::kQ5_K ? 48 : 16) + group / 2 * kGroup + 4 * quad, group % 2 * 4, 4);
      if constexpr (kType == Type::kQ5_K) codes = hn::Or(codes, hn::ShiftLeft<4>(reader.bits(16 + 4 * quad, group, 1)));
    }
  });
  if constexpr (has_minimum(kType)) {
    const auto field = [&](int64_t at, int shift, uint32_t mask) HWY_ATTR {
      return hn::And(hn::ShiftRightSame(reader.word(at), group % 4 * 8 + shift), hn::Set(kU32, mask));
    };
    for (int i = 0; i < 2; ++i) {
      const Words code = group < 4 ? field(4 + 4 * i, 0, 63) : hn::Or(field(12, 4 * i, 15), field(4 + 4 * i, 2, 48));
      out.factors[i] = hn::Mul(hn::ConvertTo(kF, hn::BitCast(kI32, code)),
                               low_half_as_float(hn::ShiftRightSame(reader.word(0), 16 * i)));
    }
  } else if constexpr (kType == Type::kQ6_K) {
    const Sums scales = hn::BitCast(kI32, reader.word(192 + group / 2 * 4));
    for (int i = 0; i < 2; ++i) {
      const Sums code = hn::ShiftRight<24>(hn::ShiftLeftSame(scales, 24 - 8 * (group % 2 * 2 + i)));
      out.factors[i] = hn::Mul(hn::ConvertTo(kF, code), reader.lone_scale(208));
    }
  } else {
    out.factors[0] = out.factors[1] = reader.lone_scale(0);
  }
  return out;
}

// Multiplies the quad `index` of a group. Without VNNI, pairs of products are first summed in 16 bits.
template <Type kType>
HWY_INLINE void add_quad(Sums& sums, [[maybe_unused]] hn::Vec<decltype(kI16)>& pairs, Words codes, Sums values,
                         [[maybe_unused]] int index) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(codes.raw), "v"(values.raw));
#else
  constexpr int kInOneSum = kType == Type::kQ8_0 ? 1 : kType == Type::kQ6_K ? 2 : 4;
  auto left = hn::BitCast(kI8, codes), right = hn::BitCast(kI8, values);
  if constexpr (kType == Type::kQ8_0) {  // Two products of unsigned bytes could overflow, so the sign moves across.
    right = hn::IfNegativeThenNegOrUndefIfZero(left, right);
    left = hn::Abs(left);
  }
  const auto products = hn::SatWidenMulPairwiseAdd(kI16, hn::BitCast(kU8, left), right);
  pairs = index % kInOneSum == 0 ? products : hn::Add(pairs, products);
  if ((index + 1) % kInOneSum == 0) sums = hn::Add(sums, hn::WidenMulPairwiseAdd(kI32, pairs, hn::Set(kI16, 1)));
#endif
}

// Adds one group to `totals`, which is [kRows, kPanelRows]. Several rows go at once, to hide the products' latency.
template <Type kType, int kRows>
HWY_INLINE void add_group(const Unpacked (&weights)[kVectors], const Rounded* inputs, float* totals) {
  constexpr int kParts = kType == Type::kQ6_K ? 2 : 1;
  const auto for_each_sum = [](const auto& body) HWY_ATTR {
    unrolled<kRows * kVectors>([&](auto i) HWY_ATTR { body(i, i / kVectors, i % kVectors); });
  };
  unrolled<kParts>([&](auto part) HWY_ATTR {
    Sums sums[kRows * kVectors];
    hn::Vec<decltype(kI16)> pairs[kRows * kVectors];
    for_each_sum([&](int i, int row, int /*v*/)
                     HWY_ATTR { sums[i] = hn::Set(kI32, zero_point(kType) == 0 ? 0 : inputs[row].starts[part]); });
    unrolled<kQuads / kParts>([&](auto index) HWY_ATTR {
      const int quad = part * kQuads / kParts + index;
      for_each_sum([&](int i, int row, int v) HWY_ATTR {
        add_quad<kType>(sums[i], pairs[i], weights[v].codes[quad], hn::Set(kI32, inputs[row].quads[quad]), index);
      });
    });
    for_each_sum([&](int i, int row, int v) HWY_ATTR {
      float* own = totals + row * kPanelRows + v * kLanes;
      V total = hn::Load(kF, own);
      if constexpr (has_minimum(kType)) total = hn::NegMulAdd(weights[v].factors[1], splat(inputs[row].total), total);
      const V sum = hn::Mul(hn::ConvertTo(kF, sums[i]), weights[v].factors[part]);
      hn::Store(hn::MulAdd(sum, splat(inputs[row].scale), total), kF, own);
    });
  });
}

// Computes kPanelRows columns of C for a tile of rows. `inputs` is [groups, rows].
template <Type kType>
HWY_NOINLINE HWY_FLATTEN void multiply_panel(const Stored& b, const uint8_t* block, const Rounded* inputs, Matrix c) {
  constexpr int kGroupsInBlock = has_minimum(kType) || kType == Type::kQ6_K ? 8 : 1;
  const int64_t panel_block_bytes = b.encoding->block_bytes * kPanelRows,
                group_bytes = panel_block_bytes / kGroupsInBlock;
  const int64_t rows = c.rows;
  HWY_ALIGN float totals[kTileRows][kPanelRows];
  std::fill_n(totals[0], rows * kPanelRows, 0.0F);
  for (int64_t column = 0; column < b.columns; column += int64_t{kGroupsInBlock} * kGroup, block += panel_block_bytes) {
    for (int group = 0; group < kGroupsInBlock; ++group, inputs += rows) {
      for (int64_t at = 0; at < group_bytes; at += 64) hwy::Prefetch(block + kPrefetchBytes + group * group_bytes + at);
      for (int64_t lane = 0; lane < kPanelRows; lane += kVectors * kLanes) {
        Unpacked weights[kVectors];
        unrolled<kVectors>([&](auto v) HWY_ATTR { weights[v] = unpack<kType>({block, lane + v * kLanes}, group); });
        int64_t row = 0;
        for (; row + kRowsAtOnce <= rows; row += kRowsAtOnce)
          add_group<kType, kRowsAtOnce>(weights, inputs + row, totals[row] + lane);
        for (; row < rows; ++row) add_group<kType, 1>(weights, inputs + row, totals[row] + lane);
      }
    }
  }
  for (int64_t row = 0; row < rows; ++row) std::copy_n(totals[row], kPanelRows, c.row(row));
}

auto panel_kernel(Type type) {
  switch (type) {
    case Type::kQ4_0:
      return &multiply_panel<Type::kQ4_0>;
    case Type::kQ5_0:
      return &multiply_panel<Type::kQ5_0>;
    case Type::kQ4_K:
      return &multiply_panel<Type::kQ4_K>;
    case Type::kQ5_K:
      return &multiply_panel<Type::kQ5_K>;
    case Type::kQ6_K:
      return &multiply_panel<Type::kQ6_K>;
    default:
      return &multiply_panel<Type::kQ8_0>;
  }
}

// Returns [tiles, groups, the rows of the tile].
Arena::Buffer<Rounded> round_rows(const Context& context, ConstMatrix a, Type type) {
  const int64_t groups = a.columns / kGroup;
  auto all = context.arena->make<Rounded>(a.rows * groups);
  context.for_ranges(a.rows, a.columns, [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t first = row / kTileRows * kTileRows, rows = std::min(kTileRows, a.rows - first);
      for (int64_t group = 0; group < groups; ++group)
        all[first * groups + group * rows + row - first] = rounded(a.row(row) + group * kGroup, type);
    }
  });
  return all;
}

void multiply_all_interleaved(const Context& context, std::span<const PlainProduct> products) {
  struct Task {
    const PlainProduct* product;
    int64_t begin, end;
  };
  int64_t outputs = 0;
  for (const PlainProduct& product : products) outputs += product.b.rows;
  const int64_t step = round_up(ceil_div(outputs, kTasksPerThread * context.threads), kPanelRows);
  std::map<Type, Arena::Buffer<Rounded>> inputs;
  std::vector<Task> tasks;
  for (const PlainProduct& product : products) {
    const Type type = product.b.encoding->ggml_type;
    if (!inputs.contains(type)) inputs[type] = round_rows(context, product.a, type);
    for (int64_t first = 0; first < product.b.rows; first += step)
      tasks.push_back({&product, first, std::min(product.b.rows, first + step)});
  }
  context.run(std::ssize(tasks), [&](int64_t index) HWY_ATTR {
    const auto& [c, a, b] = *tasks[index].product;
    const auto kernel = panel_kernel(b.encoding->ggml_type);
    const Rounded* own = inputs.at(b.encoding->ggml_type).get();
    for (int64_t first = tasks[index].begin; first < tasks[index].end; first += kPanelRows) {
      const uint8_t* panel = static_cast<const uint8_t*>(b.data) + b.encoding->byte_of(first * b.stride);
      for (int64_t row = 0; row < a.rows; row += kTileRows)
        kernel(b, panel, own + row * (a.columns / kGroup),
               c.slice_rows(row, std::min(kTileRows, a.rows - row)).slice_columns(first, kPanelRows));
    }
  });
}

}  // namespace
}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::kernels::cpu {

HWY_EXPORT(multiply_all_interleaved);

void multiply_interleaved(const Context& context, std::span<const PlainProduct> products) {
  HWY_DYNAMIC_DISPATCH(multiply_all_interleaved)(context, products);
}

}  // namespace graft::kernels::cpu
#endif

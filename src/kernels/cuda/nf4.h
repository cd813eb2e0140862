// NF4 quantisation and dequantisation, bit-identical to the reference implementation.
#pragma once

#include "kernels/cuda/packs.h"

namespace graft::kernels::cuda::GRAFT_GRID {

using Nf4Table = std::array<float, kNf4Codes.size()>;

// Eight lanes take each block of 64 values.
template <class T, int N>
struct QuantizeKernel : Kernel {
  static GRAFT_DEVICE void run(const Thread& thread, Shared&, const Nf4& work, const Nf4Table& midpoints) {
    const int64_t offset = offset_of<kPack>(thread);
    const int64_t available = work.count - offset;
    const Floats<kPack> values = widened(padded_pack_at<T, N>(work.values, offset, available));
    float scale = 0;
    for (int i = 0; i < kPack; ++i) scale = fmaxf(scale, fabsf(values[i]));
    scale = across_lanes(thread, kNf4Block / kPack, scale, Larger());
    if (available <= 0) return;
    const int64_t block = offset / kNf4Block;
    if (offset % kNf4Block == 0) work.scales[block] = scale;

    const float divisor = fmaxf(scale, 1e-38F);
    const float inverse = 1 / divisor;
    // bitsandbytes multiplies by the reciprocal, except in a short last block, where it divides.
    const bool short_block = (block + 1) * kNf4Block > work.count;
    Pack<uint8_t, kPack / 2> codes{};
    GRAFT_UNROLL(kPack)
    for (int i = 0; i < kPack; ++i) {
      const float unit = short_block ? values[i] / divisor : values[i] * inverse;
      int code = 0;
      for (int step = 8; step > 0; step /= 2) code += midpoints[code + step - 1] < unit ? step : 0;
      codes[i / 2] |= i % 2 == 0 ? code << 4 : code;
    }
    if constexpr (N == kPack) {
      *reinterpret_cast<Pack<uint8_t, kPack / 2>*>(work.codes + offset / 2) = codes;
    } else {
      for (int i = 0; i < kPack / 2; ++i) {
        if (2 * i < available) work.codes[offset / 2 + i] = codes[i];
      }
    }
  }
};

// The table is in shared memory, where lanes that read different entries don't wait for each other.
template <class T, int N>
struct DequantizeKernel : Kernel {
  using Shared = Nf4Table;
  // Each thread takes this many packs. One pack's codes are only four bytes, too few loads in flight to fill the bus.
  static constexpr int kPacks = 4;
  static constexpr int kBytes = (N + 1) / 2;

  static GRAFT_DEVICE void run(const Thread& thread, Shared& shared, const Nf4& work, const Nf4Table& table) {
    const auto offset = [&](int pack) { return ((thread.block_x * kPacks + pack) * kThreads + thread.index) * N; };
    Pack<uint8_t, kBytes> codes[kPacks] = {};
    float scales[kPacks] = {};
    for (int pack = 0; pack < kPacks; ++pack) {
      if (offset(pack) >= work.count) continue;
      codes[pack] = pack_at<uint8_t, kBytes>(work.codes, offset(pack) / 2);
      scales[pack] = work.scales[offset(pack) / kNf4Block];
    }
    if (thread.index < static_cast<int>(table.size())) shared[thread.index] = table[thread.index];
    thread.barrier();
    GRAFT_UNROLL(kPacks)
    for (int pack = 0; pack < kPacks; ++pack) {
      if (offset(pack) >= work.count) continue;
      Floats<N> values;
      for (int i = 0; i < N; ++i) {
        const int pair = codes[pack][i / 2];
        values[i] = shared[(offset(pack) + i) % 2 == 0 ? pair >> 4 : pair & 15] * scales[pack];
      }
      store<T>(work.values, offset(pack), values);
    }
  }
};

inline int pack_size(const Nf4& work) { return pack_size({work.count}, {work.values, work.codes}); }

inline void quantize(Stream stream, const Nf4& work) {
  Nf4Table midpoints{};
  for (size_t i = 0; i + 1 < kNf4Codes.size(); ++i) midpoints[i] = (kNf4Codes[i] + kNf4Codes[i + 1]) / 2;
  launch_as<QuantizeKernel>(work.type, pack_size(work), stream, grid_of_cells(round_up(work.count, kPack), kPack), work,
                            midpoints);
}

inline void dequantize(Stream stream, const Nf4& work) {
  const int pack = pack_size(work);
  const Grid grid{ceil_div(work.count / pack, Kernel::kThreads * DequantizeKernel<float, 1>::kPacks)};
  launch_as<DequantizeKernel>(work.type, pack, stream, grid, work, work.code_values);
}

}  // namespace graft::kernels::cuda::GRAFT_GRID

// Implements grid.h on the host, over the Emulator.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>

#include "kernels/cuda/emulator.h"
#include "kernels/cuda/kernels.h"

#define GRAFT_GRID emulated
#define GRAFT_DEVICE inline
#define GRAFT_UNROLL(times)

namespace graft::kernels::cuda::emulated {

struct Thread {
  int index;
  int64_t block_x;
  int block_y;
  Emulator* emulator;

  void barrier() const { emulator->barrier(); }
  template <class T>
  T exchange(T value, int lane_mask) const {
    uint64_t bits = 0;
    std::memcpy(&bits, &value, sizeof(T));
    bits = emulator->exchange(bits, lane_mask);
    std::memcpy(&value, &bits, sizeof(T));
    return value;
  }
};

struct Bf16 {
  uint16_t bits;
};

struct F16 {
  uint16_t bits;
};

// Shifts right by `count` bits, rounding to the nearest, with ties to even.
inline uint32_t shifted_to_nearest(uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

inline float widened(Bf16 x) { return std::bit_cast<float>(uint32_t{x.bits} << 16); }

inline void round_into(Bf16& to, float x) {
  to.bits = std::isnan(x) ? 0x7fff : shifted_to_nearest(std::bit_cast<uint32_t>(x), 16);
}

// The exponent biases of f32 and f16 differ by 112.
inline float widened(F16 x) {
  const uint32_t size = x.bits & 0x7fffU;
  const float value = size < 0x7c00 ? std::bit_cast<float>(size << 13) * 0x1p112F : size == 0x7c00 ? INFINITY : NAN;
  return x.bits == size ? value : -value;
}

inline void round_into(F16& to, float x) {
  const float size = std::fabs(x);
  const uint32_t bits = std::isnan(x)     ? 0x7fff
                        : size >= 65520   ? 0x7c00
                        : size < 0x1p-14F ? std::lrint(size * 0x1p24F)
                                          : shifted_to_nearest(std::bit_cast<uint32_t>(size) - (112U << 23), 13);
  to.bits = bits | (std::signbit(x) ? 0x8000 : 0);
}

inline float quick_exp(float x) { return std::exp(x); }
inline float quick_inverse(float x) { return 1 / x; }
inline float inverse_root(float x) { return 1 / std::sqrt(x); }

template <class Body, class... Arguments>
void start(Stream stream, int64_t blocks_x, int64_t blocks_y, const Arguments&... arguments) {
  using Shared = typename Body::Shared;
  auto* emulator = static_cast<Emulator*>(stream.handle);
  const auto body = [&](const Emulator::Place& place) {
    Body::run(Thread{place.thread, place.block_x, place.block_y, emulator}, *static_cast<Shared*>(place.shared),
              arguments...);
  };
  emulator->run(
      {blocks_x, blocks_y, Body::kThreads, sizeof(Shared),
       [](const void* closure, const Emulator::Place& place) { (*static_cast<decltype(&body)>(closure))(place); },
       &body});
}

}  // namespace graft::kernels::cuda::emulated

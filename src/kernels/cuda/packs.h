// Vectorised loads and stores. A thread moves a pack of N adjacent values at once, where N is kPack if the sizes and
// addresses allow, and otherwise 1.
#pragma once

#include <initializer_list>

#include "kernels/cuda/grid.h"

namespace graft::kernels::cuda::GRAFT_GRID {

inline constexpr int kPack = 8;
inline constexpr size_t kPackAlignment = 16;  // The size of the widest load.

template <class T, int N>
struct alignas(sizeof(T) * N < kPackAlignment ? sizeof(T) * N : kPackAlignment) Pack {
  T values[N];

  GRAFT_DEVICE T& operator[](int i) { return values[i]; }
  GRAFT_DEVICE const T& operator[](int i) const { return values[i]; }
};

template <int N>
using Floats = Pack<float, N>;

GRAFT_DEVICE float widened(float x) { return x; }
GRAFT_DEVICE void round_into(float& to, float x) { to = x; }

template <class T, int N>
GRAFT_DEVICE Floats<N> widened(const Pack<T, N>& pack) {
  Floats<N> wide;
  for (int i = 0; i < N; ++i) wide[i] = widened(pack[i]);
  return wide;
}

template <class T, int N>
GRAFT_DEVICE Pack<T, N> pack_at(const void* base, int64_t offset) {
  return *reinterpret_cast<const Pack<T, N>*>(static_cast<const T*>(base) + offset);
}

template <class T, int N>
GRAFT_DEVICE Floats<N> load(const void* base, int64_t offset) {
  return widened(pack_at<T, N>(base, offset));
}

// Like load, but if `base` is null it returns `otherwise` in every element.
template <class T, int N>
GRAFT_DEVICE Floats<N> load_or(float otherwise, const void* base, int64_t offset) {
  if (base != nullptr) return load<T, N>(base, offset);
  Floats<N> same;
  for (int i = 0; i < N; ++i) same[i] = otherwise;
  return same;
}

// Loads kPack values whatever N is, with zeros after the first `available`, which may be negative.
template <class T, int N>
GRAFT_DEVICE Pack<T, kPack> padded_pack_at(const void* base, int64_t offset, int64_t available) {
  Pack<T, kPack> pack{};
  if constexpr (N == kPack) {
    if (available > 0) pack = pack_at<T, kPack>(base, offset);
  } else {
    for (int i = 0; i < kPack; ++i) {
      if (i < available) pack[i] = static_cast<const T*>(base)[offset + i];
    }
  }
  return pack;
}

// Rounds and stores a pack, and returns the rounded values.
template <class T, int N>
GRAFT_DEVICE Pack<T, N> store(void* base, int64_t offset, const Floats<N>& wide) {
  Pack<T, N> pack;
  for (int i = 0; i < N; ++i) round_into(pack[i], wide[i]);
  *reinterpret_cast<Pack<T, N>*>(static_cast<T*>(base) + offset) = pack;
  return pack;
}

// Returns kPack if all these sizes and addresses are aligned for it, and otherwise 1.
inline int pack_size(std::initializer_list<int64_t> sizes, std::initializer_list<const void*> addresses) {
  bool whole = true;
  for (const int64_t size : sizes) whole &= size % kPack == 0;
  for (const void* address : addresses) whole &= reinterpret_cast<uintptr_t>(address) % kPackAlignment == 0;
  return whole ? kPack : 1;
}

// Launches Body<T, N> for the type and pack size.
template <template <class, int> class Body, class... Arguments>
void launch_as(Type type, int pack, Stream stream, Grid grid, const Arguments&... arguments) {
  const bool packed = pack == kPack;
  void (*const chosen)(Stream, Grid, const Arguments&...) =
      type == Type::kBF16  ? (packed ? launch<Body<Bf16, kPack>, Arguments...> : launch<Body<Bf16, 1>, Arguments...>)
      : type == Type::kF16 ? (packed ? launch<Body<F16, kPack>, Arguments...> : launch<Body<F16, 1>, Arguments...>)
                           : (packed ? launch<Body<float, kPack>, Arguments...> : launch<Body<float, 1>, Arguments...>);
  chosen(stream, grid, arguments...);
}

// The position of a thread's pack, in a kernel that gives each thread one pack of a matrix in memory order.
struct Cell {
  int64_t offset;
  int64_t row;  // This is past the last row for the spare threads of the last block.
  int column;
};

inline Grid grid_of_cells(int64_t values, int pack) { return {ceil_div(values / pack, Kernel::kThreads)}; }

template <int N>
GRAFT_DEVICE int64_t offset_of(const Thread& thread) {
  return (thread.block_x * Kernel::kThreads + thread.index) * N;
}

template <int N>
GRAFT_DEVICE Cell cell_of(const Thread& thread, int width) {
  const int64_t offset = offset_of<N>(thread);
  const int64_t row = offset / width;
  return {offset, row, static_cast<int>(offset - row * width)};
}

template <template <class, int> class Body, class Work, class... Others>
void launch_cells(Stream stream, int pack, const Work& work, const Others&... others) {
  const Shape& shape = work.shape;
  launch_as<Body>(shape.type, pack, stream, grid_of_cells(shape.rows * shape.width, pack), work, others...);
}

// Returns the smallest power of two that is at least `count`, but no more than `most`.
constexpr int threads_for(int64_t count, int most) {
  int threads = 1;
  while (threads < count && threads < most) threads *= 2;
  return threads;
}

}  // namespace graft::kernels::cuda::GRAFT_GRID

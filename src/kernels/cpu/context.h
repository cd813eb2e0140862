// What all CPU kernels take: the caller's threads and memory, matrix views, and dropout's settings.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "base/arena.h"
#include "kernels/types.h"

namespace graft::kernels::cpu {

// What the caller lends a kernel: threads and scratch memory.
struct Context {
  int threads = 1;
  // Runs task(0) ... task(count - 1). Each thread begins with an equal range of consecutive tasks, and then steals from
  // the others. Kernels order their tasks by row, so that a thread mostly gets the rows that are already in its caches.
  std::function<void(int64_t count, const std::function<void(int64_t)>& task)> run;
  Arena* arena = nullptr;

  // Runs `body` in parallel over `count` rows of `width` values, split into ranges that are large enough to be a task.
  void for_ranges(int64_t count, int64_t width, const std::function<void(int64_t begin, int64_t end)>& body) const;
  // Like for_ranges, but gives each range `width` zeroed sums, and then adds those up into `total`. The ranges don't
  // depend on the number of threads, so neither does the total. If `total` is null, `sums` is null too.
  void sum_over_ranges(int64_t count, int64_t width, float* total,
                       const std::function<void(int64_t begin, int64_t end, float* sums)>& body) const;
};

// A row-major matrix of floats.
template <class T>
struct MatrixView {
  T* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;

  T* row(int64_t index) const { return data + index * stride; }
  MatrixView slice_rows(int64_t begin, int64_t count) const { return {row(begin), count, columns, stride}; }
  MatrixView slice_columns(int64_t begin, int64_t count) const { return {data + begin, rows, count, stride}; }
  operator MatrixView<const T>() const { return {data, rows, columns, stride}; }
};
using Matrix = MatrixView<float>;
using ConstMatrix = MatrixView<const float>;

// Inverted dropout. `keys` holds a 32-bit seed for each token, and `site` distinguishes this dropout from the model's
// others. `first_column` is where this rank's shard starts in the whole width.
struct Dropout {
  float probability = 0;
  uint32_t site = 0;
  const int64_t* keys = nullptr;
  int64_t first_column = 0;
};

}  // namespace graft::kernels::cpu

#include "kernels/cpu/context.h"

namespace graft::kernels::cpu {
namespace {

constexpr int64_t kValuesInRange = 32768;  // A few microseconds of work, well above the cost of taking a task.

}  // namespace

void Context::for_ranges(int64_t count, int64_t width, const std::function<void(int64_t, int64_t)>& body) const {
  const int64_t size = std::max<int64_t>(1, kValuesInRange / std::max<int64_t>(width, 1));
  run(ceil_div(count, size), [&](int64_t task) { body(task * size, std::min(count, (task + 1) * size)); });
}

void Context::sum_over_ranges(int64_t count, int64_t width, float* total,
                              const std::function<void(int64_t, int64_t, float*)>& body) const {
  if (total == nullptr) return for_ranges(count, width, [&](int64_t begin, int64_t end) { body(begin, end, nullptr); });
  constexpr int64_t kRows = 32;  // Enough that adding up the sums is a small part of the work.
  const int64_t ranges = ceil_div(count, kRows);
  const auto sums = arena->make<float>(ranges * width);
  run(ranges, [&](int64_t range) {
    std::fill_n(&sums[range * width], width, 0.0F);
    body(range * kRows, std::min(count, (range + 1) * kRows), &sums[range * width]);
  });
  std::fill_n(total, width, 0.0F);
  for (int64_t range = 0; range < ranges; ++range) {
    const float* part = &sums[range * width];
#pragma omp simd
    for (int64_t j = 0; j < width; ++j) total[j] += part[j];
  }
}

}  // namespace graft::kernels::cpu

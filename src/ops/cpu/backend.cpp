// CpuBackend's threads and memory, and its operations that have no gradient.
#include "ops/cpu/backend.h"

#include <ATen/Parallel.h>

#include <atomic>
#include <cmath>

#include "kernels/cpu/adamw.h"
#include "kernels/cpu/simd.h"
#include "ops/cpu/views.h"

#ifndef _OPENMP
#error "Without OpenMP, at::parallel_for silently runs on one thread."
#endif

namespace graft::ops {
namespace {

using cpu::Arithmetic;

// Implements Context::run. Each thread starts on its own range of consecutive tasks, then steals from the other ranges.
void run_on_aten_threads(int64_t count, const std::function<void(int64_t)>& task) {
  struct alignas(64) TaskRange {  // Each counter has its own cache line, to avoid false sharing.
    std::atomic<int64_t> taken = 0;
  };
  const int64_t threads = std::min<int64_t>(count, at::get_num_threads());
  std::vector<TaskRange> ranges(threads);
  at::parallel_for(0, threads, 1, [&](int64_t own, int64_t /*end*/) {
    for (int64_t step = 0; step < threads; ++step) {
      const int64_t range = (own + step) % threads;
      const int64_t begin = count * range / threads;
      const int64_t end = count * (range + 1) / threads;
      std::atomic<int64_t>& taken = ranges[range].taken;
      // A finished range is skipped without a write, which would evict its counter from the other threads' caches.
      if (begin + taken >= end) continue;
      for (int64_t index = begin + taken++; index < end; index = begin + taken++) task(index);
    }
  });
}

}  // namespace

CpuBackend::CpuBackend(Precision precision)
    : arithmetic_(ArithmeticOfProducts::of(precision)),
      arena_(std::make_shared<Arena>()),
      context_{at::get_num_threads(), run_on_aten_threads, arena_.get()} {}

std::string CpuBackend::description() const {
  return fmt::format("{} kernels, {}", cpu::simd_target(), arithmetic_.description());
}

// Only integer arithmetic prepares weights. Converting to bf16 on the fly is so quick that two more copies of the
// weights would not be worth their memory.
Backend::PreparedBytes CpuBackend::prepared_bytes() const {
  if (!is_integer(arithmetic_.frozen_forward)) return {};
  const auto bytes_in = [](Arithmetic arithmetic) { return is_int8(arithmetic) ? 1 : 2; };
  return {bytes_in(arithmetic_.frozen_forward), bytes_in(arithmetic_.frozen_backward)};
}

Weight CpuBackend::prepare(Weight weight, bool replaces_values) const {
  if (!is_integer(arithmetic_.frozen_forward)) return weight;
  const auto prepared_for = [&](bool forward) {
    const Arithmetic arithmetic = forward ? arithmetic_.frozen_forward : arithmetic_.frozen_backward;
    Tensor room = empty({forward ? cpu::prepared_size(weight.in, weight.out, arithmetic)
                                 : cpu::prepared_size(weight.out, weight.in, arithmetic)});
    cpu::prepare(context_, stored(weight), forward != weight.transposed, arithmetic, floats(room));
    return room;
  };
  weight.prepared.backward = prepared_for(/*forward=*/false);
  if (!replaces_values) return weight;
  weight.prepared.forward = prepared_for(/*forward=*/true);
  weight.values = at::empty({0}, weight.values.options());
  return weight;
}

Tensor CpuBackend::empty(at::IntArrayRef sizes) const {
  const size_t bytes = c10::multiply_integers(sizes) * sizeof(float);
  return at::from_blob(
      arena_->allocate(bytes), sizes, [arena = arena_, bytes](void* block) { arena->free(block, bytes); }, at::kFloat);
}

Tensor CpuBackend::scratch(int64_t bytes) const {
  return empty({kernels::ceil_div(bytes, sizeof(float))}).view(at::kByte).narrow(0, 0, bytes);
}

Tensor CpuBackend::row_squares(const Weight& weight) const {
  if (weight.transposed) return row_squares(Weight::of(weight.dense().t().contiguous()));
  Tensor squares = at::empty({weight.out}, at::kFloat);
  cpu::row_squares(context_, stored(weight), floats(squares));
  return squares;
}

Weight CpuBackend::quantize_nf4(const Weight& weight) const {
  if (weight.encoding) return quantize_nf4(Weight::of(weight.dense(), weight.transposed));
  if (weight.transposed) return quantize_nf4(Weight::of(weight.values.t().contiguous()));
  const int64_t count = weight.out * weight.in;
  const Tensor codes = at::empty({kernels::ceil_div(count, 2)}, at::kByte);
  const Tensor scales = empty({kernels::ceil_div(count, kernels::kNf4Block)});
  cpu::quantize_nf4(context_, stored(weight), codes.data_ptr<uint8_t>(), floats(scales));
  return {codes, scales, weight.out, weight.in};
}

Tensor CpuBackend::sum_of_squares(const Tensor& values) const {
  return at::tensor(cpu::sum_of_squares(context_, {floats(values), static_cast<size_t>(values.numel())})).squeeze();
}

void CpuBackend::adamw(const kernels::AdamWStep& step, const AdamWState& state) const {
  kernels::AdamWStep scaled = step;
  if (state.gradient_scale.defined()) scaled.gradient_scale *= *floats(state.gradient_scale);
  if (!std::isfinite(scaled.gradient_scale)) {
    state.gradients.zero_();
    return;
  }
  cpu::adamw(context_, scaled,
             {floats(state.weights), floats(state.gradients), floats(state.mean), floats(state.variance),
              state.weights.numel()});
}

}  // namespace graft::ops

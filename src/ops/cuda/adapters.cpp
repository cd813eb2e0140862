// Turns a served batch's adapters into jobs for the segmented LoRA kernels of kernels/cuda/adapters.h.
#include "ops/cuda/backend.h"
#include "ops/cuda/views.h"

namespace graft::ops::cuda {
namespace {

gpu::Region region_of(Range rows, Range columns) {
  return {static_cast<int>(rows.first), static_cast<int>(rows.count), static_cast<int>(columns.first),
          static_cast<int>(columns.count)};
}

}  // namespace

Tensor CudaBackend::shrink(const Tensor& x, std::span<const PatchedRows> runs, int64_t width) const {
  if (!has(Operation::kAdapters)) return Backend::shrink(x, runs, width);
  std::vector<gpu::Shrink> jobs;
  for (const PatchedRows& run : runs) {
    for (const kernels::Patch& patch : run.patches) {
      if (patch.a >= 0) jobs.push_back({region_of(run.rows, patch.shrunk), floats(*run.values) + patch.a});
    }
  }
  const Tensor in = plain(x);
  Tensor u = in.new_zeros({in.size(0), width}, at::kFloat);
  launch(&gpu::Kernels::shrink, gpu::Adapted{shape_of(in), address(in), floats(u), static_cast<int>(width)}, jobs);
  return u;
}

void CudaBackend::expand(const Tensor& u, std::span<const PatchedRows> runs, const Tensor& y) const {
  if (!has(Operation::kAdapters)) return Backend::expand(u, runs, y);
  std::vector<gpu::Expand> jobs;
  for (const PatchedRows& run : runs) {
    for (const kernels::Patch& patch : run.patches) {
      if (patch.b < 0) continue;
      jobs.push_back({region_of(run.rows, patch.expanded), static_cast<int>(patch.rank.first),
                      static_cast<int>(patch.rank.count), floats(*run.values) + patch.b});
    }
  }
  launch(&gpu::Kernels::expand, gpu::Adapted{shape_of(y), address(y), floats(u), static_cast<int>(u.size(1))}, jobs);
}

void CudaBackend::rescale(std::span<const PatchedRows> runs, const Tensor& y) const {
  if (!has(Operation::kAdapters)) return Backend::rescale(runs, y);
  std::vector<gpu::Expand> jobs;
  for (const PatchedRows& run : runs) {
    const auto vector_at = [&](int64_t offset) { return offset < 0 ? nullptr : floats(*run.values) + offset; };
    for (const kernels::Patch& patch : run.patches) {
      if (patch.gain < 0 && patch.bias < 0) continue;
      jobs.push_back(
          {.region = region_of(run.rows, patch.outputs), .gain = vector_at(patch.gain), .bias = vector_at(patch.bias)});
    }
  }
  launch(&gpu::Kernels::expand, gpu::Adapted{shape_of(y), address(y)}, jobs);
}

}  // namespace graft::ops::cuda

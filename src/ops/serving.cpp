// The reference implementations of the operations that only generation uses.
#include "ops/backend.h"

namespace graft::ops {
namespace {

Tensor part(const Tensor& matrix, Range rows, Range columns) {
  return matrix.narrow(0, rows.first, rows.count).narrow(1, columns.first, columns.count);
}

Tensor matrix_at(const PatchedRows& run, int64_t offset, int64_t rows, int64_t columns) {
  return run.values->narrow(0, offset, rows * columns).view({rows, columns});
}

}  // namespace

Tensor Backend::project(const Tensor& x, std::span<const Weight* const> weights) const {
  std::vector<LinearPart> parts;
  for (const Weight* weight : weights) parts.push_back({*weight});
  return linear(x, parts);
}

Tensor Backend::shrink(const Tensor& x, std::span<const PatchedRows> runs, int64_t width) const {
  Tensor u = at::zeros({x.size(0), width}, x.options().dtype(at::kFloat));
  for (const PatchedRows& run : runs) {
    const Tensor rows = x.narrow(0, run.rows.first, run.rows.count).to(at::kFloat);
    for (const kernels::Patch& patch : run.patches) {
      if (patch.a >= 0)
        part(u, run.rows, patch.shrunk).copy_(rows.mm(matrix_at(run, patch.a, patch.shrunk.count, x.size(1)).t()));
    }
  }
  return u;
}

void Backend::expand(const Tensor& u, std::span<const PatchedRows> runs, const Tensor& y) const {
  for (const PatchedRows& run : runs) {
    for (const kernels::Patch& patch : run.patches) {
      if (patch.b < 0) continue;
      const Tensor b = matrix_at(run, patch.b, patch.rank.count, patch.expanded.count);
      part(y, run.rows, patch.expanded).add_(part(u, run.rows, patch.rank).mm(b));
    }
  }
}

void Backend::rescale(std::span<const PatchedRows> runs, const Tensor& y) const {
  for (const PatchedRows& run : runs) {
    for (const kernels::Patch& patch : run.patches) {
      const Tensor own = part(y, run.rows, patch.outputs);
      if (patch.gain >= 0) own.mul_(matrix_at(run, patch.gain, 1, patch.outputs.count));
      if (patch.bias >= 0) own.add_(matrix_at(run, patch.bias, 1, patch.outputs.count));
    }
  }
}

Tensor Backend::paged_attention(const Tensor& qkv, const Attention& attention, const Tensor& cache,
                                const Pages& pages) const {
  cache.index_copy_(0, pages.rows, qkv.slice(1, attention.heads.query_width()));
  Attention gathered = attention;
  for (Segment& segment : gathered.segments) segment.earlier_begin *= kernels::kPageTokens;
  const Tensor earlier = cache.unflatten(0, {-1, kernels::kPageTokens}).index_select(0, pages.table).flatten(0, 1);
  if (!attention.values_are_keys) return this->attention(qkv, gathered, earlier);
  gathered.values_are_keys = false;
  const Tensor with_values = at::cat({qkv, qkv.slice(1, attention.heads.query_width())}, 1);
  return this->attention(with_values, gathered, earlier.repeat({1, 2}));
}

}  // namespace graft::ops

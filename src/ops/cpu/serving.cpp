// CpuBackend's operations that only generation uses: few-row products, per-row adapters and paged attention.
#include "kernels/cpu/attention.h"
#include "kernels/cpu/elementwise.h"
#include "kernels/cpu/few_rows.h"
#include "kernels/cpu/interleaved.h"
#include "ops/cpu/backend.h"
#include "ops/cpu/views.h"

namespace graft::ops {
namespace {

cpu::Matrix part(cpu::Matrix matrix, Range rows, Range columns) {
  return matrix.slice_rows(rows.first, rows.count).slice_columns(columns.first, columns.count);
}

cpu::Stored matrix_at(const float* values, int64_t rows, int64_t columns) {
  return cpu::Stored::of({values, rows, columns, columns});
}

}  // namespace

Tensor CpuBackend::project(const Tensor& x, std::span<const Weight* const> weights) const {
  const auto needs_tiles = [](const Weight* weight) {
    return weight->transposed || weight->prepared.forward.defined();
  };
  const bool suits_tiles = x.size(0) >= cpu::kManyRows && std::ranges::none_of(weights, &Weight::is_interleaved);
  if (suits_tiles || std::ranges::any_of(weights, needs_tiles)) return Backend::project(x, weights);
  int64_t width = 0;
  for (const Weight* weight : weights) width += weight->out;
  Tensor y = empty({x.size(0), width});
  std::vector<cpu::PlainProduct> products, interleaved;
  int64_t column = 0;
  for (const Weight* weight : weights) {
    (weight->is_interleaved() ? interleaved : products)
        .push_back({view(y).slice_columns(column, weight->out), view(x), stored(*weight)});
    column += weight->out;
  }
  if (!products.empty()) cpu::multiply_transposed(context_, products);
  if (!interleaved.empty()) cpu::multiply_interleaved(context_, interleaved);
  return y;
}

Tensor CpuBackend::shrink(const Tensor& x, std::span<const PatchedRows> runs, int64_t width) const {
  Tensor u = empty({x.size(0), width});
  std::fill_n(floats(u), u.numel(), 0.0F);
  const cpu::Matrix from = view(x), to = view(u);
  std::vector<cpu::PlainProduct> products;
  for (const PatchedRows& run : runs) {
    const float* values = floats(*run.values);
    for (const kernels::Patch& patch : run.patches) {
      if (patch.a < 0) continue;
      products.push_back({part(to, run.rows, patch.shrunk), from.slice_rows(run.rows.first, run.rows.count),
                          matrix_at(values + patch.a, patch.shrunk.count, from.columns)});
    }
  }
  cpu::multiply_transposed(context_, products);
  return u;
}

void CpuBackend::expand(const Tensor& u, std::span<const PatchedRows> runs, const Tensor& y) const {
  const cpu::Matrix from = view(u), to = view(y);
  std::vector<cpu::PlainProduct> products;
  for (const PatchedRows& run : runs) {
    const float* values = floats(*run.values);
    for (const kernels::Patch& patch : run.patches) {
      if (patch.b < 0) continue;
      products.push_back({part(to, run.rows, patch.expanded), part(from, run.rows, patch.rank),
                          matrix_at(values + patch.b, patch.rank.count, patch.expanded.count)});
    }
  }
  cpu::add_products(context_, products);
}

void CpuBackend::rescale(std::span<const PatchedRows> runs, const Tensor& y) const {
  const cpu::Matrix all = view(y);
  const cpu::Context inline_context{1, [](int64_t count, const std::function<void(int64_t)>& task) {
                                      for (int64_t index = 0; index < count; ++index) task(index);
                                    }};
  const auto rescale_run = [&](const cpu::Context& context, const PatchedRows& run) {
    const float* values = floats(*run.values);
    const auto at = [values](int64_t offset) { return offset < 0 ? nullptr : values + offset; };
    for (const kernels::Patch& patch : run.patches) {
      const cpu::Matrix own = part(all, run.rows, patch.outputs);
      if (patch.gain >= 0 || patch.bias >= 0) cpu::scale_columns(context, own, at(patch.gain), at(patch.bias), own);
    }
  };
  if (runs.size() == 1) return rescale_run(context_, runs[0]);
  context_.run(std::ssize(runs), [&](int64_t index) { rescale_run(inline_context, runs[index]); });
}

Tensor CpuBackend::paged_attention(const Tensor& qkv, const Attention& attention, const Tensor& cache,
                                   const Pages& pages) const {
  const Heads& heads = attention.heads;
  const cpu::Matrix kept = view(cache);
  const cpu::Matrix fresh = view(qkv).slice_columns(heads.query_width(), kept.columns);
  const int64_t* rows = pages.rows.data_ptr<int64_t>();
  context_.for_ranges(fresh.rows, fresh.columns, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token)
      std::copy_n(fresh.row(token), fresh.columns, kept.row(rows[token]));
  });

  std::vector<Segment> single, longer;
  for (const Segment& segment : attention.segments) (segment.length == 1 ? single : longer).push_back(segment);
  cpu::Attention paged{.q = view(qkv).slice_columns(0, heads.query_width()),
                       .kv = {fresh, kept},
                       .heads = heads,
                       .segments = single,
                       .scale = static_cast<float>(attention.scale),
                       .window = attention.window,
                       .cap = static_cast<float>(attention.cap),
                       .pages = pages.table.data_ptr<int64_t>(),
                       .sinks = floats(attention.sinks),
                       .values_are_keys = attention.values_are_keys};
  Tensor out = empty({fresh.rows, heads.query_width()});
  cpu::decode_attention(context_, paged, view(out));
  if (longer.empty()) return out;
  paged.segments = longer;
  const Tensor log_sums = empty({fresh.rows, heads.query});
  cpu::attention_forward(context_, paged, view(out), floats(log_sums));
  return out;
}

}  // namespace graft::ops

// Paged attention for what the decoding kernel doesn't take: sinks, latent attention, and heads above its largest size.
// The sequences that add one token are padded to one length and computed together, so a batch of them takes no more
// launches than one does.
#include "ops/cuda/backend.h"

namespace graft::ops::cuda {
namespace {

// `queries` has a row for each of the segments, whose own keys are in the cache already. Returns f32.
Tensor attend_from_last_tokens(const Backend& backend, const Tensor& queries, std::span<const Segment> segments,
                               const Attention& attention, const Tensor& cache, const Tensor& table) {
  const Heads& heads = attention.heads;
  const int64_t count = std::ssize(segments);
  const int64_t pages =
      std::ranges::max(segments, {}, &Segment::earlier_length).earlier_length / kernels::kPageTokens + 1;
  std::vector<int64_t> entries, last_positions;
  for (const Segment& segment : segments) {
    const int64_t last_page = last_positions.emplace_back(segment.earlier_length) / kernels::kPageTokens;
    for (int64_t page = 0; page < pages; ++page) entries.push_back(segment.earlier_begin + std::min(page, last_page));
  }
  const Tensor distance = backend.upload(at::tensor(last_positions)).unsqueeze(1) -
                          at::arange(pages * kernels::kPageTokens, table.options());
  Tensor hidden = distance.lt(0);
  if (attention.window > 0) hidden = hidden.logical_or(distance.ge(attention.window));

  // This is [segments, key heads and then any value heads, positions, size]. Unused rows of a page may hold NaN.
  const Tensor seen = cache.unflatten(0, {-1, kernels::kPageTokens})
                          .index_select(0, table.index_select(0, backend.upload(at::tensor(entries))))
                          .view({count, hidden.size(1), -1, heads.size})
                          .to(at::kFloat)
                          .masked_fill_(hidden.view({count, -1, 1, 1}), 0)
                          .transpose(1, 2);
  const Tensor keys = seen.slice(1, 0, heads.key_value), values = seen.slice(1, -heads.key_value);
  const Tensor by_group = queries.to(at::kFloat).reshape({count, heads.key_value, -1, heads.size});
  const Tensor scores = soft_capped(by_group.matmul(keys.mT()) * attention.scale, attention.cap)
                            .masked_fill(hidden.view({count, 1, 1, -1}), -INFINITY);
  Tensor log_sums = scores.logsumexp(3, /*keepdim=*/true);
  if (attention.sinks.defined()) log_sums = log_sums.logaddexp(data_of(attention.sinks).view({heads.key_value, -1, 1}));
  return (scores - log_sums).exp_().matmul(values).flatten(1);
}

}  // namespace

Tensor CudaBackend::batched_paged_attention(const Tensor& qkv, const Attention& attention, const Tensor& cache,
                                            const Pages& pages) const {
  const int64_t query_width = attention.heads.query_width();
  cache.index_copy_(0, pages.rows, qkv.slice(1, query_width));
  Attention prompts = attention;
  prompts.segments.clear();
  std::vector<Segment> singles;
  std::vector<int64_t> prompt_rows;
  int64_t longest = 0;
  for (Segment segment : attention.segments) {
    if (segment.length == 1) {
      longest = std::max(longest, singles.emplace_back(segment).earlier_length + kernels::kPageTokens);
      continue;
    }
    const int64_t begin = std::exchange(segment.begin, std::ssize(prompt_rows));
    for (int64_t i = 0; i < segment.length; ++i) prompt_rows.push_back(begin + i);
    prompts.segments.push_back(segment);
  }

  Tensor out = qkv.new_empty({qkv.size(0), query_width});
  if (!prompt_rows.empty()) {
    const Tensor rows = upload(at::tensor(prompt_rows));
    const Pages own{pages.rows.index_select(0, rows), pages.table};
    out.index_copy_(0, rows, Backend::paged_attention(qkv.index_select(0, rows), prompts, cache, own));
  }
  for (std::span<const Segment> left = singles; !left.empty();) {
    const int64_t fitting = scratch_.bytes / (longest * cache.size(1) * static_cast<int64_t>(sizeof(float)));
    const std::span<const Segment> some = left.first(std::clamp<int64_t>(fitting, 1, std::ssize(left)));
    std::vector<int64_t> begins(some.size());
    std::ranges::transform(some, begins.begin(), &Segment::begin);
    const Tensor rows = upload(at::tensor(begins));
    const Tensor queries = qkv.slice(1, 0, query_width).index_select(0, rows);
    out.index_copy_(0, rows, attend_from_last_tokens(*this, queries, some, attention, cache, pages.table).type_as(out));
    left = left.subspan(some.size());
  }
  return out;
}

}  // namespace graft::ops::cuda

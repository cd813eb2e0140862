// Divides attention among threads. attention_pass-inl.h has one thread's work.
#include "kernels/cpu/attention.h"

#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/attention_pass-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {
namespace {

// Splits the segments into runs of queries with about equal work. Each run packs its keys again, so this makes only as
// many runs as it takes to balance the threads.
std::vector<QueryRun> query_runs(const Context& context, const Attention& attention) {
  const Heads& heads = attention.heads;
  const int64_t group = heads.query / heads.key_value;
  const auto run_of = [&](const Segment& segment, int64_t head, int64_t begin, int64_t end) {
    const int64_t first_end = segment.earlier_length + begin / group + 1;
    const int64_t first_key = attention.window == 0 ? 0 : std::max<int64_t>(first_end - attention.window, 0);
    return QueryRun{
        segment, head, begin, end, first_key / kKeyBlock * kKeyBlock, segment.earlier_length + ceil_div(end, group)};
  };
  // A block of queries has a fixed overhead, which is worth about this many keys.
  constexpr int64_t kFixedCost = 32;
  const auto cost_of_block = [&](const Segment& segment, int64_t begin) {
    return run_of(segment, 0, begin, std::min(begin + kQueryBlock, segment.length * group)).padded_keys() + kFixedCost;
  };
  const auto cost_of = [&](const Segment& segment) {
    int64_t cost = 0;
    for (int64_t begin = 0; begin < segment.length * group; begin += kQueryBlock) cost += cost_of_block(segment, begin);
    return cost;
  };
  int64_t total = 0;
  for (const Segment& segment : attention.segments) total += heads.key_value * cost_of(segment);

  std::vector<QueryRun> runs;
  for (const Segment& segment : attention.segments) {
    const int64_t queries = segment.length * group;
    const int64_t cost = cost_of(segment);
    const int64_t parts = context.threads == 1 ? 1 : ceil_div(cost * kAttentionRunsPerThread * context.threads, total);
    for (int64_t part = 1, begin = 0, end = 0, done = 0; begin < queries; ++part, begin = end) {
      for (; end < queries && (end == begin || done < cost * part / parts); end += kQueryBlock)
        done += cost_of_block(segment, end);
      for (int64_t head = 0; head < heads.key_value; ++head)
        runs.push_back(run_of(segment, head, begin, std::min(end, queries)));
    }
  }
  return runs;
}

void forward_heads(const Context& context, const Attention& attention, Matrix out, float* log_sums) {
  const std::vector<QueryRun> runs = query_runs(context, attention);
  context.run(std::ssize(runs),
              [&](int64_t i) HWY_ATTR { AttentionPass(*context.arena, attention, runs[i]).forward(out, log_sums); });
}

// Runs share keys, so each accumulates its key and value gradients in its own buffer. The buffers are then added to the
// totals in a fixed order, which keeps the result deterministic.
void backward_runs(const Context& context, const Attention& attention, std::span<const QueryRun> runs, ConstMatrix out,
                   const float* log_sums, const AttentionGradients& gradients) {
  const Heads& heads = attention.heads;
  const int64_t width = round_up(heads.size, kLanes);
  std::vector<Arena::Buffer<float>> memory(runs.size());
  for (size_t i = 0; i < runs.size(); ++i) memory[i] = context.arena->make<float>(2 * runs[i].padded_keys() * width);
  const auto sums_of = [&](size_t run, bool values) {
    const int64_t keys = runs[run].padded_keys();
    return Matrix{&memory[run][values ? keys * width : 0], keys, width, width};
  };
  context.run(std::ssize(runs), [&](int64_t i) HWY_ATTR {
    std::fill_n(memory[i].get(), 2 * runs[i].padded_keys() * width, 0.0F);
    AttentionPass(*context.arena, attention, runs[i])
        .backward(out, log_sums, gradients, sums_of(i, /*values=*/false), sums_of(i, /*values=*/true));
  });
  context.run(2 * heads.key_value, [&](int64_t task) HWY_ATTR {
    const int64_t head = task % heads.key_value;
    const bool values = task >= heads.key_value;
    const int64_t offset = values ? heads.key_width() : 0;
    for (size_t i = 0; i < runs.size(); ++i) {
      const QueryRun& run = runs[i];
      const Matrix sums = sums_of(i, values);
      for (int64_t key = run.first_key; key < run.end_key && run.head == head; ++key)
        add_into(sums.row(key - run.first_key), 1, heads.size, key_of(attention, run, gradients.kv, key) + offset);
    }
  });
}

// Many short segments may each see a long prefix, so the runs are processed in groups, to bound their buffers' memory.
void backward_heads(const Context& context, const Attention& attention, ConstMatrix out, const float* log_sums,
                    const AttentionGradients& gradients) {
  for (const Matrix& totals : {gradients.kv.batch, gradients.kv.earlier}) {
    context.for_ranges(totals.rows, totals.columns, [&](int64_t begin, int64_t end) {
      for (int64_t j = begin; j < end; ++j) std::fill_n(totals.row(j), totals.columns, 0.0F);
    });
  }
  const std::vector<QueryRun> runs = query_runs(context, attention);
  int64_t longest = 0;
  for (const QueryRun& run : runs) longest = std::max(longest, run.padded_keys());
  const int64_t most_keys = attention.heads.key_value * out.rows + kAttentionRunsPerThread * context.threads * longest;
  for (size_t first = 0, end = 0; first < runs.size(); first = end) {
    for (int64_t keys = 0; end < runs.size() && keys + runs[end].padded_keys() <= most_keys; ++end)
      keys += runs[end].padded_keys();
    backward_runs(context, attention, std::span(runs).subspan(first, end - first), out, log_sums, gradients);
  }
}

}  // namespace
}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::kernels::cpu {

HWY_EXPORT(forward_heads);
HWY_EXPORT(backward_heads);

void attention_forward(const Context& context, const Attention& attention, Matrix out, float* log_sums) {
  HWY_DYNAMIC_DISPATCH(forward_heads)(context, attention, out, log_sums);
}

void attention_backward(const Context& context, const Attention& attention, ConstMatrix out, const float* log_sums,
                        const AttentionGradients& gradients) {
  HWY_DYNAMIC_DISPATCH(backward_heads)(context, attention, out, log_sums, gradients);
}

}  // namespace graft::kernels::cpu
#endif

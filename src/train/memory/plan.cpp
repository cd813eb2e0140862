#include "train/memory/plan.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/progress.h"
#include "base/spelling.h"
#include "train/memory/estimate.h"

namespace graft::train {
namespace {

constexpr double kCloseToBest = 0.97;
constexpr int64_t kTokenStep = 32;

// These two are for a GPU, and are estimates, not yet measurements.
constexpr int64_t kGpuOverheadTokens = 512;  // Launching a micro-batch's kernels takes as long as this many tokens.
constexpr int64_t kGpuMostTokens = 16384;    // This is enough for a small model's products to fill the largest GPU.

// Whatever its size, a micro-batch builds its graphs and reads every weight twice. This returns how many tokens take as
// long. The graphs cost the same for any block, so they weigh most on a small one. The figures are from the profiles in
// docs/performance.md.
int64_t cpu_overhead_tokens(const model::Config& config) {
  constexpr int64_t kGraphsInWeights = 140'000'000;  // The graphs take as long as one token through this many weights.
  const int64_t block_weights = (config.attention.heads.packed_width() + config.hidden +
                                 3 * (config.mixture.experts > 0 ? config.mixture.expert : config.mlp).intermediate) *
                                config.hidden;
  // A token goes through only its chosen experts, but a micro-batch reads them all.
  const int64_t read_for_each_used = config.mixture.experts > 0 ? config.mixture.experts / config.mixture.chosen : 1;
  return std::clamp<int64_t>(kGraphsInWeights / block_weights, 22, 38) * read_for_each_used;
}

// Returns the fewest tokens t for which t / (t + overhead) is close to what the whole step in one piece would reach.
int64_t efficient_tokens(int64_t step_tokens, double overhead) {
  const double wanted = kCloseToBest * static_cast<double>(step_tokens) / (static_cast<double>(step_tokens) + overhead);
  return kernels::round_up(static_cast<int64_t>(overhead * wanted / (1 - wanted)) + 1, kTokenStep);
}

// A GPU takes a step whole if it can. The margin is for steps that are larger than the average.
int64_t gpu_tokens(int64_t step_tokens) {
  return std::min(kernels::round_up(step_tokens * 3 / 2, kTokenStep), kGpuMostTokens);
}

class Planner {
 public:
  Planner(const model::Decoder& decoder, const model::Adapter& adapter, int64_t budget)
      : decoder_(decoder), adapter_(adapter), budget_(budget), blocks_(decoder.config.blocks) {}

  bool has_plan(const Workload& workload, const FixedChoices& fixed) const {
    return with_choices(with_cache(workload, fixed), workload,
                        std::max(workload.longest_row, fixed.micro_batch_tokens.value_or(0)),
                        std::min(blocks_, fixed.recomputed_blocks.value_or(blocks_)))
               .peak_bytes() <= budget_;
  }

  MemoryPlan plan(const Workload& workload, const FixedChoices& fixed) const {
    const int64_t fewest = std::max(workload.longest_row, fixed.micro_batch_tokens.value_or(0));
    const auto overhead =
        static_cast<double>(workload.on_gpu ? kGpuOverheadTokens : cpu_overhead_tokens(decoder_.config));
    const int64_t enough =
        workload.on_gpu ? gpu_tokens(workload.step_tokens) : efficient_tokens(workload.step_tokens, overhead);
    const int64_t most = fixed.micro_batch_tokens ? fewest : std::max(fewest, enough);

    // The cost is a token's time, in forward and backward passes. Recomputing a block adds half of one.
    const auto cost = [&](const MemoryPlan& plan) {
      return (1 + overhead / static_cast<double>(plan.micro_batch_tokens)) *
             (1 + 0.5 * static_cast<double>(plan.recomputed_blocks) / static_cast<double>(blocks_));
    };
    std::optional<MemoryPlan> best;
    MemoryPlan plan = with_cache(workload, fixed);
    for (int64_t tokens = most;; tokens = std::max(fewest, tokens - kTokenStep)) {
      const int64_t last = std::min(blocks_, fixed.recomputed_blocks.value_or(blocks_));
      for (int64_t recomputed = fixed.recomputed_blocks ? last : 0; recomputed <= last; ++recomputed) {
        plan = with_choices(plan, workload, tokens, recomputed);
        if (plan.peak_bytes() <= budget_) break;
      }
      if (plan.peak_bytes() <= budget_ && (!best || cost(plan) < cost(*best))) best = plan;
      if (tokens == fewest || (best && best->recomputed_blocks == 0)) break;
    }
    if (!best) refuse(workload, plan);
    // Preparing saves a few per cent, which is less than any recomputation that made room for it would cost.
    if (workload.prepared_bytes.forward > 0 && !workload.fully_sharded) {
      const int64_t more = preparation_bytes(decoder_, adapter_, workload);
      best->prepares_weights = best->peak_bytes() + more <= budget_;
      if (best->prepares_weights) best->frozen_bytes += more;
    }
    return *best;
  }

 private:
  // Rollouts get a cache for all of a step's sequences, or else half of what the smallest plan leaves free. They need
  // room for one sequence at least, and the others then wait their turn.
  MemoryPlan with_cache(const Workload& workload, const FixedChoices& fixed) const {
    MemoryPlan plan = fixed_bytes(decoder_, adapter_, workload);
    if (workload.sampled_sequences == 0) return plan;
    const int64_t spare = budget_ - with_choices(plan, workload, workload.longest_row, blocks_).peak_bytes();
    const int64_t wanted = cache_bytes(decoder_, workload, workload.sampled_sequences, workload.sampled_tokens);
    plan.cache_bytes = fixed.cache_bytes.value_or(
        std::max(cache_bytes(decoder_, workload, 1, workload.longest_sampled), std::min(wanted, spare / 2)));
    return plan;
  }

  MemoryPlan with_choices(MemoryPlan plan, const Workload& workload, int64_t tokens, int64_t recomputed_blocks) const {
    plan.micro_batch_tokens = tokens;
    plan.recomputed_blocks = recomputed_blocks;
    plan.activation_bytes = activation_bytes(decoder_, adapter_, workload, tokens, recomputed_blocks);
    return plan;
  }

  // Whether the smallest plan fits: one row at a time, with every block recomputed.
  bool can_fit(const Workload& workload) const {
    return with_choices(with_cache(workload, {}), workload, workload.longest_row, blocks_).peak_bytes() <= budget_;
  }

  std::vector<std::string> lighter_settings(const Workload& workload) const {
    std::vector<std::string> ways;
    Workload shorter = workload;
    while (shorter.longest_row > kTokenStep && !can_fit(shorter)) {
      shorter.longest_row = (shorter.longest_row - 1) / kTokenStep * kTokenStep;
      shorter.shared_prefix = std::min(shorter.shared_prefix, shorter.longest_row);
      shorter.longest_validation_row = std::min(shorter.longest_validation_row, shorter.longest_row);
    }
    const int64_t length = shorter.longest_row;
    if (can_fit(shorter) && workload.sampled_sequences == 0)
      ways.push_back(workload.pretraining ? spell("seq-length", length) : spell("max-length", length));
    if (workload.sampled_sequences > 0) ways.push_back("a smaller " + spell("max-completion-length"));
    Workload sharded = workload;
    sharded.fully_sharded = workload.data_ranks > 1;
    if (sharded.fully_sharded && can_fit(sharded)) ways.insert(ways.begin(), spell("fully-sharded"));
    if (workload.pretraining) return ways;
    Workload lighter = workload;
    lighter.full = false;
    if (workload.full && can_fit(lighter)) ways.push_back(spell("method", "lora"));
    lighter.quantized = true;
    if (!workload.quantized && can_fit(lighter)) ways.push_back(spell("method", "qlora"));
    return ways;
  }

  [[noreturn]] void refuse(const Workload& workload, const MemoryPlan& tried) const {
    // The suggestion is a little larger than the need, since the process's own size varies from start to start.
    const std::string enough = fmt::format("{}MiB", kernels::ceil_div(tried.peak_bytes(), kMiB) + 4);
    std::vector<std::string> ways = {spell("max-memory", enough) + ", if the machine has it"};
    if (!can_fit(workload)) {
      std::ranges::copy(lighter_settings(workload), std::back_inserter(ways));
    } else if (workload.pretraining) {
      ways.push_back("a smaller " + spell("micro-batch-size"));
    } else {
      ways.push_back(spell("micro-batch-tokens", workload.longest_row) + " " + spell("recompute-blocks", blocks_));
    }
    throw InputError("this run needs {} of memory, but the budget is {}. It would fit with {}",
                     format_bytes(tried.peak_bytes()), format_bytes(budget_), fmt::join(ways, "; or with "));
  }

  const model::Decoder& decoder_;
  const model::Adapter& adapter_;
  int64_t budget_;
  int64_t blocks_;
};

}  // namespace

MemoryPlan plan_memory(const model::Decoder& decoder, const model::Adapter& adapter, const Workload& workload,
                       int64_t budget_bytes, const FixedChoices& fixed) {
  // The estimate may be 2% low, so that much of the budget is left free if any plan allows it.
  const Planner cautious(decoder, adapter, budget_bytes - budget_bytes / 50);
  return (cautious.has_plan(workload, fixed) ? cautious : Planner(decoder, adapter, budget_bytes))
      .plan(workload, fixed);
}

}  // namespace graft::train

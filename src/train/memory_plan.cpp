#include "train/memory_plan.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/progress.h"
#include "model/loading.h"
#include "model/placing.h"
#include "model/sites.h"
#include "ops/flash_limits.h"
#include "train/trainer.h"

namespace graft::train {
namespace {

using kernels::ceil_div;

constexpr int64_t kFloat = 4;
constexpr int64_t kMiB = 1 << 20;
// What the first step adds besides tensors: pages of LibTorch's code, graphs, and the arena's last huge page.
constexpr int64_t kFirstStepBytes = 32 * kMiB;
// A token of a micro-batch that is waiting its turn is up to six int64 values. Those of three chunks can exist at once:
// the step's first, the one being computed, and the next step's first.
constexpr int64_t kWaitingTokenBytes = 6 * 8;
constexpr int64_t kChunksAtOnce = 3;
constexpr double kCloseToBest = 0.97;
constexpr int64_t kTokenStep = 32;

// For a GPU. These are estimates, not yet measurements.
// The CUDA libraries' workspaces and code, NCCL's buffers, and the allocator's partly used blocks.
constexpr int64_t kGpuReserveBytes = 2048 * kMiB;
constexpr int64_t kGpuOverheadTokens = 512;  // Launching a micro-batch's kernels.
constexpr int64_t kGpuMostTokens = 16384;    // Enough for a small model's products to fill the largest GPU.
constexpr int64_t kGpuLogitBytes = 1024 * kMiB;

// Whatever its size, a micro-batch builds its graphs and reads every weight twice. This is how many tokens take as
// long. The graphs cost the same for any block, so they weigh most on a small one. From the profiles in
// docs/performance.md.
int64_t cpu_overhead_tokens(const model::Config& config) {
  constexpr int64_t kGraphsInWeights = 140'000'000;  // As long as one token takes to pass this many weights.
  const int64_t block_weights = (config.heads.packed_width() + config.hidden + 3 * config.intermediate) * config.hidden;
  return std::clamp<int64_t>(kGraphsInWeights / block_weights, 22, 38);
}

// The fewest tokens t with t / (t + overhead) close to what the whole step in one piece would reach.
int64_t efficient_tokens(int64_t step_tokens, double overhead) {
  const double wanted = kCloseToBest * static_cast<double>(step_tokens) / (static_cast<double>(step_tokens) + overhead);
  return kernels::round_up(static_cast<int64_t>(overhead * wanted / (1 - wanted)) + 1, kTokenStep);
}

// A GPU takes a step whole if it can, and steps vary in size.
int64_t gpu_tokens(int64_t step_tokens) {
  return std::min(kernels::round_up(step_tokens * 3 / 2, kTokenStep), kGpuMostTokens);
}

// Of an activation. The CPU holds even those of 16 bits in f32.
int64_t value_bytes(const Workload& workload) { return workload.on_gpu && workload.half_precision ? 2 : kFloat; }

// Values a token that a stage stores for its backward pass. Norms, activations and dropouts are recomputed.
int64_t stored_values(const model::Config& config, const model::Stage& stage, int64_t ranks) {
  const bool attention = stage.kind == model::Stage::Kind::kAttention;
  const int64_t wide = stage.in.width() / ranks;
  int64_t floats = config.hidden + wide + (attention ? (config.heads.query_width() + config.heads.query) / ranks : 0);
  if (stage.query_norm) floats += wide;
  if (stage.output_norm) floats += config.hidden;
  if (!stage.experts.each.empty())
    floats += config.mixture.chosen * (2 * config.intermediate / ranks + 2 * config.hidden);
  for (const model::Linear* linear : {&stage.in, &stage.out}) {
    bool stores_unscaled = false;  // DoRA's, beside the scaled output; the MLP's activation rescales it instead.
    for (const model::Projection& part : linear->parts) {
      if (part.adapter) floats += part.adapter->a.size(0);
      stores_unscaled |= part.has_dora() && (attention || linear == &stage.out || part.adapter->dropout > 0);
    }
    if (stores_unscaled) floats += linear == &stage.in ? wide : config.hidden;
  }
  return floats;
}

// What the CPU's kernels need for a moment.
int64_t cpu_scratch_bytes(const model::Config& config, const Workload& workload, int64_t tokens) {
  const int64_t keys_values = 2 * config.heads.key_width();
  // Each thread packs a head's keys and values, and each of its runs of queries sums their gradients apart.
  constexpr int64_t kPackedCopies = 3, kSummedCopies = 2 * 4;
  const int64_t attention =
      workload.threads * (kPackedCopies + kSummedCopies) * workload.longest_row * config.heads.size;
  return (attention + (tokens + 2 * config.blocks * workload.shared_prefix) * keys_values) * kFloat;
}

// The same for a GPU's: flash attention's gradients, a weight in the activations' type, and some rows of logits.
int64_t gpu_scratch_bytes(const model::Config& config, const Workload& workload, int64_t tokens, int64_t kept_blocks) {
  int64_t values = 8 * tokens * config.heads.query_width();
  if (workload.quantized || workload.full || !workload.half_precision)
    values += (workload.full ? 3 : 1) * std::max(2 * config.intermediate, config.heads.packed_width()) * config.hidden;
  if (workload.full || !workload.half_precision) values += config.vocabulary * config.hidden;
  int64_t bytes = values * value_bytes(workload);
  const bool flash =
      workload.half_precision && ops::flash_supports(config.heads.size, config.score_cap, config.dropout.attention);
  if (!flash) {  // The twin stores its scores and weights, and Q, K and V for every query head. Its hashes are int64.
    const bool drops = config.dropout.attention > 0;
    const int64_t scores = workload.longest_row * config.heads.query;
    const int64_t stored = (drops ? 4 : 2) * scores + 3 * config.heads.query_width();
    bytes += (kept_blocks * stored + (drops ? 8 : 2) * scores) * tokens * kFloat;
  }
  return bytes / workload.tensor_ranks + std::min(tokens * config.vocabulary * kFloat, kGpuLogitBytes);
}

int64_t activation_bytes(const model::Decoder& decoder, const Workload& workload, int64_t tokens,
                         int64_t recomputed_blocks) {
  const model::Config& config = decoder.config;
  const int64_t ranks = workload.tensor_ranks;
  int64_t stored = 0;
  int64_t working = 0;  // While one stage goes backward: its gradients, and what it recomputes.
  for (const model::Stage& stage : decoder.stages) {
    const bool recomputed = stage.block < recomputed_blocks;
    stored += recomputed ? config.hidden : stored_values(config, stage, ranks);
    // A stage goes forward again only after the stored ones are gone.
    const int64_t again = recomputed_blocks == config.blocks ? stored_values(config, stage, ranks) : 0;
    const int64_t wide = stage.experts.each.empty() ? stage.in.width() : config.mixture.chosen * config.intermediate;
    working = std::max(working, 2 * wide / ranks + 4 * config.hidden + again);
  }
  if (workload.half_precision && !workload.on_gpu) stored += stored / 2;  // Each product keeps its rounded input.
  const int64_t values =
      stored * tokens * workload.batches_at_once + working * std::max(tokens, workload.longest_validation_row);
  const int64_t kept = config.blocks - recomputed_blocks + 1;
  const int64_t scratch =
      workload.on_gpu ? gpu_scratch_bytes(config, workload, tokens, kept) : cpu_scratch_bytes(config, workload, tokens);
  int64_t floats = 0;
  const int64_t table = config.vocabulary * config.hidden;
  const auto trains = [&](const std::string& module) {
    return decoder.overlaid_and_trained.contains(module + ".weight");
  };
  if (workload.full || trains(config.names.tokens) || trains(config.names.head))
    floats += (table + std::min<int64_t>(tokens, 256) * config.vocabulary) / ranks;
  if (!decoder.vocabulary.has_plain_head(config))
    floats += 4 * std::min(tokens, decoder.loss_chunk()) * config.vocabulary;
  if (workload.reference_kernels) {
    // Roughly: autograd stores every intermediate, the attention weights, the logits and the weights in f32.
    const int64_t mlps = std::max<int64_t>(config.mixture.experts, 1);
    const int64_t block_weights = (config.heads.packed_width() + 4 * mlps * config.intermediate) * config.hidden;
    floats += 3 * stored * tokens + table + 3 * tokens * config.vocabulary +
              kept * (block_weights + tokens * workload.longest_row * config.heads.query);
  }
  return values * value_bytes(workload) + scratch + floats * kFloat;
}

// The part of a plan that doesn't depend on its choices.
MemoryPlan parameter_bytes(model::Decoder& decoder, const Workload& workload) {
  MemoryPlan plan{.program_bytes = workload.process_bytes + kFirstStepBytes};
  plan.program_bytes +=
      std::min(workload.step_tokens * workload.batches_at_once, kChunkTokens) * kChunksAtOnce * kWaitingTokenBytes;
  const auto element_bytes = [&](const Tensor& frozen) -> int64_t {
    return value_bytes(workload) == 2 && frozen.dim() == 2 ? 2 : frozen.element_size();
  };
  int64_t& trained = plan.trained_parameters;
  int64_t on_other_ranks = 0;
  int64_t gathered = 0;  // While a checkpoint is written: one tensor, whole and in part.
  for (const model::Parameter& parameter : decoder.base_parameters()) {
    const bool trains = workload.full || decoder.overlaid_and_trained.contains(parameter.name);
    const int64_t values = parameter.tensor->numel();
    const bool whole = parameter.block < 0 && !decoder.vocabulary.is_plain(decoder.config);
    const int64_t own = values / (whole ? 1 : workload.tensor_ranks);
    if (trains) {
      trained += values;
      on_other_ranks += values - own;
      gathered = std::max(gathered, (own < values ? values : 0) + (workload.optimizer_ranks > 1 ? own : 0));
    } else {
      plan.frozen_bytes += own * element_bytes(*parameter.tensor);
    }
    if (workload.half_precision && !workload.on_gpu) plan.frozen_bytes += own * 2 * workload.batches_at_once;
  }
  for (const model::Projection* projection :
       workload.quantized ? model::quantizable(decoder) : std::vector<model::Projection*>()) {
    const Tensor& values = projection->weight.values;
    const int64_t own = values.numel() / workload.tensor_ranks;
    plan.frozen_bytes += own / 2 + own / kernels::kNf4Block * kFloat - own * element_bytes(values);
  }
  const auto add_resident = [&](const Tensor& tensor) {
    if (!tensor.defined()) return;
    trained += tensor.numel();
    plan.program_bytes -= tensor.numel() * kFloat;
  };
  for (const model::Site& site : model::sites_of(decoder)) {
    const std::optional<model::LowRank>& adapter = *site.adapter;
    if (!adapter) continue;
    for (const Tensor& tensor : {adapter->a, adapter->b, adapter->bias}) add_resident(tensor);
    if (adapter->dora) trained += site.out;
  }
  add_resident(decoder.vocabulary.embedding_rows.values);
  add_resident(decoder.vocabulary.head_rows.values);
  if (workload.on_gpu) plan.program_bytes = kGpuReserveBytes;
  const int64_t buffer = (trained - on_other_ranks) * kFloat;
  plan.trained_bytes =
      buffer * (workload.keeps_best ? 3 : 2) + 2 * buffer / workload.optimizer_ranks + gathered * kFloat;
  return plan;
}

// What preparing the frozen weights adds. It is negative where they are stored in more bytes than they then take.
int64_t preparation_bytes(model::Decoder& decoder, const Workload& workload) {
  constexpr double kWithScales = 1.01;
  int64_t bytes = 0;
  for (const model::Projection* projection : model::frozen_projections(decoder)) {
    const ops::Weight& weight = projection->weight;
    const bool replaces_values = model::preparing_replaces_values(decoder, *projection);
    const int64_t values = weight.out * weight.in / workload.tensor_ranks;
    const int64_t each = workload.prepared_bytes.backward + (replaces_values ? workload.prepared_bytes.forward : 0);
    bytes += static_cast<int64_t>(kWithScales * static_cast<double>(values * each));
    if (replaces_values) bytes -= values * weight.values.element_size();
  }
  return bytes;
}

MemoryPlan with_choices(MemoryPlan plan, const model::Decoder& decoder, const Workload& workload, int64_t tokens,
                        int64_t recomputed_blocks) {
  plan.micro_batch_tokens = tokens;
  plan.recomputed_blocks = recomputed_blocks;
  plan.activation_bytes = activation_bytes(decoder, workload, tokens, recomputed_blocks);
  return plan;
}

MemoryPlan smallest(model::Decoder& decoder, const Workload& workload) {
  return with_choices(parameter_bytes(decoder, workload), decoder, workload, workload.longest_row,
                      decoder.config.blocks);
}

[[noreturn]] void refuse(model::Decoder& decoder, const Workload& workload, int64_t budget, const MemoryPlan& tried) {
  const auto fits = [&](const Workload& other) { return smallest(decoder, other).peak_bytes() <= budget; };
  // A little over, since the process's own size varies from start to start.
  std::vector<std::string> ways = {
      fmt::format("--max-memory {}MiB, if the machine has it", ceil_div(tried.peak_bytes(), kMiB) + 4)};
  if (fits(workload)) {
    ways.push_back(workload.pretraining ? "a smaller --micro-batch-size"
                                        : fmt::format("--micro-batch-tokens {} --recompute-blocks {}",
                                                      workload.longest_row, decoder.config.blocks));
  } else {
    Workload shorter = workload;
    while (shorter.longest_row > kTokenStep && !fits(shorter)) {
      shorter.longest_row = (shorter.longest_row - 1) / kTokenStep * kTokenStep;
      shorter.shared_prefix = std::min(shorter.shared_prefix, shorter.longest_row);
      shorter.longest_validation_row = std::min(shorter.longest_validation_row, shorter.longest_row);
    }
    if (fits(shorter))
      ways.push_back(fmt::format("--{}-length {}", workload.pretraining ? "seq" : "max", shorter.longest_row));
    Workload lighter = workload;
    lighter.full = false;
    if (workload.full && !workload.pretraining && fits(lighter)) ways.emplace_back("--method lora");
    lighter.quantized = true;
    if (!workload.quantized && !workload.pretraining && fits(lighter)) ways.emplace_back("--method qlora");
  }
  throw InputError("this run needs {} of memory, but the budget is {}. It would fit with {}",
                   format_bytes(tried.peak_bytes()), format_bytes(budget), fmt::join(ways, "; or with "));
}

}  // namespace

MemoryPlan plan_memory(model::Decoder& decoder, const Workload& workload, int64_t budget_bytes,
                       const FixedChoices& fixed) {
  const int64_t fewest = std::max(workload.longest_row, fixed.micro_batch_tokens.value_or(0));
  const auto overhead = static_cast<double>(workload.on_gpu ? kGpuOverheadTokens : cpu_overhead_tokens(decoder.config));
  const int64_t enough =
      workload.on_gpu ? gpu_tokens(workload.step_tokens) : efficient_tokens(workload.step_tokens, overhead);
  const int64_t most = fixed.micro_batch_tokens ? fewest : std::max(fewest, enough);
  const int64_t blocks = decoder.config.blocks;

  // Time a token, in forward and backward passes: recomputing a block adds half of one.
  const auto cost = [&](const MemoryPlan& plan) {
    return (1 + overhead / static_cast<double>(plan.micro_batch_tokens)) *
           (1 + 0.5 * static_cast<double>(plan.recomputed_blocks) / static_cast<double>(blocks));
  };
  std::optional<MemoryPlan> best;
  MemoryPlan plan = parameter_bytes(decoder, workload);
  for (int64_t tokens = most;; tokens = std::max(fewest, tokens - kTokenStep)) {
    const int64_t last = std::min(blocks, fixed.recomputed_blocks.value_or(blocks));
    for (int64_t recomputed = fixed.recomputed_blocks ? last : 0; recomputed <= last; ++recomputed) {
      plan = with_choices(plan, decoder, workload, tokens, recomputed);
      if (plan.peak_bytes() <= budget_bytes) break;
    }
    if (plan.peak_bytes() <= budget_bytes && (!best || cost(plan) < cost(*best))) best = plan;
    if (tokens == fewest || (best && best->recomputed_blocks == 0)) break;
  }
  if (!best) refuse(decoder, workload, budget_bytes, plan);
  // Preparing saves a few per cent, which is less than any recomputation that made room for it would cost.
  if (workload.prepared_bytes.forward > 0) {
    const int64_t more = preparation_bytes(decoder, workload);
    best->prepares_weights = best->peak_bytes() + more <= budget_bytes;
    if (best->prepares_weights) best->frozen_bytes += more;
  }
  return *best;
}

}  // namespace graft::train

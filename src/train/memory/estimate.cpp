#include "train/memory/estimate.h"

#include <algorithm>

#include "model/weights/placing.h"
#include "model/weights/quantization.h"
#include "ops/flash_limits.h"
#include "train/step.h"

namespace graft::train {
namespace {

constexpr int64_t kFloat = 4;
// What the first step adds besides tensors: pages of LibTorch's code, autograd graphs, and the arena's last huge page.
constexpr int64_t kFirstStepBytes = 32 * kMiB;
// A token of a micro-batch that is waiting to run takes up to seven int64 values. Three chunks of such tokens can exist
// at once: the step's first, the one being computed, and the next step's first.
constexpr int64_t kWaitingTokenBytes = 7 * 8;
constexpr int64_t kChunksAtOnce = 3;

// These two are for a GPU, and are estimates, not yet measurements. The reserve is for the CUDA libraries' workspaces
// and code, NCCL's buffers, and the allocator's partly used blocks.
constexpr int64_t kGpuReserveBytes = 2048 * kMiB;
constexpr int64_t kGpuLogitBytes = 1024 * kMiB;

// The bytes of one value of an activation. The CPU holds even 16-bit values in f32.
int64_t value_bytes(const Workload& workload) { return workload.on_gpu && workload.half_precision ? 2 : kFloat; }

// What the CPU's attention kernels need for a moment.
int64_t cpu_scratch_bytes(const model::Config& config, const Workload& workload, int64_t tokens) {
  const kernels::Heads& heads = config.attention.heads;
  // Each thread packs one head's keys and values, and sums their gradients apart for each of its runs of queries.
  constexpr int64_t kPackedCopies = 3, kSummedCopies = 2 * 4;
  const int64_t of_threads = workload.threads * (kPackedCopies + kSummedCopies) * workload.longest_row * heads.size;
  // Every block keeps the shared prefix's keys and values, and their gradients.
  const int64_t key_value_rows = tokens + 2 * config.blocks * workload.shared_prefix;
  return (of_threads + key_value_rows * 2 * heads.key_width()) * kFloat;
}

// The reference implementation of a scan builds one stage's graph during its backward pass. For each token and
// head, that holds rows of several matrices of a chunk's size and of a head's, and a chunk's share of some states.
int64_t scan_graph_floats(const model::Config& config, int64_t tokens) {
  if (!config.delta_rule && !config.mamba) return 0;
  constexpr int64_t kChunk = 64;
  const kernels::RecurrentHeads& heads = config.delta_rule ? config.delta_rule->heads : config.mamba->heads;
  return tokens *
         (heads.value * (8 * kChunk + 8 * heads.key_size + 10 * heads.value_size) + 3 * heads.state_size() / kChunk);
}

// What a GPU's kernels need for a moment: flash attention's gradients, a weight in the activations' type, and some rows
// of logits.
int64_t gpu_scratch_bytes(const model::Config& config, const Workload& workload, int64_t tokens, int64_t kept_blocks) {
  const kernels::Heads& heads = config.attention.heads;
  const int64_t of_experts = config.mixture.experts * config.mixture.expert.intermediate;
  const int64_t largest_weight =
      std::max({2 * config.mlp.intermediate, 2 * of_experts, heads.packed_width()}) * config.hidden;
  int64_t values = 8 * tokens * heads.query_width();
  if (workload.quantized || config.is_quantized() || workload.full || !workload.half_precision)
    values += (workload.full ? 3 : 1) * largest_weight;
  if (workload.full || !workload.half_precision) values += config.vocabulary * config.hidden;
  int64_t bytes = values * value_bytes(workload);
  const bool flash = workload.half_precision && (config.attention.sinks.empty() || !workload.gpu_lacks_flash) &&
                     ops::flash_supports(heads.size, config.attention.score_cap, config.dropout.attention);
  if (!flash) {
    // The reference implementation stores its scores and weights, and Q, K and V for every query head. Its dropout
    // hashes are int64.
    const bool drops = config.dropout.attention > 0;
    const int64_t scores = workload.longest_row * heads.query;
    const int64_t stored = (drops ? 4 : 2) * scores + 3 * heads.query_width();
    bytes += (kept_blocks * stored + (drops ? 8 : 2) * scores) * tokens * kFloat;
  }
  bytes += scan_graph_floats(config, tokens) * kFloat;
  return bytes / workload.tensor_ranks + std::min(tokens * config.vocabulary * kFloat, kGpuLogitBytes);
}

// The values for each token that the stages store for the backward pass, and the most that one of them adds during it.
model::MixerMemory stage_values(const model::Decoder& decoder, const model::Adapter& adapter, int64_t ranks,
                                int64_t recomputed_blocks) {
  const int64_t hidden = decoder.config.hidden;
  model::MixerMemory total;
  for (const model::Stage& stage : decoder.stages) {
    const model::MixerMemory mixer = stage.mixer->memory(adapter, ranks);
    // Norms are computed again in the backward pass, so only their inputs are stored.
    const int64_t stored = (stage.output_norm ? 2 : 1) * hidden + mixer.stored;
    total.stored += stage.block < recomputed_blocks ? hidden : stored;
    total.lent += mixer.lent;
    total.working_for_batch = std::max(total.working_for_batch, mixer.working_for_batch);
    // A stage is recomputed after the stored ones have been freed, so it adds to the peak only if there were none.
    const int64_t recomputed = recomputed_blocks == decoder.config.blocks ? stored : 0;
    total.working = std::max(total.working, mixer.working + 4 * hidden + recomputed);
  }
  return total;
}

// The f32 values that the head needs beyond the fused loss of a frozen one.
int64_t head_floats(const model::Decoder& decoder, const model::Adapter& adapter, const Workload& workload,
                    int64_t tokens) {
  constexpr int64_t kRowsForWeightGradient = 256;
  const model::Config& config = decoder.config;
  const int64_t vocabulary = decoder.vocabulary_size(adapter);
  int64_t floats = 0;
  if (workload.full || adapter.trains(config.names.tokens + ".weight") || adapter.trains(config.names.head + ".weight"))
    floats += (config.hidden + std::min(tokens, kRowsForWeightGradient)) * vocabulary / workload.tensor_ranks;
  if (!decoder.vocabulary.has_plain_head(adapter))
    floats += 4 * std::min(tokens, decoder.loss_chunk(adapter)) * vocabulary;
  floats += workload.logit_buffers * std::min(tokens, model::kLogitRows) * vocabulary;
  floats += 2 * std::min(workload.sampled_sequences, model::kLogitRows) * vocabulary;
  return floats;
}

// This is rough. Autograd stores every intermediate, the attention weights, the logits, and the weights in f32.
int64_t reference_kernel_floats(const model::Config& config, const Workload& workload, int64_t tokens, int64_t stored,
                                int64_t kept_blocks) {
  const kernels::Heads& heads = config.attention.heads;
  const int64_t mlp_width =
      std::max(config.mlp.intermediate, config.mixture.experts * config.mixture.expert.intermediate);
  const int64_t block_weights = (heads.packed_width() + 4 * mlp_width) * config.hidden;
  const int64_t attention_weights = tokens * workload.longest_row * heads.query;
  return 3 * stored * tokens + scan_graph_floats(config, tokens) + (config.hidden + 3 * tokens) * config.vocabulary +
         kept_blocks * (block_weights + attention_weights);
}

// What packed weights take beyond the bytes of their `values`. It may be negative.
int64_t packed_weights_correction(const model::Decoder& decoder, const Workload& workload) {
  int64_t bytes = 0;
  const auto correct = [&](const ops::Weight& weight) {
    const auto stored = static_cast<int64_t>(weight.values.nbytes());
    if (workload.on_gpu && weight.is_ggml()) bytes += weight.out * weight.in * value_bytes(workload) - stored;
    // What loading has already copied from its file is part of the process's size.
    if (!workload.on_gpu && !formats::is_view(weight.values)) bytes -= stored;
    if (weight.scales.defined() && (workload.on_gpu || formats::is_view(weight.scales)))
      bytes += static_cast<int64_t>(weight.scales.nbytes());
  };
  for (const auto& projections : {decoder.tables(), decoder.projections()}) {
    for (const model::Projection* projection : projections) {
      if (projection->weight.is_packed()) correct(projection->weight);
    }
  }
  for (const model::Stage& stage : decoder.stages) {
    for (const model::BareParameter* bare : stage.mixer.bare()) {
      if (bare->encoding) correct(bare->as_table());
    }
  }
  return bytes / workload.tensor_ranks;
}

// An adapter's own parameters, without its replacements. `resident` are those that exist already.
struct AdapterValues {
  explicit AdapterValues(const model::Adapter& adapter) {
    const auto count = [](const Tensor& tensor) { return tensor.defined() ? tensor.numel() : 0; };
    resident = count(adapter.embedding_rows.values) + count(adapter.head_rows.values);
    for (const auto& [name, low_rank] : adapter.low_ranks) {
      resident += count(low_rank.a) + count(low_rank.b) + count(low_rank.bias);
      magnitudes += low_rank.dora ? low_rank.b.size(0) : 0;
    }
  }

  int64_t resident = 0;
  int64_t magnitudes = 0;
};

// What a UnitWalk holds of a model's matrices, which take `bytes` on a tensor-parallel rank: its largest table, and
// this many blocks.
int64_t walked_bytes(const model::Config& config, int64_t bytes, std::span<const int64_t> tables, double blocks) {
  const auto of_block = static_cast<double>(bytes - c10::sum_integers(tables)) / static_cast<double>(config.blocks);
  return (tables.empty() ? 0 : std::ranges::max(tables)) + static_cast<int64_t>(blocks * of_block);
}

}  // namespace

int64_t activation_bytes(const model::Decoder& decoder, const model::Adapter& adapter, const Workload& workload,
                         int64_t micro_batch_tokens, int64_t recomputed_blocks) {
  const model::Config& config = decoder.config;
  const int64_t tokens = micro_batch_tokens;
  auto [stored, working, lent, working_for_batch] =
      stage_values(decoder, adapter, workload.tensor_ranks, recomputed_blocks);
  if (workload.half_precision && !workload.on_gpu) stored += stored / 2;  // Each product keeps its rounded input.
  if (const model::Decoder* frozen = workload.frozen_decoder) {  // It may run while the stored values are held.
    const auto own = stage_values(*frozen, *workload.frozen_adapter, workload.tensor_ranks, frozen->config.blocks);
    working = std::max(working, own.working + own.lent);
  }
  const int64_t values =
      (stored + lent) * tokens * workload.batches_at_once + working * std::max(tokens, workload.longest_validation_row);
  const int64_t kept_blocks = config.blocks - recomputed_blocks + 1;
  const int64_t scratch = workload.on_gpu ? gpu_scratch_bytes(config, workload, tokens, kept_blocks)
                                          : cpu_scratch_bytes(config, workload, tokens);
  int64_t floats = working_for_batch + head_floats(decoder, adapter, workload, tokens);
  if (workload.reference_kernels) floats += reference_kernel_floats(config, workload, tokens, stored, kept_blocks);
  return values * value_bytes(workload) + scratch + floats * kFloat;
}

MemoryPlan fixed_bytes(const model::Decoder& decoder, const model::Adapter& adapter, const Workload& workload) {
  const auto element_bytes = [&](const Tensor& frozen) -> int64_t {
    return value_bytes(workload) == 2 && frozen.dim() == 2 && frozen.is_floating_point() ? 2 : frozen.element_size();
  };
  MemoryPlan plan;
  int64_t trained_on_other_ranks = 0;
  int64_t gathered = 0;  // While a checkpoint is written, one tensor at a time is gathered from the ranks.
  int64_t rounded_copies = 0;
  std::vector<int64_t> frozen_tables, trained_tables;  // The bytes of each.
  for (const model::ConstParameter& parameter : decoder.parameters(adapter)) {
    const int64_t values = parameter.tensor->numel();
    const bool stays_whole =
        parameter.is_mapped || (parameter.block < 0 && !decoder.vocabulary.can_be_sharded(adapter));
    const int64_t own = values / (stays_whole ? 1 : workload.tensor_ranks);
    const bool is_table = parameter.is_mapped || (parameter.block < 0 && parameter.decays);
    if (workload.full || adapter.trains(parameter.name)) {
      if (is_table) trained_tables.push_back(own * kFloat);
      plan.trained_parameters += values;
      trained_on_other_ranks += values - own;
      // A fully sharded run has room for its own part of that where its passes gather their matrices.
      const bool needs_room = workload.optimizer_ranks() > 1 && !workload.fully_sharded;
      gathered = std::max(gathered, (own < values ? values : 0) + (needs_room ? own : 0));
    } else if (!parameter.is_mapped || workload.on_gpu) {
      plan.frozen_bytes += own * element_bytes(*parameter.tensor);
      if (is_table) frozen_tables.push_back(own * element_bytes(*parameter.tensor));
    }
    // Imitated half precision makes a rounded copy for each batch.
    if (workload.half_precision && !workload.on_gpu) rounded_copies += own * 2 * workload.batches_at_once;
  }
  if (workload.quantized) {
    for (const model::Projection* projection : model::quantizable(decoder, adapter)) {
      const Tensor& values = projection->weight.values;
      const int64_t own = values.numel() / workload.tensor_ranks;
      const int64_t codes_and_scales = own / 2 + own / kernels::kNf4Block * kFloat;
      plan.frozen_bytes += codes_and_scales - own * element_bytes(values);
    }
  }
  plan.frozen_bytes += packed_weights_correction(decoder, workload);
  // A UnitWalk holds three stages' weights, which are at most two blocks. It holds as many gradients, and on a CPU the
  // other ranks' terms of those that are being reduce-scattered.
  constexpr double kWeightBlocks = 2;
  const double gradient_blocks = workload.on_gpu ? 2 : 3;
  if (workload.fully_sharded)
    plan.gathered_bytes = walked_bytes(decoder.config, plan.frozen_bytes, frozen_tables, kWeightBlocks);
  plan.frozen_bytes = plan.frozen_bytes / workload.weight_ranks() + rounded_copies;
  if (workload.full && !workload.on_gpu) {
    for (const auto& [name, tensor] : decoder.carried) plan.frozen_bytes += static_cast<int64_t>(tensor.nbytes());
  }
  const AdapterValues of_adapter(adapter);
  plan.trained_parameters += of_adapter.resident + of_adapter.magnitudes;

  if (workload.frozen_decoder != nullptr) {
    const Workload frozen{.quantized = workload.frozen_is_quantized,
                          .half_precision = workload.half_precision,
                          .on_gpu = workload.on_gpu,
                          .tensor_ranks = workload.tensor_ranks,
                          .data_ranks = workload.data_ranks,
                          .fully_sharded = workload.fully_sharded};
    const MemoryPlan own = fixed_bytes(*workload.frozen_decoder, *workload.frozen_adapter, frozen);
    plan.frozen_bytes += own.frozen_bytes;
    plan.gathered_bytes += own.gathered_bytes;
  }
  // The reference keeps the adapter as it started, and rollouts use a copy that is packed for decoding.
  // A GPU has one more in Adapter::joined_factors, and a fully sharded adapter is gathered to be saved or packed.
  const int64_t adapter_copies = (workload.keeps_starting_adapter ? 1 : 0) + (workload.sampled_sequences > 0 ? 1 : 0) +
                                 (workload.on_gpu || workload.fully_sharded ? 1 : 0);
  plan.frozen_bytes += adapter_copies * of_adapter.resident * kFloat;

  const int64_t waiting_tokens =
      std::min(workload.step_tokens * workload.batches_at_once, kChunkTokens) * kChunksAtOnce;
  // The process's size includes the adapter, which moves to the optimiser's buffer.
  plan.program_bytes = workload.on_gpu ? kGpuReserveBytes
                                       : workload.process_bytes - of_adapter.resident * kFloat + kFirstStepBytes +
                                             waiting_tokens * kWaitingTokenBytes;
  const int64_t buffer = (plan.trained_parameters - trained_on_other_ranks) * kFloat;
  if (workload.fully_sharded) {
    for (const double blocks : {kWeightBlocks, gradient_blocks})
      plan.gathered_bytes += walked_bytes(decoder.config, buffer, trained_tables, blocks);
  }
  const int64_t weights_and_gradients = buffer * (workload.keeps_best ? 3 : 2) / workload.weight_ranks();
  const int64_t moments = 2 * buffer / workload.optimizer_ranks();
  plan.trained_bytes = weights_and_gradients + moments + gathered * kFloat;
  return plan;
}

int64_t cache_bytes(const model::Decoder& decoder, const Workload& workload, int64_t sequences, int64_t tokens) {
  constexpr int64_t kPartialPages = 2;  // Where a sequence leaves its shared prompt, and at its end.
  int64_t bytes = 0;
  for (const model::Stage& stage : decoder.stages) {
    const model::MixerTraits traits = stage.mixer->traits();
    bytes += (tokens + sequences * kPartialPages * kernels::kPageTokens) * traits.cached_values * value_bytes(workload);
    bytes += 2 * sequences * traits.state_values * kFloat;  // infer::generate gives states at most half of its cache.
  }
  return bytes / workload.tensor_ranks;
}

int64_t preparation_bytes(const model::Decoder& decoder, const model::Adapter& adapter, const Workload& workload) {
  constexpr double kWithScales = 1.01;
  int64_t bytes = 0;
  for (const auto& [weight, replaces_values] : model::preparable_weights(decoder, adapter)) {
    const int64_t values = weight.out * weight.in / workload.tensor_ranks;
    const int64_t each = workload.prepared_bytes.backward + (replaces_values ? workload.prepared_bytes.forward : 0);
    bytes += static_cast<int64_t>(kWithScales * static_cast<double>(values * each));
    if (replaces_values) bytes -= values * weight.values.element_size();
  }
  return bytes;
}

}  // namespace graft::train

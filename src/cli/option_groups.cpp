#include "cli/option_groups.h"

#include <algorithm>

namespace graft::cli {
namespace {

constexpr size_t kMostUngrouped = 14;

struct Heading {
  const char* text;
  std::string_view names;  // Spaces separate them.
};

// An option that isn't listed here goes under "Other options".
constexpr Heading kHeadings[] = {
    {"The model",
     "model adapter quantization allow-different-base served-model-name generation-config from-scratch load num-layers "
     "hidden-size num-attention-heads ffn-hidden-size max-position-embeddings vocab-size layernorm-epsilon "
     "untie-embeddings-and-output-weights init-method-std"},
    {"The data",
     "data columns prompt-template completion-template ignore-columns encoding train-on max-length skip-bad-rows "
     "data-weights data-path split seq-length eod-mask-loss reset-position-ids reset-attention-mask eod-id"},
    {"The tokenizer and the chat template",
     "chat-template chat-template-kwargs system add-tokens pad-token embedding-multiple tokenizer vocab-file "
     "merge-file"},
    {"Adapters",
     "method lora-rank lora-alpha lora-dropout lora-targets layers-to-transform rank-pattern alpha-pattern rslora "
     "lora-bias train-bias modules-to-save ensure-weight-tying init-adapter lora-modules adapter-dir enable-lora "
     "enable-lora-bias max-loras max-cpu-loras max-lora-rank"},
    {"Objectives",
     "objective beta loss-type loss-weights label-smoothing simpo-gamma cpo-alpha desirable-weight undesirable-weight "
     "teacher kd-ratio reward reward-weights reward-timeout num-generations num-iterations epsilon epsilon-high "
     "scale-rewards importance-sampling-level mask-truncated-completions"},
    {"Sampling", "max-completion-length max-tokens temperature top-k top-p"},
    {"Optimisation",
     "batch-size epochs max-steps no-shuffle lr schedule warmup-steps decay-steps weight-decay hidden-dropout "
     "attention-dropout clip-grad micro-batch-size global-batch-size train-iters min-lr lr-warmup-init lr-warmup-iters "
     "lr-warmup-fraction lr-decay-iters lr-decay-style lr-wsd-decay-iters lr-wsd-decay-style weight-decay-incr-style "
     "start-weight-decay end-weight-decay adam-beta1 adam-beta2 adam-eps"},
    {"Validation", "eval-data eval-split eval-every patience eval-interval eval-iters"},
    {"Checkpoints and results", "output save-every keep resume export report-to log-interval log-num-zeros-in-grad"},
    {"Limits on requests",
     "max-model-len max-num-seqs max-num-batched-tokens max-queue max-body-size shutdown-timeout"},
    {"Speed and memory",
     "device threads kernels precision max-memory micro-batch-tokens recompute-blocks bf16 fp16 loss-scale "
     "initial-loss-scale min-loss-scale loss-scale-window hysteresis kv-cache-memory-bytes enable-prefix-caching "
     "no-enable-prefix-caching"},
    {"Several processes",
     "nproc tensor-parallel-size overlap use-distributed-optimizer fully-sharded fully-sharded-loras"},
    {"Where jobs run", "backend kubeconfig context namespace"},
};

}  // namespace

std::vector<OptionGroup> group_options(const Usage& usage, const Options& options) {
  std::vector<const Option*> left;
  for (const Option& option : options) left.push_back(&option);
  if (options.size() <= kMostUngrouped) return {{"Options", left}};

  std::vector<OptionGroup> groups;
  const auto take = [&](const char* heading, std::string_view names) {
    const auto is_other = [spaced = " " + std::string(names) + " "](const Option* option) {
      return spaced.find(" " + option->name + " ") == std::string::npos;
    };
    const auto taken = std::ranges::stable_partition(left, is_other);
    if (!taken.empty()) groups.push_back({heading, {taken.begin(), taken.end()}});
    left.erase(taken.begin(), taken.end());
  };
  take("Common options", usage.common_options);
  for (const Heading& heading : kHeadings) take(heading.text, heading.names);
  if (!left.empty()) groups.push_back({"Other options", left});
  return groups;
}

}  // namespace graft::cli

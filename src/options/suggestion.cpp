#include "options/suggestion.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace graft {
namespace {

struct PeerName {
  std::string_view theirs;
  std::string_view ours;
};

// The names that transformers, TRL, Axolotl and LLaMA-Factory have for Graft's options. If a name is listed twice, the
// first option that the command has is meant. Units may differ, so these are only suggested, and never accepted.
// clang-format off
constexpr PeerName kPeerNames[] = {
    {"model_name_or_path", "model"}, {"base_model", "model"}, {"output_dir", "output"},
    {"finetuning_type", "method"}, {"use_peft", "method"}, {"use_dora", "method"}, {"peft_use_dora", "method"},
    {"load_in_4bit", "method"}, {"load_in_4bit", "quantization"},
    {"quantization_bit", "method"}, {"quantization_bit", "quantization"},
    {"lora_r", "lora_rank"}, {"lora_target_modules", "lora_targets"}, {"lora_target_linear", "lora_targets"},
    {"target_modules", "lora_targets"}, {"lora_modules_to_save", "modules_to_save"},
    {"additional_target", "modules_to_save"}, {"use_rslora", "rslora"}, {"peft_use_rslora", "rslora"},
    {"adapter_name_or_path", "init_adapter"}, {"adapter_name_or_path", "adapter"}, {"lora_model_dir", "init_adapter"},
    {"dataset", "data"}, {"datasets", "data"}, {"dataset_name", "data"}, {"train_dataset", "data"},
    {"eval_dataset", "eval_data"}, {"test_datasets", "eval_data"}, {"val_set_size", "eval_split"},
    {"val_size", "eval_split"}, {"dataset_text_field", "columns"}, {"interleave_probs", "data_weights"},
    {"default_system", "system"}, {"default_system_message", "system"}, {"disable_shuffling", "no_shuffle"},
    {"train_on_inputs", "train_on"}, {"train_on_prompt", "train_on"}, {"assistant_only_loss", "train_on"},
    {"completion_only_loss", "train_on"}, {"sequence_len", "max_length"}, {"sequence_len", "seq_length"},
    {"cutoff_len", "max_length"}, {"max_seq_length", "max_length"}, {"max_new_tokens", "max_tokens"},
    {"per_device_train_batch_size", "batch_size"}, {"per_device_train_batch_size", "micro_batch_size"},
    {"gradient_accumulation_steps", "batch_size"}, {"gradient_accumulation_steps", "global_batch_size"},
    {"micro_batch_size", "batch_size"}, {"num_train_epochs", "epochs"}, {"num_epochs", "epochs"},
    {"max_steps", "train_iters"}, {"learning_rate", "lr"}, {"lr_scheduler", "schedule"},
    {"lr_scheduler_type", "schedule"}, {"lr_scheduler_type", "lr_decay_style"}, {"warmup_ratio", "warmup_steps"},
    {"warmup_ratio", "lr_warmup_fraction"}, {"max_grad_norm", "clip_grad"}, {"bf16", "precision"},
    {"fp16", "precision"},
    {"eval_steps", "eval_every"}, {"eval_steps", "eval_interval"}, {"save_steps", "save_every"},
    {"save_total_limit", "keep"}, {"resume_from_checkpoint", "resume"}, {"auto_resume_from_checkpoints", "resume"},
    {"early_stopping_patience", "patience"}, {"early_stopping_steps", "patience"}};
// clang-format on

bool same_option_name(std::string_view left, std::string_view right) {
  const auto normalized = [](char letter) { return letter == '-' ? '_' : letter; };
  return std::ranges::equal(left, right, {}, normalized, normalized);
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      diagonal = std::exchange(row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)}));
    }
  }
  return row.back();
}

}  // namespace

std::string suggestion(std::string_view word, const std::vector<std::string>& names, std::string_view prefix) {
  const auto distance = [&](const std::string& name) {
    return word.size() > 2 && name.find(word) != std::string::npos ? 1 : edit_distance(word, name);
  };
  const std::string nearest = std::ranges::min(names, {}, distance);
  return distance(nearest) <= std::max<size_t>(2, word.size() / 2)
             ? fmt::format("; did you mean {}{}?", prefix, nearest)
             : "";
}

std::string option_suggestion(std::string_view word, const std::vector<std::string>& names, std::string_view prefix) {
  for (const PeerName& peer : kPeerNames) {
    if (!same_option_name(peer.theirs, word)) continue;
    for (const std::string& name : names) {
      if (same_option_name(peer.ours, name)) return fmt::format("; did you mean {}{}?", prefix, name);
    }
  }
  return suggestion(word, names, prefix);
}

}  // namespace graft

#include "frontends/torchtune/config/built_in.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>

#include "frontends/torchtune/config/config.h"

namespace graft::torchtune {
namespace {

struct Model {
  std::string_view name, builder, release, output, type;
  int shards;
  int lora_rank;  // Alpha is twice this.
  int batch_size;
};

constexpr Model k1B{"llama3_2/1B", "llama3_2_1b", "Llama-3.2-1B-Instruct/", "llama3_2_1B", "LLAMA3_2", 1, 64, 4};
constexpr Model k3B{"llama3_2/3B", "llama3_2_3b", "Llama-3.2-3B-Instruct/", "llama3_2_3B", "LLAMA3_2", 2, 64, 4};
constexpr Model k8B{"llama3_1/8B", "llama3_1_8b", "Meta-Llama-3.1-8B-Instruct/", "llama3_1_8B", "LLAMA3", 4, 8, 4};
constexpr Model k70B{"llama3_3/70B", "llama3_3_70b", "Llama-3.3-70B-Instruct/", "llama3_3_70B", "LLAMA3", 30, 16, 2};
constexpr Model kQwen{
    "qwen2_5/1.5B", "qwen2_5_1_5b_instruct", "Qwen2.5-1.5B-Instruct", "qwen2_5_1_5B", "QWEN2", 1, 32, 2};

// A built-in config starts from the defaults of its model and its method, and then applies these overrides.
struct BuiltIn {
  const Model& model;
  std::string_view variant;
  std::vector<std::string_view> overrides;
  Learning learning = Learning::kSupervised;

  std::string name() const {
    return learning == Learning::kDistillation ? fmt::format("llama3_2/8B_to_1B_KD_{}", variant)
                                               : fmt::format("{}_{}", model.name, variant);
  }
  bool full() const { return variant.starts_with("full"); }
};

std::vector<BuiltIn> built_ins() {
  constexpr std::string_view kRecompute = "enable_activation_checkpointing=true";
  constexpr std::string_view kOneBatch = "gradient_accumulation_steps=1";
  constexpr std::string_view kInBackward = "~optimizer.fused optimizer_in_bwd=true gradient_accumulation_steps=1";
  constexpr std::string_view k8Bit = "optimizer=bitsandbytes.optim.PagedAdamW8bit";
  constexpr std::string_view kAlpaca = "dataset=torchtune.datasets.alpaca_dataset";
  constexpr std::string_view kAdapterOnly = "model.apply_lora_to_output=false save_adapter_weights_only=true";
  constexpr std::string_view kSharded = "custom_sharded_layers=[tok_embeddings,output]";
  constexpr std::string_view kQwenLora = "~save_adapter_weights_only ~optimizer.weight_decay";
  constexpr std::string_view kDpo =
      "dataset=torchtune.datasets.stack_exchange_paired_dataset ~dataset.packed tokenizer.max_seq_len=1024 "
      "loss=torchtune.rlhf.loss.DPOLoss optimizer.weight_decay=0.05 optimizer.lr=5e-4 max_steps_per_epoch=1000 "
      "enable_activation_checkpointing=true ~clip_grad_norm";
  constexpr std::string_view kLoraDpo = "model.apply_lora_to_output=false";
  constexpr std::string_view kFullDpo =
      "loss.beta=0.05 loss.label_smoothing=0 optimizer.lr=2e-5 ~optimizer_in_bwd lr_scheduler.num_warmup_steps=20 "
      "lr_scheduler._component_=torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup";
  constexpr std::string_view kDistill =
      "model.apply_lora_to_output=false checkpointer.model_type=LLAMA3 kd_ratio=0.5 "
      "kd_loss._component_=torchtune.modules.loss.ForwardKLWithChunkedOutputLoss "
      "teacher_model._component_=torchtune.models.llama3_1.llama3_1_8b";
  return {
      {k8B, "lora_dpo_single_device", {kDpo, kLoraDpo}, Learning::kDpo},
      {k8B, "lora_dpo", {kDpo, kLoraDpo, "loss.beta=0.1 loss.label_smoothing=0"}, Learning::kDpo},
      {k8B, "full_dpo", {kDpo, kFullDpo}, Learning::kDpo},
      {k1B,
       "lora_single_device",
       {kDistill, "output_dir=/tmp/torchtune/llama3_2_8B_to_1B/KD_lora_single_device"},
       Learning::kDistillation},
      {k1B,
       "lora_distributed",
       {kDistill,
        "output_dir=/tmp/torchtune/llama3_2_8B_to_1B/KD_lora_distributed ~clip_grad_norm log_peak_memory_stats=false"},
       Learning::kDistillation},
      {k1B, "full_single_device", {kAlpaca, kInBackward, k8Bit}},
      {k1B, "full", {kAlpaca}},
      {k1B, "lora_single_device"},
      {k1B, "qlora_single_device"},
      {k1B, "lora"},
      {k3B, "full_single_device", {kAlpaca, kInBackward, k8Bit, kRecompute}},
      {k3B, "full", {kAlpaca, kRecompute}},
      {k3B, "lora_single_device", {kRecompute}},
      {k3B, "qlora_single_device", {kRecompute}},
      {k3B, "lora"},
      {k70B,
       "full",
       {kAlpaca, kOneBatch, kRecompute, kSharded, "fsdp_cpu_offload=true optimizer.fused=false tensor_parallel_dim=1",
        "tensor_parallel_plan._component_=torchtune.models.llama3.base_llama_tp_plan"}},
      {k70B,
       "full_multinode",
       {kAlpaca, kOneBatch, kRecompute, kSharded, "fsdp_cpu_offload=false compile=true batch_size=4",
        "dataset.packed=true tokenizer.max_seq_len=1024 output_dir=/tmp/torchtune/llama3_3_70B/full"}},
      {k70B, "lora", {kAlpaca, kOneBatch, kRecompute, kAdapterOnly}},
      {k70B, "qlora", {kAlpaca, kOneBatch, kRecompute, kAdapterOnly}},
      {kQwen, "full_single_device", {kInBackward, kRecompute, "optimizer=bitsandbytes.optim.PagedAdamW batch_size=4"}},
      {kQwen, "full", {kOneBatch, kRecompute}},
      {kQwen, "lora_single_device", {kQwenLora, "optimizer.lr=2e-3"}},
      {kQwen, "lora", {kQwenLora, "optimizer.lr=2e-5"}},
  };
}

std::string checkpointer_defaults(std::string_view key, const Model& model) {
  constexpr int kMostListed = 4;
  std::string files = fmt::format(
      ".filename_format=model-{{}}-of-{{}}.safetensors {}.checkpoint_files.max_filename={:05}", key, model.shards);
  if (model.shards <= kMostListed) {
    std::vector<std::string> names;
    for (int shard = 1; shard <= model.shards; ++shard)
      names.push_back(model.shards == 1 ? "model.safetensors"
                                        : fmt::format("model-{:05}-of-{:05}.safetensors", shard, model.shards));
    files = fmt::format("=[{}]", fmt::join(names, ","));
  }
  return fmt::format(
      "{0}._component_=torchtune.training.FullModelHFCheckpointer {0}.checkpoint_dir=/tmp/{1} {0}.checkpoint_files{2} "
      "{0}.model_type={3} {0}.output_dir=${{output_dir}} {0}.recipe_checkpoint=null ",
      key, model.release, files, model.type);
}

std::string model_defaults(const BuiltIn& config) {
  const Model& model = config.model;
  const std::string_view method = config.variant.substr(0, config.variant.find('_'));
  const std::string tokenizer =
      &model == &kQwen
          ? "qwen2_5.qwen2_5_tokenizer tokenizer.path=/tmp/{0}/vocab.json tokenizer.merges_file=/tmp/{0}/merges.txt"
          : "llama3.llama3_tokenizer tokenizer.path=/tmp/{0}original/tokenizer.model";
  return fmt::format(
      "output_dir=/tmp/torchtune/{}/{} model._component_=torchtune.models.{}.{}{} "
      "tokenizer._component_=torchtune.models.{} tokenizer.max_seq_len=null {}batch_size={} ",
      model.output, config.variant, model.name.substr(0, model.name.find('/')),
      config.full() ? "" : fmt::format("{}_", method), model.builder,
      fmt::format(fmt::runtime(tokenizer), model.release), checkpointer_defaults("checkpointer", model),
      model.batch_size);
}

std::string method_defaults(const BuiltIn& config) {
  if (config.full()) return "optimizer.lr=2e-5 optimizer_in_bwd=false ";
  return fmt::format(
      "model.lora_attn_modules=[q_proj,v_proj,output_proj] model.apply_lora_to_mlp=true model.lora_rank={} "
      "model.lora_alpha={} model.lora_dropout=0.0 optimizer.lr=3e-4 optimizer.weight_decay=0.01 "
      "lr_scheduler._component_=torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup "
      "lr_scheduler.num_warmup_steps=100 save_adapter_weights_only=false ",
      config.model.lora_rank, 2 * config.model.lora_rank);
}

constexpr std::string_view kCommonDefaults =
    "dataset._component_=torchtune.datasets.alpaca_cleaned_dataset dataset.packed=false "
    "gradient_accumulation_steps=8 epochs=1 max_steps_per_epoch=null shuffle=true seed=null "
    "optimizer._component_=torch.optim.AdamW optimizer.fused=true clip_grad_norm=null "
    "loss._component_=torchtune.modules.loss.CEWithChunkedOutputLoss device=cuda dtype=bf16 compile=false "
    "enable_activation_checkpointing=false enable_activation_offloading=false resume_from_checkpoint=false "
    "metric_logger._component_=torchtune.training.metric_logging.DiskLogger metric_logger.log_dir=${output_dir}/logs "
    "log_every_n_steps=1 log_peak_memory_stats=true "
    "profiler._component_=torchtune.training.setup_torch_profiler profiler.enabled=false ";

Json overridden(Json config, std::string_view overrides) {
  std::istringstream words{std::string(overrides)};
  return with_overrides(std::move(config), std::vector<std::string>(std::istream_iterator<std::string>(words), {}));
}

}  // namespace

const RecipeKind* find_recipe(std::string_view name) {
  const auto* found = std::ranges::find(kRecipes, name, &RecipeKind::name);
  return found == std::end(kRecipes) ? nullptr : found;
}

std::vector<std::string> built_in_names(const RecipeKind& recipe) {
  std::vector<std::string> names;
  for (const BuiltIn& config : built_ins()) {
    if (config.learning == recipe.learning && config.full() == recipe.full &&
        config.variant.ends_with("single_device") != recipe.distributed)
      names.push_back(config.name());
  }
  return names;
}

std::optional<Json> built_in_config(std::string_view name) {
  for (const BuiltIn& built_in : built_ins()) {
    if (built_in.name() != name) continue;
    Json config =
        overridden(Json::object(), model_defaults(built_in).append(kCommonDefaults) + method_defaults(built_in));
    for (const std::string_view overrides : built_in.overrides) config = overridden(std::move(config), overrides);
    if (built_in.learning == Learning::kDpo) config.erase("profiler");
    if (built_in.learning == Learning::kDistillation)
      return overridden(std::move(config), checkpointer_defaults("teacher_checkpointer", k8B));
    if (built_in.learning == Learning::kDpo && built_in.full())
      return overridden(std::move(config), checkpointer_defaults("ref_checkpointer", k8B));
    return config;
  }
  return std::nullopt;
}

}  // namespace graft::torchtune

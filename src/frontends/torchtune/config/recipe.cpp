#include "frontends/torchtune/config/recipe.h"

#include "frontends/torchtune/config/losses.h"
#include "frontends/torchtune/config/section.h"
#include "frontends/torchtune/config/unused_keys.h"

namespace graft::torchtune {
namespace {

template <class... Args>
void notice(Recipe& recipe, fmt::format_string<Args...> format, Args&&... args) {
  recipe.notices.push_back(fmt::format(format, std::forward<Args>(args)...));
}

LoraSettings read_lora(Section& model, bool quantized) {
  constexpr int64_t kLargestRank = 65535;
  LoraSettings lora{.rank = model.count("lora_rank", 1, kLargestRank).value_or(8),
                    .alpha = model.number("lora_alpha", 16),
                    .dropout = model.number("lora_dropout", 0, 1),
                    .dora = model.flag("use_dora"),
                    .quantized = model.flag("quantize_base", quantized)};
  if (lora.alpha == 0) model.checked("lora_alpha", false, "above 0");
  for (const std::string& module : model.texts("lora_attn_modules")) {
    model.checked("lora_attn_modules",
                  module == "q_proj" || module == "k_proj" || module == "v_proj" || module == "output_proj",
                  "some of q_proj, k_proj, v_proj and output_proj");
    const std::string target = module == "output_proj" ? "o_proj" : module;
    if (std::ranges::count(lora.targets, target) == 0) lora.targets.push_back(target);
  }
  if (model.flag("apply_lora_to_mlp")) lora.targets.insert(lora.targets.end(), {"gate_proj", "down_proj", "up_proj"});
  if (model.flag("apply_lora_to_output")) lora.targets.emplace_back("lm_head");
  model.checked("lora_attn_modules", !lora.targets.empty(), "one module or more, since nothing else is adapted");
  return lora;
}

// Only the family and the method are taken from the builder's name. The model's shape comes from its config.json.
void read_model(Section model, Recipe& recipe) {
  const std::string component = model.text(kComponent);
  const auto builds = [&](std::string_view method) {
    return std::ranges::any_of(Section::Names{"llama3", "llama3_1", "llama3_2", "llama3_3", "qwen2_5"}, [&](auto name) {
      return component.starts_with(fmt::format("torchtune.models.{0}.{1}{0}", name, method));
    });
  };
  const bool adapts = builds("lora_") || builds("qlora_");
  if (!adapts && !builds("")) {
    throw InputError(
        "model._component_={} isn't supported, only torchtune's builders of Llama 3 to 3.3 and Qwen2.5; `graft train` "
        "takes other models",
        component);
  }
  if (adapts == recipe.kind.full) {
    throw InputError("model._component_={} is for the {} recipes, not for {}", component, adapts ? "LoRA" : "full",
                     recipe.kind.name);
  }
  recipe.family = component.starts_with("torchtune.models.qwen") ? Family::kQwen : Family::kLlama;
  if (adapts) {
    const LoraSettings& lora = recipe.lora.emplace(read_lora(model, builds("qlora_")));
    if (lora.dora) {
      notice(recipe,
             "model.use_dora: DoRA is PEFT's, which differs from torchtune's only where a layer has a bias or dropout");
    }
    constexpr int kProjections = 7;
    if (lora.quantized && recipe.family == Family::kQwen &&
        std::ssize(lora.targets) - std::ranges::count(lora.targets, "lm_head") < kProjections)
      notice(recipe,
             "model.quantize_base: every projection is quantised; for Qwen, torchtune takes only those adapted");
  }
  model.refuse_unread();
}

TokenizerSettings read_tokenizer(Section section) {
  const bool qwen = section
                        .choice(kComponent, {"torchtune.models.llama3.llama3_tokenizer",
                                             "torchtune.models.qwen2_5.qwen2_5_tokenizer"})
                        .ends_with("qwen2_5_tokenizer");
  TokenizerSettings tokenizer{.family = qwen ? Family::kQwen : Family::kLlama,
                              .path = section.text("path"),
                              .merges_file = qwen ? section.text("merges_file") : "",
                              .special_tokens_path = section.optional_text("special_tokens_path").value_or(""),
                              .max_seq_len = section.count("max_seq_len", 2)};
  section.only("prompt_template");
  section.only("truncation_type", "right");
  section.refuse_unread();
  return tokenizer;
}

std::vector<std::string> numbered_files(Section files) {
  const std::string format = files.text("filename_format");
  const std::string last = files.text("max_filename");
  const size_t first_gap = format.find("{}");
  const size_t second_gap = format.rfind("{}");
  files.checked("filename_format", first_gap != second_gap, "a name with two {}");
  files.checked("max_filename",
                !last.empty() && last.size() <= 5 && last.find_first_not_of("0123456789") == std::string::npos,
                "up to five digits");
  files.refuse_unread();
  std::vector<std::string> names;
  for (int shard = 1; shard <= std::stoi(last); ++shard) {
    names.push_back(format);
    names.back().replace(second_gap, 2, last).replace(first_gap, 2, fmt::format("{:0{}}", shard, last.size()));
  }
  return names;
}

void read_checkpointer(Section section, Recipe& recipe) {
  section.choice(kComponent, {"torchtune.training.FullModelHFCheckpointer"});
  recipe.checkpoint_dir = section.text("checkpoint_dir");
  recipe.epochs_dir = section.optional_text("output_dir").value_or(recipe.output_dir);
  if (section.has("checkpoint_files")) {
    recipe.checkpoint_files = section.at("checkpoint_files").is_object()
                                  ? numbered_files(section.section("checkpoint_files"))
                                  : section.texts("checkpoint_files");
  }
  if (section.has("model_type")) section.choice("model_type", {"LLAMA3", "LLAMA3_2", "QWEN2"});
  if (section.has("adapter_checkpoint") && !recipe.resume) {
    throw InputError(
        "checkpointer.adapter_checkpoint: a new run doesn't start from it, here or in torchtune. Make its epoch_N the "
        "checkpointer.checkpoint_dir, or use `graft train --init-adapter`");
  }
  for (const char* key : {"adapter_checkpoint", "recipe_checkpoint"}) {
    if (section.has(key))
      notice(recipe, "{} isn't read: a run resumes from the newest state in recipe_state/", section.name(key));
  }
  if (section.has("keep_last_n_checkpoints"))
    notice(recipe, "checkpointer.keep_last_n_checkpoints: the folder of every epoch is kept");
  section.only("safe_serialization", true);
  section.only("resume_from_checkpoint", false);
  section.refuse_unread();
}

DataSource read_source(Section& section, const std::string& key, const std::string& usual_source) {
  DataSource source{.key = key,
                    .source = usual_source.empty() || section.has("source") ? section.text("source") : usual_source,
                    .data_dir = section.optional_text("data_dir").value_or(""),
                    .name = section.optional_text("name").value_or(""),
                    .revision = section.optional_text("revision").value_or(""),
                    .split = section.optional_text("split").value_or("train")};
  if (section.has("data_files") && section.at("data_files").is_object()) {
    Section by_split = section.section("data_files");
    for (const std::string& split : by_split.unread()) source.data_files[split] = by_split.texts(split);
  } else if (section.has("data_files")) {
    source.data_files["train"] = section.texts("data_files");
  }
  section.accept({"cache_dir", "keep_in_memory", "num_proc", "trust_remote_code"});
  return source;
}

// An Alpaca data set's column_map may leave columns out, but an instruct data set's must name both input and output.
void read_column_map(Section& section, DatasetSettings& dataset) {
  if (!section.has("column_map")) return;
  dataset.has_column_map = true;
  Section map = section.section("column_map");
  for (auto& [standard, column] : dataset.columns) {
    if (map.has(standard) || dataset.kind == DatasetSettings::Kind::kInstruct) column = map.text(standard);
  }
  map.refuse_unread();
}

DatasetSettings read_dataset(const Json& json, const std::string& key) {
  using Kind = DatasetSettings::Kind;
  Section section(json, key);
  const std::string builder =
      section.choice(kComponent, {"torchtune.datasets.instruct_dataset", "torchtune.datasets.chat_dataset",
                                  "torchtune.datasets.alpaca_dataset", "torchtune.datasets.alpaca_cleaned_dataset"});
  DatasetSettings dataset{.packed = section.flag("packed")};
  std::string usual_source;
  if (builder.ends_with("chat_dataset")) {
    const bool openai = section.choice("conversation_style", {"sharegpt", "openai"}) == "openai";
    dataset.kind = openai ? Kind::kOpenAi : Kind::kShareGpt;
    dataset.columns = {{"messages", section.text("conversation_column")}};
  } else {
    dataset.columns = {{"input", "input"}, {"output", "output"}};
    if (!builder.ends_with("instruct_dataset")) {
      dataset.kind = Kind::kAlpaca;
      dataset.columns["instruction"] = "instruction";
      usual_source = builder.ends_with("cleaned_dataset") ? "yahma/alpaca-cleaned" : "tatsu-lab/alpaca";
    }
    read_column_map(section, dataset);
  }
  if (dataset.kind != Kind::kAlpaca) dataset.system_prompt = section.optional_text("new_system_prompt");
  dataset.train_on_input = section.flag("train_on_input", dataset.kind == Kind::kAlpaca);
  if (section.has("ignore_columns"))
    dataset.ignored = data::IgnoredColumns(fmt::to_string(fmt::join(section.texts("ignore_columns"), ",")));
  dataset.source = read_source(section, key, usual_source);
  section.only("filter_fn");
  section.refuse_unread();
  return dataset;
}

DatasetSettings read_preference_dataset(const Json& json, const std::string& key) {
  using Kind = DatasetSettings::Kind;
  Section section(json, key);
  const std::string builder =
      section.choice(kComponent, {"torchtune.datasets.preference_dataset", "torchtune.datasets.hh_rlhf_helpful_dataset",
                                  "torchtune.datasets.stack_exchange_paired_dataset"});
  const bool is_chat = !builder.ends_with("paired_dataset");
  const bool has_map = section.has("column_map");
  std::map<std::string, std::string> names = {{"chosen", "chosen"}, {"rejected", "rejected"}};
  if (!is_chat && !has_map) names = {{"prompt", "question"}, {"chosen", "response_j"}, {"rejected", "response_k"}};
  if (has_map) {
    if (!is_chat) names["prompt"] = "prompt";
    Section map = section.section("column_map");
    for (auto& [standard, column] : names) column = map.optional_text(standard).value_or(column);
    map.refuse_unread();
  }
  DatasetSettings dataset{.kind = is_chat ? Kind::kOpenAi : Kind::kInstruct,
                          .rejected_column = names["rejected"],
                          .has_column_map = has_map || !is_chat,
                          .train_on_input = section.flag("train_on_input")};
  dataset.columns[is_chat ? "messages" : "output"] = names["chosen"];
  if (is_chat) {
    dataset.system_prompt = section.optional_text("new_system_prompt");
  } else {
    dataset.columns["input"] = names["prompt"];
  }
  if (section.has("ignore_columns"))
    dataset.ignored = data::IgnoredColumns(fmt::to_string(fmt::join(section.texts("ignore_columns"), ",")));
  const bool is_helpful = builder.ends_with("helpful_dataset");
  dataset.source = read_source(section, key,
                               !is_chat     ? "lvwerra/stack-exchange-paired"
                               : is_helpful ? "RLHFlow/HH-RLHF-Helpful-standard"
                                            : "");
  if (!is_chat && dataset.source.data_dir.empty()) dataset.source.data_dir = "data/rl";
  section.only("packed", false);
  section.only("filter_fn");
  section.refuse_unread();
  return dataset;
}

std::vector<DatasetSettings> read_datasets(Section& root, const std::string& key, const Recipe& recipe) {
  const auto read_one = recipe.kind.learning == Learning::kDpo ? read_preference_dataset : read_dataset;
  const Json& given = root.at(key);
  root.checked(key, !given.empty(), "one data set or more");
  std::vector<DatasetSettings> datasets;
  for (size_t i = 0; i < (given.is_array() ? given.size() : 1); ++i) {
    datasets.push_back(given.is_array() ? read_one(given[i], fmt::format("{}.{}", key, i)) : read_one(given, key));
    if (datasets[i].packed != datasets[0].packed) throw InputError("{}: either all are packed, or none", key);
  }
  if (datasets[0].packed && !recipe.tokenizer.max_seq_len)
    throw InputError("{}.packed needs the length of a pack; set tokenizer.max_seq_len", key);
  return datasets;
}

void read_optimizer(Section section, Recipe& recipe) {
  const std::string component =
      section.choice(kComponent, {"torch.optim.AdamW", "bitsandbytes.optim.AdamW", "bitsandbytes.optim.AdamW8bit",
                                  "bitsandbytes.optim.PagedAdamW", "bitsandbytes.optim.PagedAdamW8bit",
                                  "bitsandbytes.optim.PagedAdamW32bit", "torchao.optim.AdamW8bit",
                                  "torchao.prototype.low_bit_optim.AdamW8bit"});
  if (component != "torch.optim.AdamW")
    notice(recipe, "optimizer: {} runs as AdamW, with its state in fp32", component);
  OptimizerSettings& optimizer = recipe.optimizer;
  optimizer.lr = section.number("lr", 1e-3);
  optimizer.weight_decay = section.number("weight_decay", 0.01);
  optimizer.epsilon = section.number("eps", 1e-8);
  if (section.has("betas")) {
    const Json& betas = section.at("betas");
    const auto is_beta = [](const Json& beta) { return beta.is_number() && beta >= 0 && beta < 1; };
    section.checked("betas", betas.is_array() && betas.size() == 2 && std::ranges::all_of(betas, is_beta),
                    "two numbers in [0, 1)");
    optimizer.beta1 = betas[0];
    optimizer.beta2 = betas[1];
  }
  section.only("amsgrad", false);
  section.only("maximize", false);
  section.accept({"fused", "foreach", "capturable"});
  section.refuse_unread();
}

void read_updates(Section& root, Recipe& recipe) {
  read_optimizer(root.section("optimizer"), recipe);
  if (root.flag("optimizer_in_bwd"))
    notice(recipe, "optimizer_in_bwd: runs as ordinary AdamW, after the backward pass and on the mean loss");
  if (root.has("clip_grad_norm") && root.at("clip_grad_norm") == "inf") {  // torchtune's way to only log the norm.
    recipe.optimizer.clip = std::numeric_limits<float>::max();
  } else if (root.has("clip_grad_norm")) {
    recipe.optimizer.clip = root.number("clip_grad_norm", 0);
    root.checked("clip_grad_norm", recipe.optimizer.clip > 0, "above 0, or null for no clipping");
  }
  if (root.has("lr_scheduler")) {
    Section schedule = root.section("lr_scheduler");
    schedule.choice(kComponent, {"torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup",
                                 "torchtune.training.get_cosine_schedule_with_warmup",
                                 "torchtune.modules.get_cosine_schedule_with_warmup"});
    schedule.at("num_warmup_steps");
    recipe.optimizer.warmup_steps = *schedule.count("num_warmup_steps", 0);
    recipe.optimizer.cycles = schedule.number("num_cycles", 0.5);
    schedule.refuse_unread();
  }
}

void read_steps(Section& root, Recipe& recipe) {
  for (const char* key : {"batch_size", "epochs"}) root.at(key);
  recipe.batch_size = *root.count("batch_size");
  recipe.epochs = *root.count("epochs", 1, 1'000'000);
  recipe.accumulation = root.count("gradient_accumulation_steps").value_or(1);
  recipe.max_steps_per_epoch = root.count("max_steps_per_epoch");
  recipe.shuffle = root.flag("shuffle", true);
  recipe.seed = root.count("seed", 0, std::numeric_limits<int64_t>::max()).value_or(0);
  recipe.datasets = read_datasets(root, "dataset", recipe);
  recipe.validate_every = root.count("run_val_every_n_steps");
  if (recipe.validate_every) recipe.validation = read_datasets(root, "dataset_val", recipe);
  root.only("collate_fn", "torchtune.data.padded_collate_sft");
  root.accept({"dataset_val", "batch_size_val"});
}

void read_machine(Section& root, Recipe& recipe) {
  recipe.wants_gpu = root.choice("device", {"cuda", "cuda:0", "cpu"}) != "cpu";
  recipe.fp32 = root.choice("dtype", {"bf16", "fp32"}) == "fp32";
  if (recipe.kind.full && recipe.kind.distributed)
    recipe.tensor_parallel_size = root.count("tensor_parallel_dim", 1, 65535).value_or(1);
  // With a data_parallel_shard_dim of 1, torchtune's ranks only replicate the model.
  recipe.fully_sharded = recipe.kind.distributed && root.count("data_parallel_shard_dim", -1).value_or(-1) != 1;
  root.only("context_parallel_dim", 1);
  root.only("resize_token_embeddings", false);
  root.only("enable_fp8_training", false);
  root.only("quantizer");
  // Graft plans its own memory and layout.
  root.accept({"compile", "enable_activation_checkpointing", "enable_activation_offloading", "ac_mode", "ac_option",
               "fsdp_cpu_offload", "fsdp_reshard_after_forward", "custom_sharded_layers", "tensor_parallel_plan",
               "data_parallel_shard_dim", "data_parallel_replicate_dim", "low_cpu_ram", "cudnn_deterministic_mode",
               "enable_async_checkpointing", "tensor_parallel_dim", "enable_loss_parallel", "fsdp",
               "memory_efficient_fsdp_wrap"});
}

void read_logger(Section logger, Recipe& recipe) {
  const std::string component = logger.text(kComponent);
  if (component.ends_with(".StdoutLogger")) return;
  recipe.log_dir = logger.optional_text("log_dir").value_or(recipe.output_dir / "logs");
  recipe.log_name = logger.optional_text("filename");
  if (!component.ends_with(".DiskLogger"))
    return notice(recipe, "metric_logger: {} isn't available, so the metrics go to a file", component);
  // Another logger's keys stay when an override replaces only the component, so only a near miss is an error.
  for (const std::string& key : logger.unread()) {
    if (const std::string advice = logger.near_miss(key); !advice.empty() && !is_plain_logger_key(key))
      throw InputError("{} isn't supported{}", logger.name(key), advice);
  }
}

void read_output(Section& root, Recipe& recipe) {
  recipe.output_dir = root.text("output_dir");
  root.checked("output_dir", !recipe.output_dir.empty(), "a folder");
  recipe.resume = root.flag("resume_from_checkpoint");
  read_checkpointer(root.section("checkpointer"), recipe);
  recipe.adapter_only = root.flag("save_adapter_weights_only") && !recipe.kind.full;
  recipe.save_every = root.count("save_every_n_steps");
  if (recipe.save_every)
    notice(recipe, "save_every_n_steps: saves the state for resuming; the model is saved at the end of each epoch");

  read_logger(root.section("metric_logger"), recipe);
  recipe.log_every = root.count("log_every_n_steps").value_or(1);
  if (root.has("profiler") && root.section("profiler").flag("enabled"))
    notice(recipe, "profiler: there is none, so no trace is written");
  root.accept({"log_peak_memory_stats", "log_level"});
}

}  // namespace

Recipe read_recipe(const RecipeKind& kind, const Json& config, const YamlMapping& file) {
  const Json values = resolved(config);
  Recipe recipe{.kind = kind};
  Section root(values);
  read_model(root.section("model"), recipe);
  recipe.tokenizer = read_tokenizer(root.section("tokenizer"));
  read_steps(root, recipe);
  read_updates(root, recipe);
  read_losses(root, recipe);
  read_machine(root, recipe);
  read_output(root, recipe);
  refuse_unused_keys(root, config, file);
  const Json& logger = values["metric_logger"];
  recipe.given = without_secrets(config, logger, root.unread());
  recipe.used = without_secrets(values, logger, {});
  for (const std::string& key : root.unread()) recipe.used.erase(key);
  return recipe;
}

}  // namespace graft::torchtune

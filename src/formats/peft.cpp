#include "formats/peft.h"

#include "base/settings.h"

namespace graft::formats {
namespace {

constexpr const char* kConfigFile = "adapter_config.json";
constexpr const char* kWeightsFile = "adapter_model.safetensors";

// Read below; or without effect on a trained adapter; or, like the choice of layers, evident from its tensors.
constexpr std::string_view kUnderstood[] = {"peft_type",
                                            "r",
                                            "lora_alpha",
                                            "lora_dropout",
                                            "use_rslora",
                                            "use_dora",
                                            "target_modules",
                                            "bias",
                                            "init_lora_weights",
                                            "base_model_name_or_path",
                                            "revision",
                                            "task_type",
                                            "fan_in_fan_out",
                                            "inference_mode",
                                            "auto_mapping",
                                            "peft_version",
                                            "megatron_core",
                                            "qalora_group_size",
                                            "eva_config",
                                            "runtime_config",
                                            "ensure_weight_tying",
                                            "exclude_modules",
                                            "layers_to_transform",
                                            "layers_pattern"};

bool is_off(const Json& value) { return value.is_null() || value == false || (value.is_structured() && value.empty()); }

// PEFT keeps gaining variants, so a setting that is on and isn't known here is taken to change the result.
void refuse_unsupported(const Settings& settings) {
  if (settings.get<std::string>("peft_type") != "LORA") settings.refuse("peft_type", "only LORA is");
  if (settings.get<std::string>("task_type", "CAUSAL_LM") != "CAUSAL_LM") settings.refuse("task_type");
  if (settings.get<std::string>("bias", "none") != "none") settings.refuse("bias");
  const Json start = settings.json().value("init_lora_weights", Json(true));
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal" && start != "mica") {
    settings.refuse("init_lora_weights", "it alters the base weights, so convert the adapter to plain LoRA with PEFT");
  }
  for (const auto& [key, value] : settings.json().items()) {
    if (!is_off(value) && std::ranges::find(kUnderstood, key) == std::end(kUnderstood)) settings.refuse(key);
  }
}

}  // namespace

PeftNames::PeftNames(const std::string& module)
    : a("base_model.model." + module + ".lora_A.weight"),
      b("base_model.model." + module + ".lora_B.weight"),
      magnitude("base_model.model." + module + ".lora_magnitude_vector") {}

bool holds_adapter(const fs::path& folder) { return fs::exists(folder / kConfigFile); }

PeftAdapter read_peft_adapter(const fs::path& folder) {
  const Settings settings = Settings::read(folder / kConfigFile);
  refuse_unsupported(settings);
  return {.config = {.rank = settings.size("r", 8),
                     .alpha = settings.get("lora_alpha", 8.0),
                     .dropout = settings.probability("lora_dropout", 0),
                     .rslora = settings.get("use_rslora", false),
                     .dora = settings.get("use_dora", false),
                     .targets = {}},  // The tensors say which modules are adapted.
          .base_model = settings.get<std::string>("base_model_name_or_path", ""),
          .base_revision = settings.get<std::string>("revision", ""),
          .tensors = read_safetensors(folder / kWeightsFile),
          .place = (folder / kWeightsFile).string()};
}

void write_peft_adapter(const fs::path& folder, const PeftAdapter& adapter) {
  const LoraConfig& config = adapter.config;
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  const bool whole_alpha = config.alpha == std::floor(config.alpha);
  write_safetensors(folder / kWeightsFile, adapter.tensors);
  write_json(folder / kConfigFile,
             {{"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"base_model_name_or_path", or_null(adapter.base_model)},
              {"revision", or_null(adapter.base_revision)},
              {"r", config.rank},
              {"lora_alpha", whole_alpha ? Json(static_cast<int64_t>(config.alpha)) : Json(config.alpha)},
              {"lora_dropout", std::stod(fmt::format("{}", config.dropout))},  // 0.1, not 0.100000001
              {"target_modules", config.targets},
              {"use_rslora", config.rslora},
              {"use_dora", config.dora},
              {"bias", "none"},
              {"fan_in_fan_out", adapter.base_is_transposed},
              {"inference_mode", true}});
}

}  // namespace graft::formats

#include "formats/lora_config.h"

#include <charconv>
#include <cmath>

namespace graft::formats {
namespace {

// Each of these settings is read below, has no effect on a trained adapter, or is evident from its tensors.
// clang-format off
constexpr std::string_view kUnderstood[] = {
    "peft_type", "task_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "lora_dropout", "use_rslora",
    "use_dora", "lora_bias", "bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying",
    "init_lora_weights", "base_model_name_or_path", "revision", "fan_in_fan_out", "inference_mode", "auto_mapping",
    "peft_version", "megatron_core", "qalora_group_size", "eva_config", "runtime_config", "target_modules",
    "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern",
    // PEFT uses these only when init_lora_weights names their method. They stay behind after a conversion to plain LoRA.
    "corda_config", "lora_ga_config", "loftq_config"};

// These are the other settings of PEFT's version kKnownPeft. Each changes what the adapter computes.
constexpr std::string_view kUnsupported[] = {
    "alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "megatron_config",
    "monteclora_config", "use_bdlora", "use_qalora", "velora_config"};
// clang-format on

constexpr std::pair kKnownPeft = {0, 21};

bool is_off(const Json& value) { return value.is_null() || value == false || (value.is_structured() && value.empty()); }

bool is_from_newer_peft(const Settings& settings) {
  const auto text = settings.get<std::string>("peft_version", "");
  const char* const end = text.data() + text.size();
  std::pair version = {0, 0};
  const char* dot = std::from_chars(text.data(), end, version.first).ptr;
  if (dot != end) std::from_chars(dot + 1, end, version.second);
  return version > kKnownPeft;
}

// PEFT ignores a key that it doesn't know, so one that another tool added had no effect on the training. But in a file
// from a newer PEFT, an unknown key may switch on a new LoRA variant. It is then refused, unless its prefix shows that
// another tool added it.
void check_other_key(const Settings& settings, const std::string& key) {
  if (std::ranges::find(kUnsupported, key) != std::end(kUnsupported)) settings.refuse(key);
  if (is_from_newer_peft(settings) && !key.starts_with("unsloth_")) {
    settings.refuse(key,
                    fmt::format("it is unknown to PEFT {}.{}, and a newer one wrote this file. Remove the key if it "
                                "doesn't change what the adapter computes",
                                kKnownPeft.first, kKnownPeft.second));
  }
}

void refuse_unsupported(const Settings& settings) {
  if (settings.get<std::string>("peft_type") != "LORA") settings.refuse("peft_type", "only LORA is");
  if (settings.get<std::string>("task_type", "CAUSAL_LM") != "CAUSAL_LM") settings.refuse("task_type");
  const Json start = settings.json().value("init_lora_weights", Json(true));
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal" && start != "mica") {
    settings.refuse("init_lora_weights", "it alters the base weights, so convert the adapter to plain LoRA with PEFT");
  }
  for (const auto& [key, value] : settings.json().items()) {
    if (!is_off(value) && std::ranges::find(kUnderstood, key) == std::end(kUnderstood)) check_other_key(settings, key);
  }
}

std::vector<ModuleValue> read_pattern(const Settings& settings, const std::string& key, bool is_rank) {
  std::vector<ModuleValue> entries;
  if (!settings.has(key)) return entries;
  const Settings pattern = settings.nested(key);
  for (const auto& [expression, value] : pattern.json().items()) {
    entries.emplace_back(expression,
                         is_rank ? static_cast<double>(pattern.size(expression)) : pattern.get<double>(expression),
                         pattern.place());
  }
  return entries;
}

template <class T>
std::vector<T> read_list(const Settings& settings, const std::string& key) {
  if (!settings.has(key)) return {};
  const Json& list = settings.json()[key];
  const auto fits = [](const Json& each) {
    return std::is_integral_v<T> ? each.is_number_unsigned() : each.is_string();
  };
  settings.require(list.is_array() && std::ranges::all_of(list, fits), key,
                   std::is_integral_v<T> ? "a list of token ids" : "a list of names");
  return list.get<std::vector<T>>();
}

std::map<std::string, std::vector<int64_t>> read_token_ids(const Settings& settings) {
  const std::string key = "trainable_token_indices";
  if (!settings.has(key)) return {};
  if (!settings.json()[key].is_object()) return {{"", read_list<int64_t>(settings, key)}};
  const Settings by_module = settings.nested(key);
  std::map<std::string, std::vector<int64_t>> ids;
  for (const auto& [module, list] : by_module.json().items()) ids[module] = read_list<int64_t>(by_module, module);
  return ids;
}

double value_for(const std::vector<ModuleValue>& entries, const std::string& module, double otherwise) {
  const auto found =
      std::ranges::find_if(entries, [&](const ModuleValue& each) { return each.pattern.matches(module); });
  return found == entries.end() ? otherwise : found->value;
}

Json number(double value) {
  return value == std::floor(value) && std::abs(value) <= 0x1p53 ? Json(static_cast<int64_t>(value)) : Json(value);
}

Json to_json(const std::vector<ModuleValue>& entries) {
  Json pattern = Json::object();
  for (const ModuleValue& entry : entries) pattern.emplace(entry.key, number(entry.value));
  return pattern;
}

}  // namespace

ModuleValue::ModuleValue(std::string expression, double number, const std::string& place)
    : key(std::move(expression)), value(number), pattern("(.*\\.)?(" + key + ")", place) {}

int64_t LoraConfig::rank_of(const std::string& module) const {
  return static_cast<int64_t>(value_for(rank_pattern, module, static_cast<double>(rank)));
}

double LoraConfig::scale_of(const std::string& module) const {
  const auto size = static_cast<double>(rank_of(module));
  return value_for(alpha_pattern, module, alpha) / (rslora ? std::sqrt(size) : size);
}

// As in PEFT, an ending needn't start at a dot: "norm" names input_layernorm too.
bool LoraConfig::saves(const std::string& module) const {
  return std::ranges::any_of(modules_to_save, [path = module + "."](const std::string& ending) {
    return path.find(ending + ".") != std::string::npos;
  });
}

std::vector<int64_t> LoraConfig::token_ids_of(const std::string& module, bool is_input_embedding) const {
  for (const auto& [ending, ids] : token_ids) {
    if (ending.empty() ? is_input_embedding : module.ends_with(ending)) return ids;
  }
  return {};
}

LoraConfig read_lora_config(const Settings& settings) {
  refuse_unsupported(settings);
  const auto bias = settings.get<std::string>("bias", "none");
  settings.require(bias == "none" || bias == "all" || bias == "lora_only", "bias", "none, all or lora_only");
  return {.rank = settings.size("r", 8),
          .alpha = settings.get("lora_alpha", 8.0),
          .rank_pattern = read_pattern(settings, "rank_pattern", true),
          .alpha_pattern = read_pattern(settings, "alpha_pattern", false),
          .dropout = settings.probability("lora_dropout", 0),
          .rslora = settings.get("use_rslora", false),
          .dora = settings.get("use_dora", false),
          .lora_bias = settings.get("lora_bias", false),
          .bias = bias,
          .targets = {},
          .modules_to_save = read_list<std::string>(settings, "modules_to_save"),
          .token_ids = read_token_ids(settings),
          .ensure_weight_tying = settings.get("ensure_weight_tying", false)};
}

Json to_json(const LoraConfig& config) {
  // PEFT takes a string for a regular expression, and a list for names.
  const bool is_one_pattern = config.targets.size() == 1 && is_regular_expression(config.targets[0]);
  Json json = {{"peft_type", "LORA"},
               {"task_type", "CAUSAL_LM"},
               {"r", config.rank},
               {"lora_alpha", number(config.alpha)},
               {"lora_dropout", std::stod(fmt::format("{}", config.dropout))},  // 0.1, not 0.100000001
               {"target_modules", is_one_pattern ? Json(config.targets[0]) : Json(config.targets)},
               {"use_rslora", config.rslora},
               {"use_dora", config.dora},
               {"bias", config.bias}};
  const auto add = [&](const char* key, const Json& value) {
    if (!is_off(value)) json[key] = value;
  };
  add("rank_pattern", to_json(config.rank_pattern));
  add("alpha_pattern", to_json(config.alpha_pattern));
  add("lora_bias", config.lora_bias);
  add("target_parameters", config.target_parameters);
  add("modules_to_save", config.modules_to_save);
  add("trainable_token_indices",
      config.token_ids.contains("") ? Json(config.token_ids.at("")) : Json(config.token_ids));
  add("ensure_weight_tying", config.ensure_weight_tying);
  return json;
}

}  // namespace graft::formats

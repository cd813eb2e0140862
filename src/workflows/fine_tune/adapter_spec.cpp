#include "workflows/fine_tune/adapter_spec.h"

#include <charconv>
#include <sstream>

namespace graft::workflows {
namespace {

using Words = std::vector<std::string>;

// Splits each word at its commas, unless it is a regular expression.
Words split_at_commas(const Words& words) {
  Words parts;
  for (const std::string& word : words) {
    if (formats::is_regular_expression(word)) {
      parts.push_back(word);
      continue;
    }
    std::istringstream stream(word);
    for (std::string part; std::getline(stream >> std::ws, part, ',');) parts.push_back(part);
  }
  return parts;
}

template <class Number>
std::optional<Number> as_number(std::string_view word) {
  Number number{};
  const auto [end, status] = std::from_chars(word.begin(), word.end(), number);
  return status == std::errc() && end == word.end() ? std::optional(number) : std::nullopt;
}

template <class Number>
std::vector<formats::ModuleValue> read_pattern(const Words& words, const char* flag) {
  std::vector<formats::ModuleValue> entries;
  for (const std::string& entry : split_at_commas(words)) {
    const size_t equals = entry.rfind('=');
    const auto value = static_cast<double>(as_number<Number>(entry.substr(equals + 1)).value_or(0));
    if (equals == std::string::npos || !(value > 0 && value < 1 << 16))
      throw InputError("{}: '{}' is not a module and a positive number, such as q_proj=8", flag, entry);
    entries.emplace_back(entry.substr(0, equals), value, flag);
  }
  return entries;
}

}  // namespace

void AdapterSpec::declare(Options& options) {
  // clang-format off
  options.insert(options.end(), {
      {.name = "lora-rank", .target = &rank, .help = "The adapter's rank (default: 16)", .placeholder = "N",
       .least = 1, .below = 1 << 16},
      {.name = "lora-alpha", .target = &alpha, .help = "The adapter is scaled by alpha / rank (default: 32)",
       .placeholder = "X", .least = 1e-6},
      {.name = "lora-dropout", .target = &dropout, .help = "On the adapter's input (default: 0)", .placeholder = "P",
       .below = 0.999},
      {.name = "lora-targets", .target = &targets,
       .help = "The modules to adapt, such as q_proj,v_proj, or a regular expression (default: all-linear)",
       .placeholder = "NAME"},
      {.name = "layers-to-transform", .target = &layers, .help = "The layers to adapt, such as 0,1 (default: all)",
       .placeholder = "N"},
      {.name = "rank-pattern", .target = &rank_pattern, .help = "Other ranks for some modules, such as q_proj=8",
       .placeholder = "MODULE=N"},
      {.name = "alpha-pattern", .target = &alpha_pattern, .help = "Other alphas for some modules",
       .placeholder = "MODULE=X"},
      {.name = "rslora", .target = &rslora, .help = "Scale by alpha / sqrt(rank)"},
      {.name = "lora-bias", .target = &lora_bias, .help = "Give each adapter a bias of its own"},
      {.name = "train-bias", .target = &train_bias, .help = "Which of the model's own biases train (default: none)",
       .choices = {"none", "all", "lora_only"}},
      {.name = "modules-to-save", .target = &modules_to_save, .help = "Modules that train whole, such as lm_head",
       .placeholder = "NAME"},
      {.name = "ensure-weight-tying", .target = &ensure_weight_tying,
       .help = "Keep a tied embedding and head tied when --modules-to-save names one"},
      {.name = "init-adapter", .target = &init_adapter, .help = "Start from this PEFT adapter, with a fresh optimiser",
       .placeholder = "ADAPTER", .affects_result = false}});
  // clang-format on
}

formats::LoraConfig AdapterSpec::resolve(bool dora, const formats::LoraConfig* start) {
  formats::LoraConfig config = start != nullptr ? *start : formats::LoraConfig();
  const auto settle = [&](const char* flag, const auto& given, auto& value) {
    if (given && start != nullptr && *given != value) {
      throw InputError("--init-adapter {} has {} {}, not {}; the adapter decides, so change or leave out that option",
                       init_adapter, flag, value, *given);
    }
    return value = given.value_or(value);
  };
  settle("DoRA (--method)", std::optional(dora), config.dora);
  rank = settle("--lora-rank", rank, config.rank);
  alpha = settle("--lora-alpha", alpha, config.alpha);
  rslora = settle("--rslora", rslora, config.rslora);
  lora_bias = settle("--lora-bias", lora_bias, config.lora_bias);
  train_bias = settle("--train-bias", train_bias, config.bias);
  ensure_weight_tying = settle("--ensure-weight-tying", ensure_weight_tying, config.ensure_weight_tying);
  dropout = dropout.value_or(0);
  config.dropout = static_cast<float>(*dropout);

  if (start != nullptr) {
    for (const auto& [flag, words] : {std::pair{"--lora-targets", &targets},
                                      {"--layers-to-transform", &layers},
                                      {"--rank-pattern", &rank_pattern},
                                      {"--alpha-pattern", &alpha_pattern},
                                      {"--modules-to-save", &modules_to_save}}) {
      if (!words->empty()) throw InputError("--init-adapter decides what is adapted; leave out {}", flag);
    }
    return config;
  }
  if (!targets.empty()) config.targets = split_at_commas(targets);
  if (config.targets.empty()) throw InputError("--lora-targets names no module");
  targets = config.targets;
  config.rank_pattern = read_pattern<int64_t>(rank_pattern, "--rank-pattern");
  config.alpha_pattern = read_pattern<double>(alpha_pattern, "--alpha-pattern");
  config.modules_to_save = split_at_commas(modules_to_save);
  std::erase(config.modules_to_save, "");
  return config;
}

std::vector<int64_t> AdapterSpec::blocks() const {
  std::vector<int64_t> indices;
  for (const std::string& word : split_at_commas(layers)) {
    const auto index = as_number<int64_t>(word);
    if (!index) throw InputError("--layers-to-transform: '{}' is not a layer's number", word);
    indices.push_back(*index);
  }
  return indices;
}

}  // namespace graft::workflows

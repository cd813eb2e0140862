#include "workflows/fine_tune/adapter_spec.h"

#include <charconv>
#include <sstream>

#include "base/spelling.h"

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
std::vector<formats::ModuleValue> read_pattern(const Words& words, const std::string& option) {
  std::vector<formats::ModuleValue> entries;
  for (const std::string& entry : split_at_commas(words)) {
    const size_t equals = entry.rfind('=');
    const auto value = static_cast<double>(as_number<Number>(entry.substr(equals + 1)).value_or(0));
    if (equals == std::string::npos || !(value > 0 && value < 1 << 16))
      throw InputError("{}: '{}' is not a module and a positive number, such as q_proj=8", option, entry);
    entries.emplace_back(entry.substr(0, equals), value, option);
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
      {.name = "lora-dropout", .target = &dropout, .help = "Dropout on the adapter's input (default: 0)",
       .placeholder = "P", .below = 0.999},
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
       .help = fmt::format("Keep a tied embedding and head tied when {} names one", spell("modules-to-save"))},
      {.name = "init-adapter", .target = &init_adapter, .help = "Start from this PEFT adapter, with a fresh optimiser",
       .placeholder = "ADAPTER", .affects_result = false}});
  // clang-format on
}

formats::LoraConfig AdapterSpec::resolve(bool dora, const formats::LoraConfig* start) {
  formats::LoraConfig config = start != nullptr ? *start : formats::LoraConfig();
  // Returns the value to use, which is the given one or else the config's. A starting adapter's can't be changed.
  const auto reconcile = [&](const std::string& option, const auto& given, auto& value) {
    if (given && start != nullptr && *given != value) {
      throw InputError("{} has {} {}, not {}; the adapter decides, so change or leave out that option",
                       spell("init-adapter", init_adapter), option, value, *given);
    }
    return value = given.value_or(value);
  };
  reconcile(fmt::format("DoRA ({})", spell("method")), std::optional(dora), config.dora);
  rank = reconcile(spell("lora-rank"), rank, config.rank);
  alpha = reconcile(spell("lora-alpha"), alpha, config.alpha);
  rslora = reconcile(spell("rslora"), rslora, config.rslora);
  lora_bias = reconcile(spell("lora-bias"), lora_bias, config.lora_bias);
  train_bias = reconcile(spell("train-bias"), train_bias, config.bias);
  ensure_weight_tying = reconcile(spell("ensure-weight-tying"), ensure_weight_tying, config.ensure_weight_tying);
  dropout = dropout.value_or(0);
  config.dropout = static_cast<float>(*dropout);

  if (start != nullptr) {
    for (const auto& [option, words] : {std::pair{spell("lora-targets"), &targets},
                                        {spell("layers-to-transform"), &layers},
                                        {spell("rank-pattern"), &rank_pattern},
                                        {spell("alpha-pattern"), &alpha_pattern},
                                        {spell("modules-to-save"), &modules_to_save}}) {
      if (!words->empty()) throw InputError("{} decides what is adapted; leave out {}", spell("init-adapter"), option);
    }
    return config;
  }
  if (!targets.empty()) config.targets = split_at_commas(targets);
  if (config.targets.empty()) throw InputError("{} names no module", spell("lora-targets"));
  targets = config.targets;
  config.rank_pattern = read_pattern<int64_t>(rank_pattern, spell("rank-pattern"));
  config.alpha_pattern = read_pattern<double>(alpha_pattern, spell("alpha-pattern"));
  config.modules_to_save = split_at_commas(modules_to_save);
  std::erase(config.modules_to_save, "");
  return config;
}

std::vector<int64_t> AdapterSpec::blocks() const {
  std::vector<int64_t> indices;
  for (const std::string& word : split_at_commas(layers)) {
    const auto index = as_number<int64_t>(word);
    if (!index) throw InputError("{}: '{}' is not a layer's number", spell("layers-to-transform"), word);
    indices.push_back(*index);
  }
  return indices;
}

}  // namespace graft::workflows

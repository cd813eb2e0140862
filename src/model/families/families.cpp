#include "model/families/families.h"

#include <fmt/ranges.h>

#include <ranges>

#include "base/spelling.h"
#include "model/families/common.h"

namespace graft::model {
namespace {

struct Family {
  std::string_view model_type;
  Config (*read)(const Settings&);
};

constexpr auto kFamilies = std::to_array<Family>({
    {"gemma2", families::gemma2},
    {"gemma3", families::gemma3},
    {"gemma3_text", families::gemma3_text},
    {"gemma4", families::gemma4},
    {"gemma4_text", families::gemma4_text},
    {"gemma4_unified", families::gemma4_unified},
    {"gemma4_unified_text", families::gemma4_unified_text},
    {"gpt2", families::gpt2},
    {"gpt_bigcode", families::gpt_bigcode},
    {"granite", families::granite},
    {"lfm2", families::lfm2},
    {"llama", families::llama},
    {"ministral3", families::ministral3},
    {"mistral", families::mistral},
    {"mistral3", families::mistral3},
    {"mixtral", families::mixtral},
    {"phi3", families::phi3},
    {"qwen2", families::qwen2},
    {"qwen2_5_vl", families::qwen2_vl},
    {"qwen2_vl", families::qwen2_vl},
    {"qwen3", families::qwen3},
    {"qwen3_5", families::qwen3_5},
    {"qwen3_5_moe", families::qwen3_5_moe},
    {"qwen3_5_moe_text", families::qwen3_5_moe_text},
    {"qwen3_5_text", families::qwen3_5_text},
    {"qwen3_moe", families::qwen3_moe},
    {"qwen3_vl", families::qwen3_vl},
    {"smollm3", families::smollm3},
});

void check_quantization(const Settings& settings) {
  const std::string advice =
      "only bitsandbytes' NF4 and FP4 are. Take the unquantised model, with " + spell("method", "qlora");
  if (settings.get<std::string>("quant_method", "bitsandbytes") != "bitsandbytes")
    settings.refuse("quant_method", advice);
  if (settings.get("load_in_8bit", false)) settings.refuse("load_in_8bit", advice);
  const auto type = settings.get<std::string>("bnb_4bit_quant_type", "fp4");
  if (type != "nf4" && type != "fp4") settings.refuse("bnb_4bit_quant_type", advice);
}

}  // namespace

Config read_config(const Settings& settings) {
  const auto model_type = settings.get<std::string>("model_type");
  const auto* family = std::ranges::find(kFamilies, model_type, &Family::model_type);
  if (family == kFamilies.end()) {
    const auto names = kFamilies | std::views::transform(&Family::model_type);
    settings.refuse("model_type", fmt::format("the architectures that are: {}", fmt::join(names, ", ")));
  }
  Config config = family->read(settings);
  config.json = settings.json();
  config.place = settings.place();
  config.family = model_type;
  config.prequantized = settings.has("quantization_config");
  if (config.prequantized) check_quantization(settings.nested("quantization_config"));
  return config;
}

}  // namespace graft::model

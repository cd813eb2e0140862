#include "model/families/families.h"

#include <fmt/ranges.h>

#include <ranges>

#include "model/families/common.h"
#include "model/families/quantized.h"

namespace graft::model {
namespace {

struct Family {
  std::string_view model_type;
  Config (*read)(const Settings&);
};

constexpr auto kFamilies = std::to_array<Family>({
    {"deepseek_v2", families::deepseek_v2},
    {"deepseek_v3", families::deepseek_v3},
    {"falcon_h1", families::falcon_h1},
    {"gemma2", families::gemma2},
    {"gemma3", families::gemma3},
    {"gemma3_text", families::gemma3_text},
    {"gemma4", families::gemma4},
    {"gemma4_text", families::gemma4_text},
    {"gemma4_unified", families::gemma4_unified},
    {"gemma4_unified_text", families::gemma4_unified_text},
    {"glm4", families::glm4},
    {"glm4_moe", families::glm4_moe},
    {"glm4_moe_lite", families::glm4_moe_lite},
    {"gpt2", families::gpt2},
    {"gpt_bigcode", families::gpt_bigcode},
    {"gpt_oss", families::gpt_oss},
    {"granite", families::granite},
    {"granitemoehybrid", families::granitemoehybrid},
    {"lfm2", families::lfm2},
    {"lfm2_moe", families::lfm2_moe},
    {"lfm2_vl", families::lfm2_vl},
    {"llama", families::llama},
    {"ministral3", families::ministral3},
    {"mistral", families::mistral},
    {"mistral3", families::mistral3},
    {"mistral4", families::mistral4},
    {"mixtral", families::mixtral},
    {"muse_glimmer", families::muse_glimmer},
    {"nemotron_h", families::nemotron_h},
    {"olmo3", families::olmo3},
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
  if (settings.has("quantization_config"))
    config.quantization = families::read_quantization(settings.nested("quantization_config"));
  return config;
}

}  // namespace graft::model

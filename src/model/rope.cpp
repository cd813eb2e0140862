#include "model/rope.h"

#include <cmath>

namespace graft::model {
namespace {

double positive(const Settings& settings, const std::string& key, double otherwise) {
  const double value = settings.get(key, otherwise);
  settings.require(value > 0, key, "a positive number");
  return value;
}

std::vector<float> frequency_factors(const Settings& parameters, const std::string& key, int64_t count) {
  const Json list = parameters.json().value(key, Json());
  parameters.require(list.is_array() && std::ssize(list) == count &&
                         std::ranges::all_of(list, [](const Json& each) { return each.is_number() && each > 0; }),
                     key, fmt::format("a list of {} positive numbers", count));
  return list.get<std::vector<float>>();
}

double yarn_amplitude(const Settings& parameters, double factor) {
  const double rotated = parameters.get("mscale", 0.0);
  const double all = parameters.get("mscale_all_dim", 0.0);
  return rotated != 0 && all != 0 ? yarn_gain(factor, rotated) / yarn_gain(factor, all) : yarn_gain(factor, 1);
}

}  // namespace

double yarn_gain(double factor, double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; }

Settings rope_parameters(const Settings& config, double usual_base) {
  const char* key =
      config.has("rope_scaling") && !config.json()["rope_scaling"].empty() ? "rope_scaling" : "rope_parameters";
  const Settings given = config.has(key) ? config.nested(key) : Settings(Json::object(), config.place());
  Json merged = given.json();
  if (!given.has("rope_type")) merged["rope_type"] = given.get<std::string>("type", "default");
  if (merged["rope_type"] == "mrope") merged["rope_type"] = "default";  // On text, Qwen's three axes coincide.
  if (!given.has("rope_theta")) merged["rope_theta"] = positive(config, "rope_theta", usual_base);
  if (!given.has("partial_rotary_factor")) merged["partial_rotary_factor"] = config.get("partial_rotary_factor", 1.0);
  if (const char* original = "original_max_position_embeddings"; config.has(original))
    merged[original] = config.size(original);
  return {merged, given.place()};
}

Rope read_rope(const Settings& parameters, int64_t head_size, int64_t max_positions) {
  const double fraction = parameters.get("partial_rotary_factor", 1.0);
  parameters.require(fraction > 0 && fraction <= 1, "partial_rotary_factor", "above 0 and at most 1");
  const auto type = parameters.get<std::string>("rope_type");
  const auto rotated = static_cast<int64_t>(static_cast<double>(head_size) * fraction);
  Rope rope{.base = positive(parameters, "rope_theta", 0),
            .size = type == "proportional" ? head_size : rotated,
            .original_positions = parameters.size("original_max_position_embeddings", max_positions)};
  if (rope.size == 0 || rope.size % 2 != 0) {
    throw InputError("{}: head_dim and partial_rotary_factor would turn {} of a head's {} values; RoPE turns pairs",
                     parameters.place(), rope.size, head_size);
  }
  const auto original = static_cast<double>(rope.original_positions);
  const double stretch = positive(parameters, "factor", static_cast<double>(max_positions) / original);
  if (type == "linear") {
    rope.scaling = Rope::Linear{positive(parameters, "factor", 0)};
  } else if (type == "llama3") {
    rope.scaling = Rope::Llama3{positive(parameters, "factor", 0), positive(parameters, "low_freq_factor", 0),
                                positive(parameters, "high_freq_factor", 0)};
  } else if (type == "yarn") {
    rope.scaling = Rope::Yarn{stretch, positive(parameters, "beta_fast", 32), positive(parameters, "beta_slow", 1),
                              parameters.get("truncate", true)};
    rope.amplitude = parameters.get("attention_factor", yarn_amplitude(parameters, stretch));
  } else if (type == "longrope") {
    rope.scaling = Rope::LongRope{frequency_factors(parameters, "short_factor", rope.size / 2),
                                  frequency_factors(parameters, "long_factor", rope.size / 2)};
    rope.amplitude =
        parameters.get("attention_factor", stretch <= 1 ? 1 : std::sqrt(1 + std::log(stretch) / std::log(original)));
  } else if (type == "proportional") {
    rope.scaling = Rope::Proportional{rotated / 2, positive(parameters, "factor", 1)};
  } else if (type != "default") {
    parameters.refuse("rope_type", "default, linear, llama3, yarn, longrope and proportional are");
  }
  return rope;
}

}  // namespace graft::model

#include "import/gguf_rope.h"

#include <cmath>

#include "model/rope_table.h"

namespace graft::importing {
namespace {

// Returns a tensor that divides RoPE's frequencies, or nothing if the file has none of this name.
std::vector<float> divisors_in(const GgufFile& file, const std::string& name, int64_t rotated) {
  const auto found = file.tensors.find(name);
  if (found == file.tensors.end()) return {};
  const std::vector<int64_t> shape = {rotated / 2};
  const Tensor values = found->second.shape == shape ? found->second.rows.expanded().contiguous() : Tensor();
  if (!values.defined() || !values.gt(0).logical_and(values.isfinite()).all().item<bool>())
    throw InputError("{}: tensor {} must have {} positive numbers", file.name, name, rotated / 2);
  return {values.const_data_ptr<float>(), values.const_data_ptr<float>() + values.numel()};
}

// Returns a partial_rotary_factor that gives `part` of a head's values even though the product is rounded down.
double fraction(int64_t part, int64_t size) {
  const double exact = static_cast<double>(part) / static_cast<double>(size);
  return static_cast<int64_t>(exact * static_cast<double>(size)) == part ? exact : std::nextafter(exact, 2.0);
}

// The file has only the result of Llama 3's rule. Every Llama 3 has the same settings, apart from the factor. Any other
// table is the same as longrope with one set of factors.
Json scaling_with(const std::vector<float>& divisors, double base) {
  const model::Rope plain{.base = base, .size = 2 * std::ssize(divisors), .original_positions = 8192};
  const model::Rope::Llama3 rule{std::ranges::max(divisors), 1, 4};
  model::Rope scaled = plain;
  scaled.scaling = rule;
  if ((model::rope_frequencies(plain) / model::rope_frequencies(scaled)).allclose(at::tensor(divisors))) {
    return {{"rope_type", "llama3"},
            {"factor", rule.factor},
            {"low_freq_factor", rule.low_frequency_factor},
            {"high_freq_factor", rule.high_frequency_factor},
            {"original_max_position_embeddings", plain.original_positions}};
  }
  return {{"rope_type", "longrope"}, {"short_factor", divisors}, {"long_factor", divisors}};
}

Json yarn_of(const Settings& keys, const std::string& architecture, double factor, double amplitude) {
  Json yarn = {{"rope_type", "yarn"}, {"factor", factor}};
  const double multiplier = keys.get("rope.scaling.yarn_log_multiplier", 0.0);
  double gain = model::yarn_gain(factor, 1);
  if (architecture == "mistral3") {
    if (multiplier != 0) gain /= model::yarn_gain(factor, multiplier);
    yarn["beta_fast"] = keys.get("rope.scaling.yarn_beta_fast", 32.0);
    yarn["beta_slow"] = keys.get("rope.scaling.yarn_beta_slow", 1.0);
  } else if (keys.has("attention.kv_lora_rank")) {
    keys.require(multiplier > 0, "rope.scaling.yarn_log_multiplier", "positive, in a latent attention with YaRN");
    yarn["mscale"] = yarn["mscale_all_dim"] = multiplier / 0.1;
    gain = 1;
  }
  yarn["attention_factor"] = gain * amplitude;
  return yarn;
}

}  // namespace

Json rope_parameters_of(const GgufFile& file, const Settings& keys, const std::string& architecture,
                        int64_t head_size) {
  const int64_t rotated = keys.size("rope.dimension_count", head_size);
  const double base = keys.get("rope.freq_base", 10000.0);
  const double amplitude = keys.get("rope.scaling.attn_factor", 1.0);
  const auto type = keys.get<std::string>("rope.scaling.type", "linear");
  const double factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear", 0.0));
  const bool is_stretched = (type == "linear" || type == "yarn") && factor != 0 && factor != 1;
  const std::vector<float> divisors = divisors_in(file, "rope_freqs.weight", rotated);
  const std::vector<float> long_divisors = divisors_in(file, "rope_factors_long.weight", rotated);
  if (is_stretched && !(divisors.empty() && long_divisors.empty()))
    keys.refuse("rope.scaling.factor", "the file scales RoPE with a tensor too");

  Json rope = {{"rope_type", "default"},
               {"original_max_position_embeddings",
                keys.size("rope.scaling.original_context_length", keys.size("context_length"))}};
  if (!long_divisors.empty()) {
    rope.update({{"rope_type", "longrope"},
                 {"short_factor", divisors_in(file, "rope_factors_short.weight", rotated)},
                 {"long_factor", long_divisors}});
  } else if (!divisors.empty()) {
    rope.update(scaling_with(divisors, base));
  } else if (is_stretched) {
    rope.update(type == "yarn" ? yarn_of(keys, architecture, factor, amplitude)
                               : Json{{"rope_type", "linear"}, {"factor", factor}});
  }
  if (rope["rope_type"] == "longrope") rope["attention_factor"] = amplitude;
  if (amplitude != 1 && !rope.contains("attention_factor")) keys.refuse("rope.scaling.attn_factor");
  if (rope["rope_type"] == "default" && !keys.has("attention.temperature_scale"))
    rope.erase("original_max_position_embeddings");
  rope["rope_theta"] = base;
  if (rotated != head_size) rope["partial_rotary_factor"] = fraction(rotated, head_size);
  return rope;
}

// A pair that isn't rotated has a huge divisor.
Json proportional_rope_of(const GgufFile& file, const Settings& keys, int64_t head_size) {
  constexpr float kStandstill = 1e29F;
  const std::vector<float> divisors = divisors_in(file, "rope_freqs.weight", head_size);
  const auto end =
      std::ranges::find_if(divisors, [&](float divisor) { return std::abs(divisor / divisors[0] - 1) > 1e-5; });
  if (divisors.empty() || std::any_of(end, divisors.end(), [](float divisor) { return divisor < kStandstill; }))
    throw InputError("{}: tensor rope_freqs.weight is missing, or isn't Gemma 4's", file.name);
  return {{"rope_type", "proportional"},
          {"rope_theta", keys.get("rope.freq_base", 10000.0)},
          {"factor", divisors[0]},
          {"partial_rotary_factor", fraction(2 * (end - divisors.begin()), head_size)}};
}

}  // namespace graft::importing

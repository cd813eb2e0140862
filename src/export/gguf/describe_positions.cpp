// How a model treats positions: its RoPE and its sliding windows.
#include <algorithm>
#include <cmath>

#include "export/gguf/describer.h"

namespace graft::exporting::gguf {

constexpr int64_t kContextMultiple = 256;  // llama.cpp rounds its context up to this.

void Describer::describe_rope(const Rope& rope) {
  require(rope.size == config_.attention.heads.size || graph_.takes_partial_rope || config_.latent_attention,
          "partial_rotary_factor");
  for (int64_t block = 0; graph_.rope_period > 0 && block < config_.blocks; ++block) {
    require(config_.attention_of(block).rope.has_value() == ((block + 1) % graph_.rope_period != 0),
            fmt::format("no_rope_layers other than every {}th", graph_.rope_period));
  }
  set_size("rope.dimension_count", rope.size);
  set_number("rope.freq_base", rope.base);
  if (!graph_.rope_axes.empty()) {
    std::vector<int32_t> axes = graph_.rope_axes;
    axes.push_back(0);  // llama.cpp has a fourth axis.
    set("rope.dimension_sections", axes);
  }
  if (config_.attention.query_growth != 0) {
    set_number("attention.temperature_scale", config_.attention.query_growth);
    set_size("rope.scaling.original_context_length", rope.original_positions);
  }
  double amplitude = rope.amplitude;
  if (const auto* linear = std::get_if<Rope::Linear>(&rope.scaling)) {
    set("rope.scaling.type", "linear");
    set_number("rope.scaling.factor", linear->factor);
  } else if (graph_.takes_rope_tables) {
    if (is_scaled(rope)) describe_rope_tables(rope);
  } else if (const auto* yarn = std::get_if<Rope::Yarn>(&rope.scaling)) {
    require(yarn->beta_fast == 32 && yarn->beta_slow == 1 && (yarn->truncate || graph_.name == "gpt-oss"),
            "YaRN's beta_fast, beta_slow or truncate, other than 32, 1 and true");
    if (!yarn->truncate) {
      result_.warnings.emplace_back(
          "llama.cpp ignores YaRN's truncate = false, as it does for every gpt-oss, so a few "
          "of RoPE's frequencies differ slightly");
    }
    set("rope.scaling.type", "yarn");
    set_number("rope.scaling.factor", yarn->factor);
    set_size("rope.scaling.original_context_length", rope.original_positions);
    // llama.cpp applies YaRN's usual factor itself, except where it sharpens a latent attention's whole softmax.
    if (!config_.latent_attention) amplitude /= model::yarn_gain(yarn->factor, 1);
  } else {
    require(!std::holds_alternative<Rope::Proportional>(rope.scaling), "rope_type = proportional");
    require(!is_scaled(rope), rope.depends_on_length() ? "rope_type = longrope" : "rope_type = llama3");
  }
  if (std::abs(amplitude - 1) < 1e-6) return;
  require(graph_.name != "gemma3" || widest_window() == 0, "an attention_factor for only some blocks");
  require(!config_.latent_attention, "an attention_factor, or an mscale other than mscale_all_dim");
  set_number("rope.scaling.attn_factor", amplitude);
}

void Describer::describe_rope_tables(const Rope& rope) {
  if (!rope.depends_on_length() && graph_.name != "phi3") {
    result_.rope_tables = {{"rope_freqs.weight"}};
    return;
  }
  result_.rope_tables = {{"rope_factors_short.weight"}, {"rope_factors_long.weight", true}};
  if (!rope.depends_on_length()) return;
  if (graph_.name != "phi3") set("rope.scaling.type", "longrope");
  set_size("rope.scaling.original_context_length", kernels::round_up(rope.original_positions, kContextMultiple));
  limit_context(rope.original_positions,
                "with a longer context llama.cpp gives longrope's long_factor even to short prompts");
}

void Describer::describe_windows() {
  const int64_t window = widest_window();
  if (window == 0) {
    if (graph_.name == "gemma2") set_size("attention.sliding_window", context_);  // Its default is 4096.
    return;
  }
  if (!graph_.takes_windows) {
    return limit_context(window, fmt::format("llama.cpp's {} ignores sliding_window", graph_.name));
  }
  const int64_t period = std::ranges::find(config_.windows, 0) - config_.windows.begin() + 1;
  require(period <= config_.blocks && windows_have_period(period),
          "layer_types other than sliding layers and then a full one, repeated");
  set_size("attention.sliding_window", window);
  set_size("attention.sliding_window_pattern", period);
  const model::AttentionConfig windowed = config_.attention_of(0);
  if (graph_.name == "gemma3") describe_windowed_rope(windowed);
  if (graph_.name != "olmo2" || !windowed.rope || !config_.attention.rope) return;
  require(!is_scaled(*windowed.rope) && windowed.rope->base == config_.attention.rope->base,
          "rope_parameters for sliding_attention other than full_attention's without its scaling");
}

void Describer::describe_windowed_rope(const model::AttentionConfig& windowed) {
  if (!windowed.rope) return;
  require(!is_scaled(*windowed.rope), "scaled rope_parameters for sliding_attention");
  set_number("rope.freq_base_swa", windowed.rope->base);
}

// This graph has sizes of their own for the windowed blocks, which may come in any order.
void Describer::describe_gemma4() {
  const model::AttentionConfig windowed =
      config_.attention_of(std::ranges::max_element(config_.windows) - config_.windows.begin());
  require(windowed.window > 0, "layer_types without sliding_attention");
  set("attention.sliding_window_pattern", by_block([&](int64_t block) { return config_.windows[block] > 0 ? 1 : 0; }));
  set_size("attention.sliding_window", windowed.window);
  for (const char* key : {"attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"})
    set_size(key, windowed.heads.size);
  describe_windowed_rope(windowed);
  const std::optional<Rope>& rope = config_.attention.rope;
  require(rope && (!is_scaled(*rope) || std::holds_alternative<Rope::Proportional>(rope->scaling)),
          "this rope_type for full_attention");
  result_.rope_tables = {{"rope_freqs.weight"}};
  set_number("final_logit_softcapping", config_.logit_cap);  // Its default is 30.
  set_size("embedding_length_per_layer_input", config_.per_layer_inputs ? config_.per_layer_inputs->width : 0);

  int64_t owners = config_.blocks;
  while (config_.attention_of(owners - 1).sharing == model::AttentionConfig::Sharing::kBorrows) --owners;
  require(
      owners == config_.blocks || (owners >= 2 && config_.windows[owners - 2] > 0 && config_.windows[owners - 1] == 0),
      "num_kv_shared_layers that don't follow a sliding layer and a full one");
  set_size("attention.shared_kv_layers", config_.blocks - owners);
}

bool Describer::windows_have_period(int64_t period) const {
  for (int64_t block = 0; block < config_.blocks; ++block) {
    if ((config_.windows[block] == 0) != ((block + 1) % period == 0)) return false;
  }
  return true;
}

}  // namespace graft::exporting::gguf

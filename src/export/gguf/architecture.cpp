#include "export/gguf/architecture.h"

#include <algorithm>
#include <cmath>

#include "base/spelling.h"

namespace graft::exporting::gguf {
namespace {

using model::Rope;

constexpr int64_t kContextMultiple = 256;  // llama.cpp rounds its context up to this.

class Describer {
 public:
  explicit Describer(const model::Config& config)
      : config_(config), graph_(config.exports.llama_cpp), context_(config.max_positions) {}

  Architecture run() && {
    result_.name = graph_.name;
    result_.rotates_adjacent_pairs = graph_.rotates_adjacent_pairs;
    result_.metadata["general.architecture"] = result_.name;
    describe_blocks();
    describe_scales();
    if (config_.attention.rope) describe_rope(*config_.attention.rope);
    if (graph_.name == "gemma4") {
      describe_gemma4();
    } else {
      describe_windows();
    }
    if (config_.delta_rule) describe_delta_rule(*config_.delta_rule);
    if (config_.short_convolution) set_size("shortconv.l_cache", config_.short_convolution->taps);
    for (const auto& [key, size] : graph_.sizes) set_size(key, size);
    set_size("context_length", context_);
    return std::move(result_);
  }

 private:
  void set(std::string_view key, formats::GgufValue value) {
    result_.metadata[fmt::format("{}.{}", graph_.name, key)] = std::move(value);
  }
  void set_size(std::string_view key, int64_t size) { set(key, static_cast<uint32_t>(size)); }
  void set_number(std::string_view key, double number) { set(key, static_cast<float>(number)); }

  std::vector<int32_t> by_block(const std::function<int64_t(int64_t block)>& size_of) const {
    std::vector<int32_t> sizes(config_.blocks);
    for (int64_t block = 0; block < config_.blocks; ++block) sizes[block] = static_cast<int32_t>(size_of(block));
    return sizes;
  }
  // Writes one size, or a list of them if the blocks differ.
  void set_sizes(std::string_view key, const std::function<int64_t(int64_t block)>& size_of) {
    const std::vector<int32_t> sizes = by_block(size_of);
    if (std::ranges::count(sizes, sizes[0]) == config_.blocks) return set_size(key, sizes[0]);
    set(key, sizes);
  }

  void require(bool holds, std::string_view setting) const {
    if (holds) return;
    throw InputError("{}: llama.cpp's {} can't express {}; export {}, for another server", config_.place, graph_.name,
                     setting, spell("to", "merged"));
  }

  // If llama.cpp agrees with the model only up to some length, that becomes the file's context length.
  void limit_context(int64_t length, const std::string& reason) {
    if (length >= context_) return;
    context_ = length;
    result_.warnings.push_back(
        fmt::format("{}, so the file's context length is {}, not {}", reason, length, config_.max_positions));
  }

  void describe_blocks() {
    require(config_.mlp.nonlinearity == graph_.nonlinearity,
            config_.mlp.gated ? "this hidden_act" : "this activation_function");
    require(graph_.takes_head_size || config_.attention.heads.query_width() == config_.hidden,
            "a head_dim other than hidden_size / num_attention_heads");
    require(graph_.takes_biases || !config_.attention.out_bias, "attention_bias, or a lora_bias that sets it");
    require(graph_.takes_biases || !config_.mlp.bias, "mlp_bias, or a lora_bias that sets it");
    require(graph_.name != "gemma2" || config_.tied_head,
            "a head apart from the embedding (tie_word_embeddings = false, or an adapter on either)");
    set_size("vocab_size", config_.vocabulary);
    set_size("embedding_length", config_.hidden);
    set_sizes("feed_forward_length", [&](int64_t block) { return config_.mlp_of(block).intermediate; });
    set_size("block_count", config_.blocks);
    set_size("attention.head_count", config_.attention.heads.query);
    set_sizes("attention.head_count_kv", [&](int64_t block) {
      const bool convolves = config_.short_convolution && config_.is_recurrent(block);
      return convolves ? 0 : config_.attention_of(block).heads.key_value;
    });
    set_size("attention.key_length", config_.attention.heads.size);
    set_size("attention.value_length", config_.attention.heads.size);
    const bool rms = config_.norm.kind == kernels::NormKind::kRms;
    set_number(rms ? "attention.layer_norm_rms_epsilon" : "attention.layer_norm_epsilon", config_.norm.epsilon);
    if (config_.mixture.experts == 0) return;
    require(config_.mixture.normalizes, "norm_topk_prob = false");
    set_size("expert_count", config_.mixture.experts);
    set_size("expert_used_count", config_.mixture.chosen);
  }

  void describe_scales() {
    if (graph_.name == "granite") {
      set_number("attention.scale", config_.attention.scale);
      set_number("embedding_scale", config_.embedding_scale);
      set_number("residual_scale", config_.residual_scale);
      set_number("logit_scale", 1 / config_.logit_scale);
    } else if (graph_.scales_scores) {
      const bool is_27b = config_.blocks == graph_.blocks_of_27b;
      const int64_t width = is_27b ? config_.hidden / config_.attention.heads.query : config_.attention.heads.size;
      result_.query_scale = config_.attention.scale * std::sqrt(static_cast<double>(width));
    }
    const bool always_caps = graph_.name == "gemma2";
    require((config_.attention.score_cap != 0) == always_caps,
            always_caps ? "attn_logit_softcapping = null" : "attn_logit_softcapping");
    require(config_.logit_cap != 0 || !always_caps, "final_logit_softcapping = null");
    if (config_.attention.score_cap != 0) set_number("attn_logit_softcapping", config_.attention.score_cap);
    if (config_.logit_cap != 0) set_number("final_logit_softcapping", config_.logit_cap);
  }

  void describe_rope(const Rope& rope) {
    require(rope.size == config_.attention.heads.size || graph_.takes_partial_rope, "partial_rotary_factor");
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
      require(yarn->beta_fast == 32 && yarn->beta_slow == 1 && yarn->truncate,
              "YaRN's beta_fast, beta_slow or truncate, other than 32, 1 and true");
      set("rope.scaling.type", "yarn");
      set_number("rope.scaling.factor", yarn->factor);
      set_size("rope.scaling.original_context_length", rope.original_positions);
      amplitude /= 1 + 0.1 * std::log(std::max(yarn->factor, 1.0));  // llama.cpp applies YaRN's usual factor itself.
    } else {
      require(!std::holds_alternative<Rope::Proportional>(rope.scaling), "rope_type = proportional");
      require(!is_scaled(rope), rope.depends_on_length() ? "rope_type = longrope" : "rope_type = llama3");
    }
    if (std::abs(amplitude - 1) < 1e-6) return;
    require(graph_.name != "gemma3" || widest_window() == 0, "an attention_factor for only some blocks");
    set_number("rope.scaling.attn_factor", amplitude);
  }

  void describe_rope_tables(const Rope& rope) {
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

  void describe_delta_rule(const model::DeltaRuleConfig& rule) {
    const kernels::DeltaHeads& heads = rule.heads;
    require(heads.key_size == heads.value_size, "a linear_key_head_dim other than linear_value_head_dim");
    const std::vector<bool>& recurrent = config_.recurrent;
    const int64_t period = std::find(recurrent.begin(), recurrent.end(), false) - recurrent.begin() + 1;
    for (int64_t block = 0; block < config_.blocks; ++block) {
      require(recurrent[block] == ((block + 1) % period != 0),
              "layer_types other than linear layers and then a full one, repeated");
    }
    set_size("full_attention_interval", period);
    set_size("ssm.conv_kernel", rule.taps);
    set_size("ssm.state_size", heads.key_size);
    set_size("ssm.group_count", heads.key);
    set_size("ssm.time_step_rank", heads.value);
    set_size("ssm.inner_size", heads.value_width());
  }

  void describe_windows() {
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
    if (graph_.name != "gemma3") return;
    describe_windowed_rope(config_.attention_of(0));
  }

  void describe_windowed_rope(const model::AttentionConfig& windowed) {
    if (!windowed.rope) return;
    require(!is_scaled(*windowed.rope), "scaled rope_parameters for sliding_attention");
    set_number("rope.freq_base_swa", windowed.rope->base);
  }

  // This graph has sizes of their own for the windowed blocks, which may come in any order.
  void describe_gemma4() {
    const model::AttentionConfig windowed =
        config_.attention_of(std::ranges::max_element(config_.windows) - config_.windows.begin());
    require(windowed.window > 0, "layer_types without sliding_attention");
    set("attention.sliding_window_pattern",
        by_block([&](int64_t block) { return config_.windows[block] > 0 ? 1 : 0; }));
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
    require(owners == config_.blocks ||
                (owners >= 2 && config_.windows[owners - 2] > 0 && config_.windows[owners - 1] == 0),
            "num_kv_shared_layers that don't follow a sliding layer and a full one");
    set_size("attention.shared_kv_layers", config_.blocks - owners);
  }

  static bool is_scaled(const Rope& rope) { return !std::holds_alternative<std::monostate>(rope.scaling); }
  int64_t widest_window() const { return config_.windows.empty() ? 0 : std::ranges::max(config_.windows); }

  bool windows_have_period(int64_t period) const {
    for (int64_t block = 0; block < config_.blocks; ++block) {
      if ((config_.windows[block] == 0) != ((block + 1) % period == 0)) return false;
    }
    return true;
  }

  const model::Config& config_;
  const model::LlamaCppGraph& graph_;
  int64_t context_;
  Architecture result_;
};

}  // namespace

Architecture describe(const model::Config& config) {
  if (!config.exports.llama_cpp.name.empty()) return Describer(config).run();
  throw InputError("{}: model_type = {} has no GGUF form; export {}", config.place, config.family,
                   spell("to", "merged"));
}

}  // namespace graft::exporting::gguf

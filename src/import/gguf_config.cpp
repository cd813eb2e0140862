#include "import/gguf_config.h"

#include <fmt/ranges.h>

#include <ranges>

#include "import/gguf_rope.h"

namespace graft::importing {
namespace {

// These keep a small file from describing a model whose lists of indices alone would fill the memory.
constexpr int64_t kMostBlocks = 4096;
constexpr int64_t kMostHeads = 1024;
constexpr int64_t kLargestHead = 4096;
constexpr int64_t kLargestWidth = 1 << 20;

// Builds a config. It starts with the settings that nearly all families share, and a method for each architecture adds
// the rest.
class Translator {
 public:
  Translator(const GgufFile& file, const std::string& architecture)
      : file_(file), keys_(file.settings_under(architecture)) {
    blocks_ = size("block_count", kMostBlocks) -
              std::clamp<int64_t>(keys_.get<int64_t>("nextn_predict_layers", 0), 0, kMostBlocks);
    keys_.require(blocks_ > 0, "block_count", "above nextn_predict_layers");
    hidden_ = size("embedding_length", kLargestWidth);
    heads_ = std::max<int64_t>(std::ranges::max(by_block("attention.head_count", kMostHeads)), 1);
    key_value_heads_ = keys_.has("attention.head_count_kv") ? by_block("attention.head_count_kv", kMostHeads)
                                                            : std::vector(blocks_, heads_);
    widths_ = keys_.has("feed_forward_length") ? by_block("feed_forward_length", kLargestWidth)
                                               : std::vector<int64_t>(blocks_);
    head_size_ = size("attention.key_length", kLargestHead, std::clamp<int64_t>(hidden_ / heads_, 1, kLargestHead));
    const auto tokens = file.tensors.find("token_embd.weight");
    if (tokens == file.tensors.end()) throw InputError("{}: tensor token_embd.weight is missing", file.name);
    json_ = {{"vocab_size", tokens->second.shape[0]},
             {"hidden_size", hidden_},
             {"intermediate_size", std::max<int64_t>(std::ranges::max(widths_), 1)},
             {"num_hidden_layers", blocks_},
             {"num_attention_heads", heads_},
             {"num_key_value_heads", std::max<int64_t>(std::ranges::max(key_value_heads_), 1)},
             {"head_dim", head_size_},
             {"max_position_embeddings", keys_.size("context_length")},
             {"rms_norm_eps", keys_.get("attention.layer_norm_rms_epsilon", 1e-6)},
             {"tie_word_embeddings", !file.tensors.contains("output.weight")},
             {"attention_bias", has("attn_q.bias")},
             {"sliding_window", nullptr},
             {"pad_token_id", nullptr}};
    const int64_t rotated_part =
        keys_.has("attention.kv_lora_rank") ? size("rope.dimension_count", kLargestHead) : head_size_;
    if (architecture != "gemma4")
      json_["rope_parameters"] = rope_parameters_of(file, keys_, architecture, rotated_part);
    if (keys_.get<int64_t>("expert_count", 0) > 0) add_experts();
  }

  Json json() && { return std::move(json_); }

  void llama() {
    if (json_.contains("num_experts")) return is("mixtral", "MixtralForCausalLM");
    is("llama", "LlamaForCausalLM");
    json_["mlp_bias"] = has("ffn_up.bias");
  }
  void mistral3() {
    is("ministral3", "Ministral3ForCausalLM");
    add_query_growth();
  }
  void smollm3() { is("smollm3", "SmolLM3ForCausalLM"); }
  void qwen2() { is("qwen2", "Qwen2ForCausalLM"); }
  void qwen3() { is("qwen3", "Qwen3ForCausalLM"); }
  void qwen3moe() { is("qwen3_moe", "Qwen3MoeForCausalLM", {{"norm_topk_prob", true}}); }
  void qwen2vl() { with_vision("qwen2_vl", "Qwen2VLForConditionalGeneration"); }
  void qwen3vl() { with_vision("qwen3_vl", "Qwen3VLForConditionalGeneration"); }

  void qwen35() {
    is("qwen3_5_text", "Qwen3_5ForCausalLM",
       {{"full_attention_interval", size("full_attention_interval", kMostBlocks + 1, 4)},
        {"linear_conv_kernel_dim", keys_.size("ssm.conv_kernel")},
        {"linear_num_key_heads", size("ssm.group_count", kMostHeads)},
        {"linear_num_value_heads", size("ssm.time_step_rank", kMostHeads)},
        {"linear_key_head_dim", size("ssm.state_size", kLargestHead)},
        {"linear_value_head_dim", size("ssm.state_size", kLargestHead)}});
    json_["rope_parameters"].emplace("partial_rotary_factor", 1.0);
    add_rope_axes();
  }
  void qwen35moe() {
    qwen35();
    is("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", {{"shared_expert_intermediate_size", shared_width()}});
  }

  void phi3() {
    is("phi3", "Phi3ForCausalLM");
    json_["original_max_position_embeddings"] =
        keys_.size("rope.scaling.original_context_length", keys_.size("context_length"));
  }

  void gemma2() {
    is("gemma2", "Gemma2ForCausalLM",
       {{"query_pre_attn_scalar", blocks_ == 46 ? hidden_ / heads_ : head_size_},
        {"attn_logit_softcapping", keys_.get("attn_logit_softcapping", 50.0)},
        {"final_logit_softcapping", keys_.get("final_logit_softcapping", 30.0)}});
    add_windows(4096, 2);
  }
  void gemma3() {
    is("gemma3_text", "Gemma3ForCausalLM", {{"query_pre_attn_scalar", blocks_ == 62 ? hidden_ / heads_ : head_size_}});
    if (keys_.get("final_logit_softcapping", 0.0) != 0)
      json_["final_logit_softcapping"] = keys_.get<double>("final_logit_softcapping");
    add_windows(0, 6);
    add_windowed_rope(json_["rope_parameters"], keys_.get("rope.freq_base_swa", 10000.0));
  }
  void gemma4() {
    const std::vector<int64_t> slides = by_block("attention.sliding_window_pattern", 1);
    const auto first = [&](int64_t kind) {
      return std::min<int64_t>(std::ranges::find(slides, kind) - slides.begin(), blocks_ - 1);
    };
    keys_.require(slides.back() == 0, "attention.sliding_window_pattern",
                  "a list that ends with a layer without a window");
    is("gemma4_text", "Gemma4ForCausalLM",
       {{"head_dim", size("attention.key_length_swa", kLargestHead)},
        {"num_key_value_heads", key_value_heads_[first(1)]},
        {"intermediate_size", widths_[0]},
        {"use_double_wide_mlp", widths_.back() != widths_[0]},
        {"attention_k_eq_v", !file_.tensors.contains(fmt::format("blk.{}.attn_v.weight", first(0)))},
        {"num_kv_shared_layers", keys_.get<int64_t>("attention.shared_kv_layers", 0)},
        {"hidden_size_per_layer_input", keys_.get<int64_t>("embedding_length_per_layer_input", 0)},
        {"vocab_size_per_layer_input", json_["vocab_size"]},
        {"sliding_window", keys_.size("attention.sliding_window")},
        {"layer_types", layer_types("sliding_attention", [&](int64_t block) { return slides[block] == 1; })}});
    if (const double cap = keys_.get("final_logit_softcapping", 30.0); cap != 0) json_["final_logit_softcapping"] = cap;
    for (int64_t block = 0; block < blocks_; ++block) {
      if (slides[block] == 0)
        json_["per_layer_config"][std::to_string(block)] = {{"head_dim", head_size_},
                                                            {"num_key_value_heads", key_value_heads_[block]}};
    }
    add_windowed_rope(proportional_rope_of(file_, keys_, head_size_), keys_.get("rope.freq_base_swa", 10000.0));
    if (json_.contains("num_experts"))
      json_.update({{"enable_moe_block", true}, {"top_k_experts", keys_.size("expert_used_count")}});
  }

  void olmo2() {
    is("olmo3", "Olmo3ForCausalLM");
    add_windows(0, 4);
    add_windowed_rope(json_["rope_parameters"], keys_.get("rope.freq_base", 10000.0));
  }
  void gpt_oss() {
    is("gpt_oss", "GptOssForCausalLM", {{"intermediate_size", json_["moe_intermediate_size"]}});
    add_windows(0, 2);
  }

  void gpt2() {
    json_ = {{"vocab_size", json_["vocab_size"]},
             {"tie_word_embeddings", json_["tie_word_embeddings"]},
             {"n_embd", hidden_},
             {"n_inner", json_["intermediate_size"]},
             {"n_layer", blocks_},
             {"n_head", heads_},
             {"n_positions", keys_.size("context_length")},
             {"layer_norm_epsilon", keys_.get<double>("attention.layer_norm_epsilon")}};
    is("gpt2", "GPT2LMHeadModel", {{"embd_pdrop", 0}, {"resid_pdrop", 0}, {"attn_pdrop", 0}});
  }
  void starcoder() {
    gpt2();
    is("gpt_bigcode", "GPTBigCodeForCausalLM", {{"multi_query", key_value_heads_[0] == 1}});
  }

  void lfm2() {
    is("lfm2", "Lfm2ForCausalLM",
       {{"norm_eps", json_["rms_norm_eps"]},
        {"conv_L_cache", keys_.size("shortconv.l_cache")},
        {"block_auto_adjust_ff_dim", false},
        {"layer_types", types_without_attention("conv")}});
  }
  void lfm2moe() {
    lfm2();
    is("lfm2_moe", "Lfm2MoeForCausalLM", {{"num_dense_layers", keys_.get<int64_t>("leading_dense_block_count", 0)}});
  }

  void glm4() {
    is("glm4", "Glm4ForCausalLM");
    json_["rope_parameters"].emplace("partial_rotary_factor", 1.0);
  }
  void glm4moe() {
    glm4();
    is("glm4_moe", "Glm4MoeForCausalLM", {{"use_qk_norm", has("attn_q_norm.weight")}});
    add_deepseek_routing();
  }
  void deepseek2() {
    add_latent_attention();
    // The first files of GLM-4.7-Flash name no function, and llama.cpp knows them by their sizes.
    const bool is_glm = blocks_ == 47 && json_["vocab_size"] == 154880;
    if (keys_.get<int64_t>("expert_gating_func", is_glm ? 2 : 1) == 2)
      return is("deepseek_v3", "DeepseekV3ForCausalLM");
    is("deepseek_v2", "DeepseekV2ForCausalLM");
    if (json_["topk_group"] != json_["n_group"]) keys_.refuse("expert_group_used_count", "it needs sigmoid scores");
  }
  void mistral4() {
    add_latent_attention();
    add_query_growth();
    is("mistral4", "Mistral4ForCausalLM");
  }

  void granite() {
    llama();
    is("granite", "GraniteForCausalLM");
    const auto scale = [&](const char* key, double usual) {
      return keys_.get(key, 0.0) == 0 ? usual : keys_.get<double>(key);
    };
    json_.update({{"attention_multiplier", scale("attention.scale", 1 / std::sqrt(static_cast<double>(head_size_)))},
                  {"embedding_multiplier", scale("embedding_scale", 1)},
                  {"residual_multiplier", scale("residual_scale", 1)},
                  {"logits_scaling", scale("logit_scale", 1)}});
    if (!keys_.get("rope.scaling.finetuned", true) && !keys_.has("ssm.inner_size"))
      keys_.refuse("rope.scaling.finetuned");
  }
  void granitemoe() {
    granite();
    const bool has_experts = json_.contains("num_experts");
    is("granitemoehybrid", "GraniteMoeHybridForCausalLM",
       {{"num_local_experts", has_experts ? keys_.size("expert_count") : 0},
        {"shared_intermediate_size", has_experts ? shared_width() : std::ranges::max(widths_)},
        {"position_embedding_type", keys_.get("rope.scaling.finetuned", true) ? "rope" : "nope"},
        {"layer_types", types_without_attention("linear_attention")}});
  }
  void granitehybrid() {
    granitemoe();
    add_mamba();
  }
  void falcon_h1() {
    is("falcon_h1", "FalconH1ForCausalLM",
       {{"mamba_d_ssm", size("ssm.inner_size", kLargestWidth)},
        {"mamba_rms_norm", has("ssm_norm.weight")},
        {"mamba_norm_before_gate", false}});
    add_mamba();
  }
  void nemotron_h() {
    const int64_t heads = size("ssm.time_step_rank", kMostHeads);
    std::string pattern;
    for (int64_t block = 0; block < blocks_; ++block) {
      const bool has_experts = file_.tensors.contains(fmt::format("blk.{}.ffn_gate_inp.weight", block));
      pattern += has_experts ? 'E' : widths_[block] > 0 ? '-' : key_value_heads_[block] > 0 ? '*' : 'M';
    }
    if (const size_t dense = pattern.find('-'); dense != std::string::npos) json_["intermediate_size"] = widths_[dense];
    is("nemotron_h", "NemotronHForCausalLM",
       {{"hybrid_override_pattern", pattern},
        {"layer_norm_epsilon", json_["rms_norm_eps"]},
        {"mlp_bias", has("ffn_up.bias")},
        {"mamba_num_heads", heads},
        {"mamba_head_dim", size("ssm.inner_size", kLargestWidth) / heads},
        {"ssm_state_size", size("ssm.state_size", kLargestHead)},
        {"n_groups", size("ssm.group_count", kMostHeads)},
        {"conv_kernel", keys_.size("ssm.conv_kernel")},
        {"time_step_min", 1e-30}});  // llama.cpp has no floor, and transformers takes this one's logarithm.
    if (!json_.contains("num_experts")) return;
    json_["moe_shared_expert_intermediate_size"] = shared_width();
    add_deepseek_routing();
  }

 private:
  void is(const char* model_type, const char* model_class, const Json& more = Json::object()) {
    json_["model_type"] = model_type;
    json_["architectures"] = Json::array({model_class});
    json_.update(more);
  }

  int64_t size(const std::string& key, int64_t most, std::optional<int64_t> usual = {}) const {
    const int64_t value = usual ? keys_.size(key, *usual) : keys_.size(key);
    keys_.require(value <= most, key, fmt::format("at most {}", most));
    return value;
  }

  // The file may have one number for all the blocks, or one for each.
  std::vector<int64_t> by_block(const std::string& key, int64_t most) const {
    const Json given = keys_.json().value(key, Json());
    std::vector<int64_t> sizes;
    for (int64_t block = 0; block < blocks_; ++block) {
      Json each = given.is_array() && block < std::ssize(given) ? given[block] : given;
      if (each.is_boolean()) each = each.get<bool>() ? 1 : 0;
      keys_.require(each.is_number_integer() && each >= 0 && each <= most, key,
                    fmt::format("a number up to {}, or one for each layer", most));
      sizes.push_back(each.get<int64_t>());
    }
    return sizes;
  }

  // Whether any block has this tensor.
  bool has(const std::string& tensor) const {
    return std::ranges::any_of(std::views::iota(int64_t{0}, blocks_), [&](int64_t block) {
      return file_.tensors.contains(fmt::format("blk.{}.{}", block, tensor));
    });
  }

  Json layer_types(const char* type, const std::function<bool(int64_t block)>& has_type) const {
    Json types;
    for (int64_t block = 0; block < blocks_; ++block) types.push_back(has_type(block) ? type : "full_attention");
    return types;
  }
  Json types_without_attention(const char* type) const {
    return layer_types(type, [&](int64_t block) { return key_value_heads_[block] == 0; });
  }

  // Every `period`th block sees the whole row. So does every block if the window is 0, or as long as the context.
  void add_windows(int64_t usual_window, int64_t usual_period) {
    const auto window = keys_.get("attention.sliding_window", usual_window);
    const int64_t period = keys_.size("attention.sliding_window_pattern", usual_period);
    const bool slides = window > 0 && window < keys_.size("context_length");
    json_["sliding_window"] = slides ? window : keys_.size("context_length");
    json_["layer_types"] =
        layer_types("sliding_attention", [&](int64_t block) { return slides && (block + 1) % period != 0; });
  }
  void add_windowed_rope(Json of_full_blocks, double base) {
    json_["rope_parameters"] = {{"full_attention", std::move(of_full_blocks)},
                                {"sliding_attention", {{"rope_type", "default"}, {"rope_theta", base}}}};
  }
  void add_query_growth() {
    json_["rope_parameters"]["llama_4_scaling_beta"] = keys_.get("attention.temperature_scale", 0.0);
  }
  void add_rope_axes() {
    Json axes = keys_.json().value("rope.dimension_sections", Json());
    if (axes.is_array() && axes.size() == 4) axes.erase(3);
    json_["rope_parameters"]["mrope_section"] = axes;
  }
  // The vision tower is in a file of its own, so the config has only the text model's settings.
  void with_vision(const char* model_type, const char* model_class) {
    add_rope_axes();
    json_ = {{"tie_word_embeddings", json_["tie_word_embeddings"]}, {"text_config", json_}};
    is(model_type, model_class);
  }

  void add_experts() {
    json_.update(
        {{"num_experts", keys_.size("expert_count")},
         {"num_experts_per_tok", keys_.size("expert_used_count")},
         {"moe_intermediate_size", size("expert_feed_forward_length", kLargestWidth, std::ranges::max(widths_))}});
  }
  int64_t shared_width() const { return size("expert_shared_feed_forward_length", kLargestWidth); }
  void add_deepseek_routing() {
    const double scale = keys_.get("expert_weights_scale", 0.0);
    json_.update({{"first_k_dense_replace", keys_.get<int64_t>("leading_dense_block_count", 0)},
                  {"n_shared_experts", size("expert_shared_count", 64, 1)},
                  {"norm_topk_prob", keys_.get("expert_weights_norm", false)},
                  {"routed_scaling_factor", scale == 0 ? 1 : scale},
                  {"n_group", std::max<int64_t>(keys_.get<int64_t>("expert_group_count", 1), 1)},
                  {"topk_group", std::max<int64_t>(keys_.get<int64_t>("expert_group_used_count", 1), 1)},
                  {"num_nextn_predict_layers", 0}});
  }

  void add_latent_attention() {
    const int64_t rotary = size("rope.dimension_count", kLargestHead);
    const auto query_rank = keys_.get<int64_t>("attention.q_lora_rank", 0);
    json_.update({{"num_key_value_heads", heads_},
                  {"q_lora_rank", query_rank == 0 ? Json() : Json(query_rank)},
                  {"kv_lora_rank", size("attention.kv_lora_rank", kLargestWidth)},
                  {"qk_rope_head_dim", rotary},
                  {"qk_nope_head_dim", size("attention.key_length_mla", kLargestHead) - rotary},
                  {"v_head_dim", size("attention.value_length_mla", kLargestHead)}});
    json_.erase("head_dim");
    add_deepseek_routing();
  }

  void add_mamba() {
    json_.update({{"mamba_n_heads", size("ssm.time_step_rank", kMostHeads)},
                  {"mamba_n_groups", size("ssm.group_count", kMostHeads)},
                  {"mamba_d_state", size("ssm.state_size", kLargestHead)},
                  {"mamba_d_conv", keys_.size("ssm.conv_kernel")}});
  }

  const GgufFile& file_;
  Settings keys_;
  int64_t blocks_, hidden_, heads_, head_size_;
  std::vector<int64_t> key_value_heads_, widths_;  // One for each block.
  Json json_;
};

struct KnownArchitecture {
  std::string_view name;
  void (Translator::*translate)();
};

constexpr auto kArchitectures = std::to_array<KnownArchitecture>({
    {"deepseek2", &Translator::deepseek2},
    {"falcon-h1", &Translator::falcon_h1},
    {"gemma2", &Translator::gemma2},
    {"gemma3", &Translator::gemma3},
    {"gemma4", &Translator::gemma4},
    {"glm4", &Translator::glm4},
    {"glm4moe", &Translator::glm4moe},
    {"gpt-oss", &Translator::gpt_oss},
    {"gpt2", &Translator::gpt2},
    {"granite", &Translator::granite},
    {"granitehybrid", &Translator::granitehybrid},
    {"granitemoe", &Translator::granitemoe},
    {"lfm2", &Translator::lfm2},
    {"lfm2moe", &Translator::lfm2moe},
    {"llama", &Translator::llama},
    {"mistral3", &Translator::mistral3},
    {"mistral4", &Translator::mistral4},
    {"nemotron_h", &Translator::nemotron_h},
    {"nemotron_h_moe", &Translator::nemotron_h},
    {"olmo2", &Translator::olmo2},
    {"phi3", &Translator::phi3},
    {"qwen2", &Translator::qwen2},
    {"qwen2vl", &Translator::qwen2vl},
    {"qwen3", &Translator::qwen3},
    {"qwen35", &Translator::qwen35},
    {"qwen35moe", &Translator::qwen35moe},
    {"qwen3moe", &Translator::qwen3moe},
    {"qwen3vl", &Translator::qwen3vl},
    {"smollm3", &Translator::smollm3},
    {"starcoder", &Translator::starcoder},
});

// Returns the type that most of the file's values have, or nothing if none is quantised. The name that a file is
// published under, such as Q4_K_M, stands for a mixture of types.
std::string commonest_quantization(const GgufFile& file) {
  std::map<std::string, int64_t> values;
  for (const auto& [name, tensor] : file.tensors) {
    if (tensor.rows.encoding) values[tensor.rows.encoding->name] += tensor.rows.out * tensor.rows.in;
  }
  return values.empty() ? ""
                        : std::ranges::max_element(values, {}, [](const auto& entry) { return entry.second; })->first;
}

}  // namespace

Json config_of(const GgufFile& file) {
  const Settings general = file.settings_under("general");
  if (general.get<std::string>("type", "model") != "model")
    general.refuse("type", "give a model's file; an adapter is read only from the run that it was exported from");
  if (file.settings_under("split").get<int64_t>("count", 1) > 1)
    throw InputError("{}: is one part of a model; join the parts with llama-gguf-split first", file.name);
  const auto name = general.get<std::string>("architecture");
  const auto* architecture = std::ranges::find(kArchitectures, name, &KnownArchitecture::name);
  if (architecture == kArchitectures.end()) {
    const auto names = kArchitectures | std::views::transform(&KnownArchitecture::name);
    general.refuse("architecture", fmt::format("the architectures that are: {}", fmt::join(names, ", ")));
  }
  Translator translator(file, name);
  (translator.*architecture->translate)();
  Json config = std::move(translator).json();
  if (const std::string type = commonest_quantization(file); !type.empty())
    config["quantization_config"] = {{"quant_method", "gguf"}, {"file_type", type}};
  return config;
}

}  // namespace graft::importing

#include "export/gguf/slots.h"

#include <cmath>

namespace graft::exporting::gguf {
namespace {

using Kind = Slot::Kind;
using FusedMlp = model::LlamaCppGraph::FusedMlp;

// Returns the indices of an array [a, b, c], in the order [a, c, b].
Tensor inner_axes_swapped(int64_t a, int64_t b, int64_t c) {
  return at::arange(a * b * c).view({a, b, c}).transpose(1, 2).flatten();
}

// Returns a factor for each output, or nothing if they are all 1.
Tensor scales_by_section(const std::vector<int64_t>& sections, const std::vector<double>& factors) {
  if (std::ranges::all_of(factors, [](double factor) { return std::abs(factor - 1) < 1e-6; })) return {};
  return at::tensor(factors).to(at::kFloat).repeat_interleave(at::tensor(sections));
}

Tensor one_scale(double factor) { return scales_by_section({1}, {factor}); }

Slot norm_slot(const model::Config& config, std::string name, double scale = 1) {
  const double offset = config.norm.counts_from_one ? 1 : 0;
  return {.name = std::move(name), .kind = Kind::kNorm, .offset = offset, .scales = one_scale(scale)};
}

Slot projection_slot(std::string name, double scale = 1) {
  return {.name = std::move(name), .kind = Kind::kProjection, .scales = one_scale(scale)};
}

class BlockSlots {
 public:
  BlockSlots(const model::Config& config, const Architecture& architecture, int64_t index)
      : config_(config),
        names_(config.names),
        graph_(config.exports.llama_cpp),
        architecture_(architecture),
        index_(index) {}

  Slots run() && {
    const model::BlockParts parts = config_.parts[index_];
    if (parts.attention || parts.recurrent) {
      add(names_.attention_norm, norm_slot(config_, "attn_norm"));
      add(names_.attention_output_norm, norm_slot(config_, "post_attention_norm"));
    }
    if (parts.attention && config_.latent_attention) add_latent_attention(*config_.latent_attention);
    if (parts.attention && !config_.latent_attention) add_attention(config_.attention_of(index_));
    if (parts.recurrent && config_.delta_rule) add_delta_rule(*config_.delta_rule);
    if (parts.recurrent && config_.mamba) add_mamba(*config_.mamba);
    if (parts.recurrent && config_.short_convolution) add_short_convolution(*config_.short_convolution);
    if (parts.mlp || parts.experts) add_mlp_norms();
    if (parts.mlp) add_mlp(config_.mlp_of(index_), "");
    if (parts.experts) add_experts(config_.mixture);
    if (config_.per_layer_inputs) add_per_layer_input(*config_.per_layer_inputs);
    add(names_.block_scale, {"layer_output_scale.weight", Kind::kBare});
    return std::move(slots_);
  }

 private:
  void add(const std::string& module, Slot slot) {
    if (module.empty()) return;
    slot.name = fmt::format("blk.{}.{}", index_, slot.name);
    slot.transposed |= config_.transposed_weights && slot.kind == Kind::kProjection;
    slots_.emplace(fmt::format("{}.{}.{}", names_.blocks, index_, module), std::move(slot));
  }

  void add_attention(const model::AttentionConfig& attention) {
    const double own_scale = attention.scale == config_.attention.scale ? 1 : attention.scale / config_.attention.scale;
    const double query_scale = architecture_.query_scale * own_scale;
    // A query norm would cancel a scale on Q's weights, so the scale then goes into that norm's gain.
    add_qkv(attention, attention.query_norm.empty() ? query_scale : 1);
    add(attention.query_norm, norm_slot(config_, "attn_q_norm", query_scale));
    add(attention.key_norm, norm_slot(config_, "attn_k_norm"));
    add(attention.out, projection_slot("attn_output", attention.multipliers.output));
    add(attention.sinks, {"attn_sinks.weight", Kind::kBare});
  }

  void add_qkv(const model::AttentionConfig& attention, double query_scale) {
    const kernels::Heads heads = attention.heads;
    const std::vector<std::string>& modules = attention.qkv;
    if (modules.size() == 1 && attention.sharing != model::AttentionConfig::Sharing::kBorrows) {
      Slot packed{"attn_qkv", Kind::kProjection};
      packed.scales = scales_by_section({heads.query_width(), 2 * heads.key_width()}, {query_scale, 1});
      if (attention.qkv_alternate_by_head) {
        packed.outputs = at::arange(heads.packed_width()).view({heads.query, 3, heads.size}).transpose(0, 1).flatten();
        if (packed.scales.defined()) packed.scales = packed.scales.index_select(0, packed.outputs.argsort());
      }
      return add(modules[0], std::move(packed));
    }
    const double input = attention.multipliers.input;
    std::array slots = {projection_slot("attn_q", input * query_scale),
                        projection_slot("attn_k", input * attention.key_scale), projection_slot("attn_v", input)};
    if (architecture_.rotates_adjacent_pairs) {  // Within each head, row i goes to 2i, and row i + size / 2 to 2i + 1.
      slots[0].outputs = inner_axes_swapped(heads.query, 2, heads.size / 2);
      slots[1].outputs = inner_axes_swapped(heads.key_value, 2, heads.size / 2);
    }
    for (size_t i = 0; i < modules.size(); ++i) add(modules[i], slots.at(i));
  }

  // llama.cpp applies no LoRA to these, apart from the output. It splits `up` into each head's keys and values.
  void add_latent_attention(const model::LatentAttentionConfig& latent) {
    const auto plain = [](const char* name) {
      return Slot{.name = name, .kind = Kind::kProjection, .takes_lora = false};
    };
    add(latent.query_down, plain("attn_q_a"));
    add(latent.query_norm, norm_slot(config_, "attn_q_a_norm"));
    add(latent.query_up, plain(latent.query_rank > 0 ? "attn_q_b" : "attn_q"));
    add(latent.down, plain("attn_kv_a_mqa"));
    add(latent.latent_norm, norm_slot(config_, "attn_kv_a_norm"));
    const int64_t heads = config_.attention.heads.query;
    const Tensor by_head = at::arange(heads * (latent.plain_size + latent.value_size)).view({heads, -1});
    Slot keys = plain("attn_k_b"), values = plain("attn_v_b");
    keys.outputs = by_head.slice(1, 0, latent.plain_size).flatten();
    values.outputs = by_head.slice(1, latent.plain_size).flatten();
    keys.groups = values.groups = heads;
    keys.transposes_groups = true;
    add(latent.up, std::move(keys));
    add(latent.up, std::move(values));
    add(config_.attention.out, projection_slot("attn_output"));
  }

  // llama.cpp gives value head j the key head j mod (key heads), so the value heads that share one are spread out.
  void add_delta_rule(const model::DeltaRuleConfig& rule) {
    const kernels::RecurrentHeads heads = rule.heads;
    Tensor of_heads, of_values, of_packed;
    std::vector<int64_t> runs;
    if (heads.value > heads.key) {
      of_heads = inner_axes_swapped(1, heads.key, heads.value / heads.key);
      of_values = at::arange(heads.value_width()).view({heads.value, -1}).index_select(0, of_heads).flatten();
      of_packed = at::cat({at::arange(2 * heads.key_width()), of_values + 2 * heads.key_width()});
      runs.assign(of_heads.data_ptr<int64_t>(), of_heads.data_ptr<int64_t>() + heads.value);
    }
    add(rule.qkv, {.name = "attn_qkv", .kind = Kind::kProjection, .outputs = of_packed});
    add(rule.gate, {.name = "attn_gate", .kind = Kind::kProjection, .outputs = of_values});
    add(rule.beta, {.name = "ssm_beta", .kind = Kind::kProjection, .outputs = of_heads});
    add(rule.step, {.name = "ssm_alpha", .kind = Kind::kProjection, .outputs = of_heads});
    add(rule.out, {.name = "ssm_out", .kind = Kind::kProjection, .runs = runs});
    add(rule.norm, {"ssm_norm", Kind::kNorm});
    add(rule.convolution, {.name = "ssm_conv1d.weight", .kind = Kind::kBare, .outputs = of_packed});
    add(rule.step_bias, {.name = "ssm_dt.bias", .kind = Kind::kBare, .outputs = of_heads});
    add(rule.log_rate, {.name = "ssm_a", .kind = Kind::kBare, .negated_exp = true, .outputs = of_heads});
  }

  void add_mamba(const model::MambaConfig& mamba) {
    const std::string& prefix = mamba.prefix;
    const int64_t heads = mamba.heads.value;
    std::vector<double> factors = mamba.section_scales;
    for (double& factor : factors) factor *= mamba.multipliers.input;
    add(prefix + "in_proj",
        {.name = "ssm_in", .kind = Kind::kProjection, .scales = scales_by_section(mamba.sections(), factors)});
    add(prefix + "out_proj", projection_slot("ssm_out", mamba.multipliers.output));
    add(prefix + "norm", {.name = "ssm_norm", .kind = Kind::kNorm, .groups = mamba.norm_groups});
    add(prefix + "conv1d.weight", {"ssm_conv1d.weight", Kind::kBare});
    add(prefix + "conv1d.bias", {"ssm_conv1d.bias", Kind::kBare});
    add(prefix + "dt_bias", {"ssm_dt.bias", Kind::kBare});
    add(prefix + "A_log", {.name = "ssm_a", .kind = Kind::kBare, .negated_exp = true, .groups = heads});
    add(prefix + "D", {.name = "ssm_d", .kind = Kind::kBare, .groups = heads});
  }

  void add_short_convolution(const model::ShortConvolutionConfig& convolution) {
    add(convolution.in, {"shortconv.in_proj", Kind::kProjection});
    add(convolution.out, {"shortconv.out_proj", Kind::kProjection});
    add(convolution.convolution, {"shortconv.conv.weight", Kind::kBare});
  }

  void add_per_layer_input(const model::PerLayerInputConfig& inputs) {
    add(inputs.gate, {"inp_gate", Kind::kProjection});
    add(inputs.out, {"proj", Kind::kProjection});
    add(inputs.output_norm, norm_slot(config_, "post_norm"));
  }

  void add_mlp_norms() {
    if (graph_.name == "falcon-h1") {  // In this graph alone, the tensor's name has no ending.
      add(names_.mlp_norm + ".weight", {graph_.mlp_norm, Kind::kBare});
    } else {
      add(names_.mlp_norm, norm_slot(config_, graph_.mlp_norm));
    }
    add(names_.mlp_output_norm, norm_slot(config_, "post_ffw_norm"));
  }

  // Returns the MLP's modules and their slots, whose names end in `suffix`.
  std::vector<std::pair<std::string, Slot>> slots_of_mlp(const model::MlpConfig& mlp, const std::string& suffix) const {
    Slot gate = projection_slot("ffn_gate" + suffix, mlp.gate_scale), up = projection_slot("ffn_up" + suffix);
    std::vector<std::pair<std::string, Slot>> slots = {
        {mlp.out, projection_slot("ffn_down" + suffix, mlp.output_scale)}};
    const bool is_fused = mlp.gated && mlp.in.size() == 1;
    if (is_fused && graph_.fused_mlp == FusedMlp::kHoldsAsGateUp) up.name = "ffn_gate_up" + suffix;
    if (is_fused && graph_.fused_mlp == FusedMlp::kSplits) {
      const bool alternate = mlp.nonlinearity == kernels::Nonlinearity::kClampedSwiglu;
      const Tensor rows = at::arange(2 * mlp.intermediate);
      const auto halves = alternate ? rows.view({-1, 2}).unbind(1) : rows.chunk(2);
      gate.outputs = halves[0].contiguous();
      up.outputs = halves[1].contiguous();
    }
    if (mlp.in.size() == 2 || gate.outputs.defined()) slots.emplace_back(mlp.in.front(), std::move(gate));
    slots.emplace_back(mlp.in.back(), std::move(up));
    for (auto& [module, slot] : slots) slot.transposed = mlp.transposed;
    return slots;
  }

  void add_mlp(const model::MlpConfig& mlp, const std::string& suffix) {
    for (auto& [module, slot] : slots_of_mlp(mlp, suffix)) add(module, std::move(slot));
  }

  void add_experts(const model::MixtureConfig& mixture) {
    const model::RouterConfig& router = mixture.router;
    add(router.name, {"ffn_gate_inp", Kind::kRouter});
    add(router.choice_bias, {"exp_probs_b.bias", Kind::kBare});
    add(router.input_gain, {"ffn_gate_inp.scale", Kind::kBare});
    add(router.expert_scales, {"ffn_down_exps.scale", Kind::kBare});
    for (auto& [module, slot] : slots_of_mlp(mixture.expert, "_exps")) {
      slot.kind = Kind::kExpert;
      for (; slot.expert < mixture.experts; ++slot.expert)
        add(fmt::format("{}.{}.{}", mixture.experts_name, slot.expert, module), slot);
    }
    if (mixture.shared) add_mlp(*mixture.shared, "_shexp");
    add(mixture.shared_gate, {"ffn_gate_inp_shexp", Kind::kRouter});
    add(mixture.input_norm, norm_slot(config_, "pre_ffw_norm_2"));
    add(mixture.output_norm, norm_slot(config_, "post_ffw_norm_2"));
    add(mixture.mlp_output_norm, norm_slot(config_, "post_ffw_norm_1"));
  }

  const model::Config& config_;
  const model::ModuleNames& names_;
  const model::LlamaCppGraph& graph_;
  const Architecture& architecture_;
  int64_t index_;
  Slots slots_;
};

}  // namespace

Slots slots_outside_blocks(const model::Config& config) {
  const model::ModuleNames& names = config.names;
  const model::LlamaCppGraph& graph = config.exports.llama_cpp;
  // Falcon-H1's two multipliers go into the tables. A tied head has the embedding's, which the final norm corrects.
  const bool folds = graph.name == "falcon-h1";
  const double of_tokens = folds ? config.embedding_scale : 1, of_logits = folds ? config.logit_scale : 1;
  Slots slots = {
      {names.tokens, {.name = "token_embd", .kind = Kind::kTokens, .scales = one_scale(of_tokens)}},
      {names.head,
       {.name = "output", .kind = Kind::kHead, .takes_lora = !config.latent_attention, .scales = one_scale(of_logits)}},
      {names.final_norm, norm_slot(config, graph.final_norm, config.tied_head ? of_logits / of_tokens : 1)}};
  if (config.has_learned_positions()) slots.insert({names.positions, {"position_embd", Kind::kPositions}});
  if (const auto& inputs = config.per_layer_inputs) {
    slots.insert({{names.body + inputs->table, {"per_layer_token_embd", Kind::kTokens}},
                  {names.body + inputs->projection,
                   {.name = "per_layer_model_proj", .kind = Kind::kProjection, .takes_lora = false}},
                  {names.body + inputs->projection_norm, norm_slot(config, "per_layer_proj_norm")}});
  }
  return slots;
}

Slots slots_of_block(const model::Config& config, const Architecture& architecture, int64_t block) {
  Slots slots = BlockSlots(config, architecture, block).run();
  // GLM's graphs raise the precision of these products, in a way that fails an assertion if they have a LoRA.
  for (auto& [module, slot] : slots) {
    const bool is_raised = slot.name.ends_with(".attn_output") || slot.name.ends_with(".ffn_down");
    if (is_raised && architecture.name.starts_with("glm4")) slot.takes_lora = false;
  }
  return slots;
}

Slots slots_of(const model::Config& config, const Architecture& architecture) {
  Slots slots = slots_outside_blocks(config);
  for (int64_t block = 0; block < config.blocks; ++block) slots.merge(slots_of_block(config, architecture, block));
  return slots;
}

}  // namespace graft::exporting::gguf

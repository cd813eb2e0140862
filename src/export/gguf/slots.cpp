#include "export/gguf/slots.h"

#include <cmath>

namespace graft::exporting::gguf {
namespace {

using Kind = Slot::Kind;
using Slots = std::map<std::string, Slot>;

// Views the rows as [a, b, c], and reorders them to [a, c, b].
Tensor swap_inner(const Tensor& rows, int64_t a, int64_t b, int64_t c) {
  return rows.reshape({a, b, c, -1}).transpose(1, 2).reshape(rows.sizes());
}

// Within each head, row i goes to 2i and row i + size / 2 to 2i + 1.
Tensor pair_neighbours(const Tensor& rows, int64_t head_size) {
  return swap_inner(rows, rows.size(0) / head_size, 2, head_size / 2);
}

Tensor scale_first(const Tensor& rows, int64_t count, double scale) {
  if (std::abs(scale - 1) < 1e-9) return rows;
  Tensor scaled = rows.clone();
  scaled.narrow(0, 0, count).mul_(scale);
  return scaled;
}

Slot norm_slot(const model::Config& config, std::string name, double scale = 1) {
  const double offset = config.norm.counts_from_one ? 1 : 0;
  return {.name = std::move(name), .kind = Kind::kNorm, .arrange = [=](const Tensor& gain) {
            return (gain + offset) * scale;
          }};
}

class BlockSlots {
 public:
  BlockSlots(const model::Config& config, int64_t index, Slots& slots)
      : config_(config), names_(config.names), index_(index), slots_(slots) {}

  void add_attention(const Architecture& architecture) {
    const model::AttentionConfig attention = config_.attention_of(index_);
    const double own_scale = attention.scale == config_.attention.scale ? 1 : attention.scale / config_.attention.scale;
    const double query_scale = architecture.query_scale * own_scale;
    // A query norm would cancel a scale on Q's weights, so the scale then goes into that norm's gain.
    add_qkv(attention, architecture.rotates_adjacent_pairs, attention.query_norm.empty() ? query_scale : 1);
    add(attention.query_norm, norm_slot(config_, "attn_q_norm", query_scale));
    add(attention.key_norm, norm_slot(config_, "attn_k_norm"));
    add(names_.attention_norm, norm_slot(config_, "attn_norm"));
    add(attention.out, {"attn_output", Kind::kProjection});
    add(names_.attention_output_norm, norm_slot(config_, "post_attention_norm"));
  }

  // llama.cpp gives value head j the key head j mod (key heads), so the value heads that share one are spread out.
  void add_delta_rule(const model::DeltaRuleConfig& rule) {
    const kernels::DeltaHeads heads = rule.heads;
    const auto spread = [=](const Tensor& rows) { return swap_inner(rows, 1, heads.key, heads.value / heads.key); };
    const auto packed = [=](const Tensor& rows) {
      return at::cat({rows.slice(0, 0, 2 * heads.key_width()), spread(rows.slice(0, 2 * heads.key_width()))});
    };
    add(names_.attention_norm, norm_slot(config_, "attn_norm"));
    add(rule.qkv, {.name = "attn_qkv", .kind = Kind::kProjection, .arrange = packed});
    add(rule.gate, {.name = "attn_gate", .kind = Kind::kProjection, .arrange = spread});
    add(rule.beta, {.name = "ssm_beta", .kind = Kind::kProjection, .arrange = spread});
    add(rule.step, {.name = "ssm_alpha", .kind = Kind::kProjection, .arrange = spread});
    add(rule.out, {.name = "ssm_out", .kind = Kind::kProjection, .arrange_inputs = [=](const Tensor& columns) {
                     return spread(columns.t()).t();
                   }});
    add(rule.norm, {"ssm_norm", Kind::kNorm});
    add(rule.convolution, {.name = "ssm_conv1d.weight", .kind = Kind::kBare, .arrange = packed});
    add(rule.step_bias, {.name = "ssm_dt.bias", .kind = Kind::kBare, .arrange = spread});
    add(rule.log_rate, {.name = "ssm_a", .kind = Kind::kBare, .arrange = [=](const Tensor& log_rate) {
                          return -spread(log_rate).exp();
                        }});
  }

  void add_short_convolution(const model::ShortConvolutionConfig& convolution) {
    add(names_.attention_norm, norm_slot(config_, "attn_norm"));
    add(convolution.in, {"shortconv.in_proj", Kind::kProjection});
    add(convolution.out, {"shortconv.out_proj", Kind::kProjection});
    add(convolution.convolution, {"shortconv.conv.weight", Kind::kBare});
  }

  void add_per_layer_input(const model::PerLayerInputConfig& inputs) {
    add(inputs.gate, {"inp_gate", Kind::kProjection});
    add(inputs.out, {"proj", Kind::kProjection});
    add(inputs.output_norm, norm_slot(config_, "post_norm"));
  }

  void add_scale() { add(names_.block_scale, {"layer_output_scale.weight", Kind::kBare}); }

  void add_mlp() {
    add(names_.mlp_norm, norm_slot(config_, config_.exports.llama_cpp.mlp_norm));
    add(names_.mlp_output_norm, norm_slot(config_, "post_ffw_norm"));
    add(config_.mixture.router, {"ffn_gate_inp", Kind::kRouter});
    std::vector<std::pair<std::string, std::string>> modules = {{config_.mlp.in.back(), "ffn_up"},
                                                                {config_.mlp.out, "ffn_down"}};
    if (config_.mlp.in.size() == 2) modules.emplace_back(config_.mlp.in.front(), "ffn_gate");
    for (const auto& [module, name] : modules) {
      if (config_.mixture.experts == 0) add(module, {name, Kind::kProjection});
      for (int64_t expert = 0; expert < config_.mixture.experts; ++expert) {
        add(fmt::format("{}.{}.{}", config_.mixture.experts_name, expert, module),
            {name + "_exps", Kind::kExpert, expert});
      }
    }
    if (const std::optional<model::MlpConfig>& shared = config_.mixture.shared) {
      add(shared->in[0], {"ffn_gate_shexp", Kind::kProjection});
      add(shared->in[1], {"ffn_up_shexp", Kind::kProjection});
      add(shared->out, {"ffn_down_shexp", Kind::kProjection});
      add(config_.mixture.shared_gate, {"ffn_gate_inp_shexp", Kind::kRouter});
    }
  }

 private:
  void add(const std::string& module, Slot slot) {
    if (module.empty()) return;
    slot.name = fmt::format("blk.{}.{}", index_, slot.name);
    slots_.emplace(fmt::format("{}.{}.{}", names_.blocks, index_, module), std::move(slot));
  }

  void add_qkv(const model::AttentionConfig& attention, bool rotates_adjacent_pairs, double query_scale) {
    const kernels::Heads heads = attention.heads;
    const auto key = [=](const Tensor& rows) {
      return rotates_adjacent_pairs ? pair_neighbours(rows, heads.size) : rows;
    };
    const auto query = [=](const Tensor& rows) { return scale_first(key(rows), heads.query_width(), query_scale); };
    const std::vector<std::string>& modules = attention.qkv;
    if (modules.size() > 1 || attention.sharing == model::AttentionConfig::Sharing::kBorrows) {
      add(modules[0], {.name = "attn_q", .kind = Kind::kProjection, .arrange = query});
      if (modules.size() > 1) add(modules[1], {.name = "attn_k", .kind = Kind::kProjection, .arrange = key});
      if (modules.size() > 2) add(modules[2], {"attn_v", Kind::kProjection});
      return;
    }
    const auto packed = [=, alternate = attention.qkv_alternate_by_head](const Tensor& rows) {
      return query(alternate ? swap_inner(rows, 1, heads.query, 3) : rows);
    };
    add(modules[0], {.name = "attn_qkv", .kind = Kind::kProjection, .arrange = packed});
  }

  const model::Config& config_;
  const model::ModuleNames& names_;
  int64_t index_;
  Slots& slots_;
};

}  // namespace

Slots slots_of(const model::Config& config, const Architecture& architecture) {
  const model::ModuleNames& names = config.names;
  Slots slots = {{names.tokens, {"token_embd", Kind::kTokens}},
                 {names.head, {"output", Kind::kHead}},
                 {names.final_norm, norm_slot(config, config.exports.llama_cpp.final_norm)}};
  if (config.has_learned_positions()) slots.insert({names.positions, {"position_embd", Kind::kPositions}});
  if (const auto& inputs = config.per_layer_inputs) {
    slots.insert({{names.body + inputs->table, {"per_layer_token_embd", Kind::kTokens}},
                  {names.body + inputs->projection,
                   {.name = "per_layer_model_proj", .kind = Kind::kProjection, .takes_lora = false}},
                  {names.body + inputs->projection_norm, norm_slot(config, "per_layer_proj_norm")}});
  }
  for (int64_t index = 0; index < config.blocks; ++index) {
    BlockSlots block(config, index, slots);
    if (config.is_recurrent(index) && config.delta_rule) {
      block.add_delta_rule(*config.delta_rule);
    } else if (config.is_recurrent(index) && config.short_convolution) {
      block.add_short_convolution(*config.short_convolution);
    } else {
      block.add_attention(architecture);
    }
    block.add_mlp();
    if (config.per_layer_inputs) block.add_per_layer_input(*config.per_layer_inputs);
    block.add_scale();
  }
  return slots;
}

void append(formats::GgufWriter& writer, const Tensor& rows) {
  constexpr int64_t kRowsAtOnce = 4096;  // A large table in 16 bits is never in f32 all at once.
  for (const Tensor& some : data_of(rows).reshape({-1, rows.size(-1)}).split(kRowsAtOnce)) {
    const Tensor plain = some.to(at::kCPU, at::kFloat).contiguous();
    writer.append({plain.const_data_ptr<float>(), static_cast<size_t>(plain.numel())});
  }
}

}  // namespace graft::exporting::gguf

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
    const double depth = config_.attention_scale_falls_with_depth ? static_cast<double>(index_ + 1) : 1;
    const double query_scale = architecture.query_scale / depth;
    // A query norm would cancel a scale on Q's weights, so the scale then goes into that norm's gain.
    add_qkv(architecture.rotates_adjacent_pairs, config_.attention.query_norm.empty() ? query_scale : 1);
    add(config_.attention.query_norm, norm_slot(config_, "attn_q_norm", query_scale));
    add(config_.attention.key_norm, norm_slot(config_, "attn_k_norm"));
    add(names_.attention_norm, norm_slot(config_, "attn_norm"));
    add(config_.attention.out, {"attn_output", Kind::kProjection});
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
  }

 private:
  void add(const std::string& module, Slot slot) {
    if (module.empty()) return;
    slot.name = fmt::format("blk.{}.{}", index_, slot.name);
    slots_.emplace(fmt::format("{}.{}.{}", names_.blocks, index_, module), std::move(slot));
  }

  void add_qkv(bool rotates_adjacent_pairs, double query_scale) {
    const kernels::Heads heads = config_.attention.heads;
    const auto key = [=](const Tensor& rows) {
      return rotates_adjacent_pairs ? pair_neighbours(rows, heads.size) : rows;
    };
    const auto query = [=](const Tensor& rows) { return scale_first(key(rows), heads.query_width(), query_scale); };
    if (config_.attention.qkv.size() == 3) {
      add(config_.attention.qkv[0], {.name = "attn_q", .kind = Kind::kProjection, .arrange = query});
      add(config_.attention.qkv[1], {.name = "attn_k", .kind = Kind::kProjection, .arrange = key});
      add(config_.attention.qkv[2], {"attn_v", Kind::kProjection});
      return;
    }
    const auto packed = [=, alternate = config_.attention.qkv_alternate_by_head](const Tensor& rows) {
      return query(alternate ? swap_inner(rows, 1, heads.query, 3) : rows);
    };
    add(config_.attention.qkv[0], {.name = "attn_qkv", .kind = Kind::kProjection, .arrange = packed});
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
                 {names.final_norm, norm_slot(config, "output_norm")}};
  if (config.has_learned_positions()) slots.insert({names.positions, {"position_embd", Kind::kPositions}});
  for (int64_t index = 0; index < config.blocks; ++index) {
    BlockSlots block(config, index, slots);
    if (config.is_recurrent(index)) {
      block.add_delta_rule(*config.delta_rule);
    } else {
      block.add_attention(architecture);
    }
    block.add_mlp();
  }
  return slots;
}

void append(formats::GgufWriter& writer, const Tensor& rows) {
  const Tensor plain = data_of(rows).to(at::kCPU, at::kFloat).contiguous();
  writer.append({plain.const_data_ptr<float>(), static_cast<size_t>(plain.numel())});
}

}  // namespace graft::exporting::gguf

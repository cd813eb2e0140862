// Writes a model's settings as llama.cpp's metadata, and refuses those that its graph can't express.
#pragma once

#include "export/gguf/architecture.h"

namespace graft::exporting::gguf {

class Describer {
 public:
  explicit Describer(const model::Config& config)
      : config_(config), graph_(config.exports.llama_cpp), context_(config.max_positions) {}

  Architecture run() &&;

 private:
  using Rope = model::Rope;
  using SizeOf = std::function<int64_t(int64_t block)>;

  void set(std::string_view key, formats::GgufValue value) {
    result_.metadata[fmt::format("{}.{}", graph_.name, key)] = std::move(value);
  }
  void set_size(std::string_view key, int64_t size) { set(key, static_cast<uint32_t>(size)); }
  void set_number(std::string_view key, double number) { set(key, static_cast<float>(number)); }
  std::vector<int32_t> by_block(const SizeOf& size_of) const;
  // Writes one size, or a list of them if the blocks differ.
  void set_sizes(std::string_view key, const SizeOf& size_of);
  void require(bool holds, std::string_view setting) const;
  // If llama.cpp agrees with the model only up to some length, that becomes the file's context length.
  void limit_context(int64_t length, const std::string& reason);

  void describe_blocks();
  void describe_scales();

  // These are in describe_positions.cpp.
  void describe_rope(const Rope& rope);
  void describe_rope_tables(const Rope& rope);
  void describe_windows();
  void describe_windowed_rope(const model::AttentionConfig& windowed);
  void describe_gemma4();
  static bool is_scaled(const Rope& rope) { return !std::holds_alternative<std::monostate>(rope.scaling); }
  int64_t widest_window() const { return config_.windows.empty() ? 0 : std::ranges::max(config_.windows); }
  bool windows_have_period(int64_t period) const;

  // These are in describe_mixers.cpp.
  void describe_experts(const model::MixtureConfig& mixture);
  void describe_latent_attention(const model::LatentAttentionConfig& latent);
  void describe_delta_rule(const model::DeltaRuleConfig& rule);
  void describe_mamba(const model::MambaConfig& mamba);
  void describe_state(const kernels::RecurrentHeads& heads, int64_t taps);

  const model::Config& config_;
  const model::LlamaCppGraph& graph_;
  int64_t context_;
  Architecture result_;
};

}  // namespace graft::exporting::gguf

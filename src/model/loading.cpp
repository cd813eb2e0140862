#include "model/loading.h"

#include "base/checksum.h"
#include "base/json.h"
#include "base/log.h"
#include "formats/safetensors.h"

namespace graft::model {
namespace {

// Hands out a checkpoint's tensors, each once.
class Loader {
 public:
  Loader(const Config& config, const fs::path& folder) : config_(config), place_(folder.string()) {
    for (auto& [name, tensor] : formats::read_model_weights(folder)) {
      const bool whole = name.starts_with(config.names.body) || name.starts_with(config.names.head);
      tensors_[whole ? name : config.names.body + name] = std::move(tensor);
    }
  }

  bool has(const std::string& module) const { return tensors_.contains(module + ".weight"); }

  Tensor matrix(const std::string& module, int64_t rows, int64_t columns) {
    return formats::take_tensor(tensors_, module + ".weight", {rows, columns}, place_);
  }

  NormLayer norm(const std::string& module) {
    const bool biased = config_.norm == kernels::NormKind::kLayer;
    return {module,
            {config_.norm, vector(module + ".weight", config_.hidden),
             biased ? vector(module + ".bias", config_.hidden) : Tensor(), config_.norm_epsilon}};
  }

  // One module with all the widths, or a module for each.
  Linear linear(const std::string& block, const std::vector<std::string>& modules, int64_t in,
                std::vector<int64_t> widths, bool biased) {
    if (modules.size() == 1) widths = {c10::sum_integers(widths)};
    Linear linear;
    for (size_t i = 0; i < modules.size(); ++i) {
      const std::string name = block + modules[i];
      const Tensor values = config_.transposed_weights ? matrix(name, in, widths[i]) : matrix(name, widths[i], in);
      linear.parts.push_back({name, ops::Weight::of(values, config_.transposed_weights),
                              biased ? vector(name + ".bias", widths[i]) : Tensor()});
    }
    return linear;
  }

  void warn_of_unused() {
    // Constants that older versions of transformers saved.
    std::erase_if(tensors_, [](const auto& entry) {
      return entry.first.ends_with(".attn.bias") || entry.first.ends_with(".masked_bias") ||
             entry.first.ends_with(".inv_freq");
    });
    if (tensors_.empty()) return;
    log::warn("{}: config.json has no use for {} of the tensors, such as {}", place_, tensors_.size(),
              tensors_.begin()->first);
  }

 private:
  Tensor vector(const std::string& name, int64_t size) {
    return formats::take_tensor(tensors_, name, {size}, place_).to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  }

  const Config& config_;
  std::string place_;
  formats::NamedTensors tensors_;
};

void load_embeddings(Decoder& decoder, Loader& loader) {
  Config& config = decoder.config;
  const ModuleNames& names = config.names;
  const auto table = [&](const std::string& module) { return loader.matrix(module, config.vocabulary, config.hidden); };
  // A tied pair may be saved under either name. Saved under both with different values, transformers unties it.
  decoder.tokens =
      table(config.tied_head && !loader.has(names.tokens) && loader.has(names.head) ? names.head : names.tokens);
  if (!config.tied_head || loader.has(names.head)) {
    const Tensor head = table(names.head);
    config.tied_head = config.tied_head && head.dtype() == decoder.tokens.dtype() && head.equal(decoder.tokens);
    if (!config.tied_head) decoder.untied_head = head;
    for (const Tensor& compared : {head, decoder.tokens}) formats::release_pages(compared);
  }
  if (!config.rope) decoder.positions = loader.matrix(names.positions, config.max_positions, config.hidden);
}

}  // namespace

Decoder load_decoder(const fs::path& folder) {
  Decoder decoder{read_config(folder)};
  const Config& config = decoder.config;
  const ModuleNames& names = config.names;
  const kernels::Heads& heads = config.heads;
  Loader loader(config, folder);
  load_embeddings(decoder, loader);
  for (int64_t index = 0; index < config.blocks; ++index) {
    const std::string block = fmt::format("{}.{}.", names.blocks, index);
    decoder.stages.push_back(
        {Stage::Kind::kAttention, index, loader.norm(block + names.attention_norm),
         loader.linear(block, names.qkv, config.hidden, {heads.query_width(), heads.key_width(), heads.key_width()},
                       config.attention_bias),
         loader.linear(block, {names.attention_out}, heads.query_width(), {config.hidden}, config.attention_bias)});
    decoder.stages.push_back(
        {Stage::Kind::kMlp, index, loader.norm(block + names.mlp_norm),
         loader.linear(block, names.mlp_in, config.hidden, std::vector(config.gated ? 2 : 1, config.intermediate),
                       config.mlp_bias),
         loader.linear(block, {names.mlp_out}, config.intermediate, {config.hidden}, config.mlp_bias)});
  }
  decoder.final_norm = loader.norm(names.final_norm);
  loader.warn_of_unused();
  return decoder;
}

void quantize(Decoder& decoder, const ops::Backend& backend) {
  std::vector<Tensor> originals;
  for (Projection* projection : decoder.projections()) {
    ops::Weight quantized = backend.quantize_nf4(projection->weight);
    quantized.scales.copy_(ops::double_quantized(quantized.scales));
    formats::release_pages(originals.emplace_back(projection->weight.values));
    projection->weight = std::move(quantized);
  }
  // Reading a tensor also maps pages of its neighbours.
  for (const Tensor& original : originals) formats::release_pages(original);
}

uint64_t fingerprint(Decoder& decoder, const fs::path& folder) {
  constexpr size_t kSampleBytes = 4096;
  uint64_t hash = checksum(read_json(folder / "config.json").dump());
  for (const Parameter& parameter : decoder.base_parameters()) {
    const Tensor& tensor = *parameter.tensor;
    hash = checksum({static_cast<const char*>(tensor.data_ptr()), std::min(tensor.nbytes(), kSampleBytes)}, hash);
    formats::release_pages(tensor);
  }
  return hash;
}

void save_decoder(Decoder& decoder, const fs::path& source, const fs::path& folder) {
  formats::NamedTensors tensors;
  for (const Parameter& parameter : decoder.base_parameters())
    tensors[parameter.name] = parameter.tensor->to(at::kFloat);
  formats::write_safetensors(folder / "model.safetensors", tensors);
  Json config = read_json(source / "config.json");
  if (config.contains("torch_dtype")) config["torch_dtype"] = "float32";
  config["dtype"] = "float32";
  config["tie_word_embeddings"] = decoder.config.tied_head;
  write_json(folder / "config.json", config);
}

}  // namespace graft::model

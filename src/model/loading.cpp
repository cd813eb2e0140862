#include "model/loading.h"

#include "base/checksum.h"
#include "base/json.h"
#include "base/log.h"
#include "formats/bitsandbytes.h"
#include "formats/model_weights.h"

namespace graft::model {
namespace {

// Hands out a checkpoint's tensors, each once; or without a checkpoint, blank ones.
class Loader {
 public:
  explicit Loader(const Config& config) : config_(config), blank_(true) {}
  Loader(const Config& config, const fs::path& folder) : config_(config), place_(folder.string()) {
    for (auto& [name, tensor] : formats::read_model_weights(folder)) {
      const bool whole = name.starts_with(config.names.body) || name.starts_with(config.names.head);
      tensors_[whole ? name : config.names.body + name] = std::move(tensor);
    }
  }

  bool has(const std::string& module) const { return tensors_.contains(module + ".weight"); }

  ops::Weight weight(const std::string& module, int64_t out, int64_t in, bool transposed) {
    if (formats::is_4bit(tensors_, module)) return formats::take_4bit(tensors_, module, out, in, place_);
    const std::array shape = {transposed ? in : out, transposed ? out : in};
    return ops::Weight::of(blank_ ? at::zeros({}, at::kFloat).expand(shape)
                                  : formats::take_tensor(tensors_, module + ".weight", shape, place_),
                           transposed);
  }

  Tensor table(const std::string& module, int64_t rows) {
    const ops::Weight stored = weight(module, rows, config_.hidden, false);
    if (!stored.is_nf4()) return stored.values;
    Tensor expanded = stored.expanded();
    formats::release_pages(stored.values);
    return expanded;
  }

  NormLayer norm(const std::string& module, int64_t size) {
    const bool biased = config_.norm == kernels::NormKind::kLayer;
    return {module,
            {config_.norm, vector(module + ".weight", size), biased ? vector(module + ".bias", size) : Tensor(),
             config_.norm_epsilon},
            config_.gains_count_from_one};
  }

  std::optional<NormLayer> norm_if_named(const std::string& block, const std::string& module, int64_t size) {
    return module.empty() ? std::nullopt : std::optional(norm(block + module, size));
  }

  // One module with all the widths, or a module for each.
  Linear linear(const std::string& block, const std::vector<std::string>& modules, int64_t in,
                std::vector<int64_t> widths, bool biased) {
    if (modules.size() == 1) widths = {c10::sum_integers(widths)};
    Linear linear;
    for (size_t i = 0; i < modules.size(); ++i) {
      const std::string name = block + modules[i];
      linear.parts.push_back({name, weight(name, widths[i], in, config_.transposed_weights),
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
    if (blank_)
      return at::zeros({size}, at::kFloat) + (name.ends_with(".weight") && !config_.gains_count_from_one ? 1 : 0);
    const Tensor stored = formats::take_tensor(tensors_, name, {size}, place_);
    formats::read_into_memory({stored});
    return stored.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  }

  const Config& config_;
  bool blank_ = false;
  std::string place_;
  formats::NamedTensors tensors_;
};

void load_embeddings(Decoder& decoder, Loader& loader) {
  Config& config = decoder.config;
  const ModuleNames& names = config.names;
  // A tied pair may be saved under either name. Saved under both with different values, transformers unties it.
  const bool only_head = config.tied_head && !loader.has(names.tokens) && loader.has(names.head);
  const Tensor tokens = loader.table(only_head ? names.head : names.tokens, config.vocabulary);
  Tensor head = tokens;
  if (!config.tied_head || loader.has(names.head)) {
    const Tensor own = loader.table(names.head, config.vocabulary);
    config.tied_head = config.tied_head && own.dtype() == tokens.dtype() && own.equal(tokens);
    if (!config.tied_head) head = own;
    for (const Tensor& compared : {own, tokens}) formats::release_pages(compared);
  }
  decoder.vocabulary = {{names.tokens, ops::Weight::of(tokens, true)}, {names.head, ops::Weight::of(head)}};
  decoder.stored_type = tokens.scalar_type();
  if (!config.rope)
    decoder.positions = {names.positions, ops::Weight::of(loader.table(names.positions, config.max_positions), true)};
}

Stage load_attention(const Config& config, Loader& loader, int64_t index, const std::string& block) {
  const ModuleNames& names = config.names;
  const kernels::Heads& heads = config.heads;
  return {.kind = Stage::Kind::kAttention,
          .block = index,
          .norm = loader.norm(block + names.attention_norm, config.hidden),
          .in = loader.linear(block, names.qkv, config.hidden,
                              {heads.query_width(), heads.key_width(), heads.key_width()}, config.biases.qkv),
          .out = loader.linear(block, {names.attention_out}, heads.query_width(), {config.hidden},
                               config.biases.attention_out),
          .query_norm = loader.norm_if_named(block, names.query_norm, heads.size),
          .key_norm = loader.norm_if_named(block, names.key_norm, heads.size),
          .output_norm = loader.norm_if_named(block, names.attention_output_norm, config.hidden)};
}

Stage load_mlp(const Config& config, Loader& loader, int64_t index, const std::string& block) {
  const ModuleNames& names = config.names;
  const auto pair = [&](const std::string& prefix) -> Expert {
    return {loader.linear(prefix, names.mlp_in, config.hidden, std::vector(config.gated ? 2 : 1, config.intermediate),
                          config.biases.mlp),
            loader.linear(prefix, {names.mlp_out}, config.intermediate, {config.hidden}, config.biases.mlp)};
  };
  const int64_t experts = config.mixture.experts;
  const auto [in, out] =
      experts == 0 ? pair(block) : Expert{loader.linear(block, {names.router}, config.hidden, {experts}, false)};
  Stage stage{.kind = Stage::Kind::kMlp,
              .block = index,
              .norm = loader.norm(block + names.mlp_norm, config.hidden),
              .in = in,
              .out = out,
              .output_norm = loader.norm_if_named(block, names.mlp_output_norm, config.hidden)};
  for (int64_t expert = 0; expert < experts; ++expert)
    stage.experts.each.push_back(pair(fmt::format("{}{}.{}.", block, names.experts, expert)));
  return stage;
}

Decoder assemble(const Config& config, Loader loader) {
  Decoder decoder{config};
  load_embeddings(decoder, loader);
  for (int64_t index = 0; index < config.blocks; ++index) {
    const std::string block = fmt::format("{}.{}.", config.names.blocks, index);
    decoder.stages.push_back(load_attention(config, loader, index, block));
    decoder.stages.push_back(load_mlp(config, loader, index, block));
  }
  decoder.final_norm = loader.norm(config.names.final_norm, config.hidden);
  loader.warn_of_unused();
  return decoder;
}

}  // namespace

Decoder load_decoder(const fs::path& folder) {
  const Config config = read_config(folder);
  return assemble(config, Loader(config, folder));
}

Decoder blank_decoder(const fs::path& folder) {
  Config config = read_config(folder);
  config.prequantized = false;
  return assemble(config, Loader(config));
}

void read_into_memory(Decoder& decoder) {
  std::vector<Tensor> weights;
  for (const Parameter& parameter : decoder.base_parameters()) weights.push_back(*parameter.tensor);
  formats::read_into_memory(weights);
}

std::vector<Projection*> quantizable(Decoder& decoder) {
  if (decoder.config.prequantized) return {};
  std::vector<Projection*> projections = decoder.projections();
  const std::string& router = decoder.config.names.router;
  std::erase_if(projections, [&](const Projection* each) {
    return decoder.overlaid.contains(each->name + ".weight") || (!router.empty() && each->name.ends_with(router));
  });
  return projections;
}

void quantize(Projection& projection, const ops::Backend& backend) {
  const Tensor original = projection.weight.values;
  projection.weight =
      backend.quantize_nf4(ops::Weight::of(original.to(backend.device()), projection.weight.transposed));
  projection.weight.scales.copy_(ops::double_quantized(projection.weight.scales));
  formats::release_pages(original);
}

void quantize(Decoder& decoder, const ops::Backend& backend) {
  std::vector<Tensor> originals;
  for (Projection* projection : quantizable(decoder)) {
    originals.push_back(projection->weight.values);
    quantize(*projection, backend);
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

void save_config(const Decoder& decoder, const fs::path& source, const fs::path& folder) {
  Json config = read_json(source / "config.json");
  if (config.contains("torch_dtype")) config["torch_dtype"] = "float32";
  config["dtype"] = "float32";
  config.erase("quantization_config");
  config["vocab_size"] = decoder.config.vocabulary;
  config["tie_word_embeddings"] = decoder.config.tied_head;
  write_json(folder / "config.json", config);
}

}  // namespace graft::model

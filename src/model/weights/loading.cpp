#include "model/weights/loading.h"

#include "formats/weights_file.h"
#include "model/layers/block_loader.h"

namespace graft::model {
namespace {

// An embedding is read a row at a time, and NF4's blocks run on from row to row, so a table in NF4 is expanded.
ops::Weight load_table(TensorSource& source, const std::string& module, int64_t rows, int64_t hidden) {
  ops::Weight stored = source.take_weight(module, rows, hidden, /*transposed=*/false);
  if (!stored.is_packed() || stored.is_ggml()) return stored;
  const Tensor expanded = stored.expanded();
  formats::release_pages(stored.values);
  return ops::Weight::of(expanded);
}

void load_tables(Decoder& decoder, TensorSource& source) {
  Config& config = decoder.config;
  const ModuleNames& names = config.names;
  // A tied pair may be saved under either name. If it is saved under both with different values, transformers unties
  // it.
  const bool only_head = config.tied_head && !source.has_weight(names.tokens) && source.has_weight(names.head);
  const ops::Weight tokens =
      load_table(source, only_head ? names.head : names.tokens, config.vocabulary, config.hidden);
  ops::Weight head{.out = config.vocabulary, .in = config.hidden};
  if (!config.tied_head || source.has_weight(names.head)) {
    const ops::Weight own = load_table(source, names.head, config.vocabulary, config.hidden);
    config.tied_head =
        config.tied_head && own.values.dtype() == tokens.values.dtype() && own.values.equal(tokens.values);
    if (!config.tied_head) head = own;
    for (const Tensor& compared : {own.values, tokens.values}) formats::release_pages(compared);
  }
  decoder.vocabulary = {{names.tokens, tokens.transpose()}, {names.head, head}};
  decoder.stored_type = tokens.is_packed() ? at::kBFloat16 : tokens.values.scalar_type();
  if (!config.has_learned_positions()) return;
  const Tensor positions = load_table(source, names.positions, config.max_positions, config.hidden).dense();
  decoder.positions = {names.positions, ops::Weight::of(positions, /*transposed=*/true)};
}

}  // namespace

Decoder load_decoder(ModelSource source) {
  Decoder decoder{std::move(source.config)};
  const Config& config = decoder.config;
  TensorSource& tensors = *source.tensors;
  load_tables(decoder, tensors);
  for (int64_t index = 0; index < config.blocks; ++index) {
    BlockLoader block(config, index, tensors, decoder.stages);
    config.load_block(block);
  }
  decoder.final_norm =
      load_norm(tensors, config.names.final_norm, config.hidden, config.final_norm.value_or(config.norm));
  decoder.carried = tensors.finish();
  for (Stage& stage : decoder.stages) {
    if (stage.scale) decoder.carried[stage.scale->name] = stage.scale->value;
    for (const Constant* constant : stage.mixer->modules().constants) decoder.carried[constant->name] = constant->value;
  }
  return decoder;
}

void save_config(const Decoder& decoder, const fs::path& folder) {
  Json config = decoder.config.json_with(
      {{"vocab_size", decoder.config.vocabulary}, {"tie_word_embeddings", decoder.config.tied_head}});
  if (config.contains("torch_dtype")) config["torch_dtype"] = "float32";
  config["dtype"] = "float32";
  write_json(folder / "config.json", config);
}

}  // namespace graft::model

#include "workflows/pretrain/model.h"
#include "text/tokenizer/files/load.h"

#include "base/checksum.h"
#include "base/random.h"
#include "base/spelling.h"
#include "model/weights/identity.h"
#include "model/weights/initialization.h"
#include "model/weights/loading.h"
#include "workflows/inputs/adapter_base.h"
#include "workflows/inputs/model_folder.h"
#include "workflows/run/planning.h"

namespace graft::workflows {
namespace {

// Returns the folder of the tokenizer that the spec names, or an empty path if the model's own is to be used. GPT-2's
// two files are copied to `scratch`, under the names that a model's folder has for them.
fs::path find_tokenizer(PretrainSpec& spec, const fs::path& scratch) {
  if (!spec.tokenizer.empty()) {
    const hub::ModelFolder found = find_model(spec.tokenizer, hub::ModelFiles::kWithoutWeights);
    if (!text::has_tokenizer(found.path))
      throw InputError("{}: has no tokenizer; name a model or a folder that has one",
                       spell("tokenizer", spec.tokenizer));
    spec.tokenizer = found.pinned();
    return found.path;
  }
  if (spec.vocab_file.empty()) return {};
  for (auto [file, name] : {std::pair{&spec.vocab_file, "vocab.json"}, {&spec.merge_file, "merges.txt"}}) {
    write_file(scratch / name, read_file(*file));
    *file = fs::absolute(*file);
  }
  // The class decides the end-of-sequence token.
  write_json(scratch / "tokenizer_config.json", {{"tokenizer_class", "GPT2Tokenizer"}});
  return scratch;
}

// A run from scratch doesn't download the weights.
fs::path fetch_named_model(PretrainSpec& spec) {
  const hub::ModelFolder found = find_base_model(spec.model);
  if (!spec.from_scratch) check_can_train_whole(found.path, spec.model, spell("model"));
  spec.model = found.pinned();
  return spec.from_scratch ? found.path : find_model(spec.model).path;
}

std::optional<int64_t> end_of_document(const PretrainSpec& spec, const ModelText& text) {
  if (spec.eod_id || !text.format) return spec.eod_id;
  return text.format->tokenizer.eos_id();
}

// Writes the config.json of a new GPT. Megatron's GPT has GPT-2's architecture.
void write_gpt_config(const PretrainSpec& spec, const ModelText& text, const fs::path& folder) {
  const PretrainSpec::Shape& shape = spec.shape;
  const int64_t tokens = text.format ? text.format->tokenizer.size() : 0;
  if (!shape.vocabulary && tokens == 0)
    throw InputError("a new GPT needs {}, {} or {}", spell("tokenizer"), spell("vocab-file"), spell("vocab-size"));
  if (shape.vocabulary.value_or(tokens) < tokens)
    throw InputError("{}: the tokenizer has {} tokens", spell("vocab-size", shape.vocabulary.value_or(0)), tokens);
  const Json end = end_of_document(spec, text) ? Json(*end_of_document(spec, text)) : Json();
  write_json(folder / "config.json", {{"model_type", "gpt2"},
                                      {"architectures", {"GPT2LMHeadModel"}},
                                      {"vocab_size", shape.vocabulary.value_or(tokens)},
                                      {"n_layer", shape.layers.value_or(0)},
                                      {"n_embd", shape.hidden.value_or(0)},
                                      {"n_head", shape.heads.value_or(0)},
                                      {"n_inner", shape.ffn_hidden.value_or(4 * shape.hidden.value_or(0))},
                                      {"n_positions", shape.positions.value_or(spec.seq_length.value_or(0))},
                                      {"activation_function", "gelu_new"},
                                      {"layer_norm_epsilon", shape.norm_epsilon.value_or(1e-5)},
                                      {"tie_word_embeddings", !shape.untied.value_or(false)},
                                      {"embd_pdrop", spec.run.hidden_dropout.value_or(0.1)},
                                      {"resid_pdrop", spec.run.hidden_dropout.value_or(0.1)},
                                      {"attn_pdrop", spec.run.attention_dropout.value_or(0.1)},
                                      {"bos_token_id", end},
                                      {"eos_token_id", end}});
}

model::Documents find_documents(PretrainSpec& spec, const ModelText& text, const fs::path& folder, int64_t vocabulary) {
  if (!spec.eod_mask_loss && !spec.reset_position_ids && !spec.reset_attention_mask) return {};
  spec.eod_id = end_of_document(spec, text);
  if (const Json named = read_json(folder / "config.json").value("eos_token_id", Json());
      !spec.eod_id && named.is_number_integer())
    spec.eod_id = named;
  if (!spec.eod_id || *spec.eod_id >= vocabulary)
    throw InputError("the end-of-document options need that token; give {}, below {}", spell("eod-id"), vocabulary);
  return {*spec.eod_id, spec.reset_position_ids, spec.reset_attention_mask};
}

}  // namespace

PretrainingModel load_for_pretraining(PretrainSpec& spec, parallel::Groups groups) {
  const TemporaryFolder scratch;  // It serves as the folder of a new GPT.
  const fs::path folder = spec.model.empty() ? scratch.path() : fetch_named_model(spec);
  const ModelText text = load_model_text(folder, find_tokenizer(spec, scratch.path()), {});
  if (spec.model.empty()) write_gpt_config(spec, text, folder);

  PretrainingModel loaded{.trained = {.decoder = spec.from_scratch ? model::blank_decoder(folder) : load_base(folder)}};
  const model::Config& config = loaded.trained.decoder.config;
  configure_for_training(loaded.trained.decoder, spec.run, groups, /*trains_whole=*/true);
  if (spec.from_scratch && config.is_multimodal) {
    throw InputError("{}: is multimodal, and only its text model could be trained; give a config of that model alone",
                     spell("model", spec.model));
  }
  if (spec.from_scratch) {
    loaded.trained.initialize = [deviation = spec.init_method_std, key = derive(spec.seed, "weights")](
                                    model::Decoder& decoder, const parallel::Group& tensor_group) {
      model::initialize(decoder, tensor_group, deviation, key);
    };
  }
  spec.seq_length = spec.seq_length.value_or(config.max_positions);
  if (config.has_learned_positions() && *spec.seq_length > config.max_positions)
    throw InputError("{}: the model has only {} positions", spell("seq-length", *spec.seq_length),
                     config.max_positions);
  loaded.fingerprint = fmt::format(
      "{:016x}", spec.from_scratch ? checksum(config.json.dump()) : model::fingerprint(loaded.trained.decoder));
  spec.check_vocabulary(config.vocabulary);
  loaded.tokenizer_and_config = read_tokenizer_and_config(loaded.trained, folder, text);
  loaded.documents = find_documents(spec, text, folder, config.vocabulary);
  return loaded;
}

}  // namespace graft::workflows
